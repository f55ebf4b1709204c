// Every page works without this. It keeps the parts marked data-live up to date, and keeps what
// was typed across a new login.
const REFRESH_MILLISECONDS = 2000;
const { page, refresh: firstSource } = document.body.dataset;
const served = new Map([...document.querySelectorAll("[data-live]")].map((p) => [p.id, p.outerHTML]));
// Patients' ids are typed in fields without autocomplete, and are never kept.
const typedIn = (part) => [...part.querySelectorAll("textarea:not([autocomplete=off]), input[type=date]")];

function inUse(part) {
  return typedIn(part).some((field) => field === document.activeElement) || part.querySelector("details[open]");
}

function replace(old, fresh) {
  const stops = (part) => [...part.querySelectorAll("a, button, summary, [tabindex]")];
  const focused = stops(old).find((stop) => stop === document.activeElement);
  const typed = draftOf(old);
  served.set(fresh.id, fresh.outerHTML);
  old.replaceWith(fresh);
  fill(fresh, typed);
  // The focus moves only to the same control, so that a key never acts on another one.
  if (focused) stops(fresh).find((stop) => stop.outerHTML === focused.outerHTML)?.focus();
}

function draftOf(part) {
  return Object.fromEntries(typedIn(part).map((field) => [field.name, field.value]));
}

function fill(part, draft) {
  for (const field of typedIn(part)) field.value = draft[field.name] ?? field.value;
}

async function refresh(source) {
  try {
    if (!document.hidden) {
      const reply = await fetch(source || location.href, { headers: { "X-Refresh": "1" } });
      if (!reply.ok) throw new Error(reply.statusText);
      document.getElementById("stale").hidden = true;
      document.getElementById("ended").hidden = !reply.redirected;
      const latest = new DOMParser().parseFromString(await reply.text(), "text/html");
      source = latest.body.dataset.refresh ?? source;
      for (const fresh of latest.querySelectorAll("[data-live]")) {
        const old = document.getElementById(fresh.id);
        if (!old || served.get(fresh.id) === fresh.outerHTML) continue;
        if (inUse(old)) source = firstSource;
        else replace(old, fresh);
      }
    }
  } catch {
    document.getElementById("stale").hidden = false;
  }
  setTimeout(refresh, REFRESH_MILLISECONDS, source);
}

if (page) {
  // The answer to a form takes its page's address, so that it can be reloaded and bookmarked.
  if (location.pathname.startsWith(`${page}/`)) history.replaceState(null, "", page + location.hash);
  if (document.getElementById("lost")) fill(document, JSON.parse(sessionStorage.getItem(page)) ?? {});
  sessionStorage.clear();
  addEventListener("submit", ({ target }) => sessionStorage.setItem(page, JSON.stringify(draftOf(target))));
  setTimeout(refresh, REFRESH_MILLISECONDS, firstSource);
}
