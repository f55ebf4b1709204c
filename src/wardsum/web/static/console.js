// Every page works without this. It keeps the parts marked data-live up to date.
const REFRESH_MILLISECONDS = 2000;
const served = new Map([...document.querySelectorAll("[data-live]")].map((p) => [p.id, p.outerHTML]));

function inUse(part) {
  const typed = [...part.querySelectorAll("textarea")].some((field) => field.value);
  return typed || part.querySelector("details[open]") || part.querySelector("textarea:focus");
}

function replace(old, fresh) {
  const stops = (part) => [...part.querySelectorAll("a, button, summary, [tabindex]")];
  const focused = stops(old).find((stop) => stop === document.activeElement);
  served.set(fresh.id, fresh.outerHTML);
  old.replaceWith(fresh);
  // The focus moves only to the same control, so that a key never acts on another one.
  if (focused) stops(fresh).find((stop) => stop.outerHTML === focused.outerHTML)?.focus();
}

async function refresh() {
  let live = true;
  try {
    if (!document.hidden) {
      const reply = await fetch(location.href, { headers: { "X-Refresh": "1" } });
      if (reply.redirected) return location.assign(location.pathname);
      if (!reply.ok) throw new Error(reply.statusText);
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      live = "refresh" in page.body.dataset;
      for (const fresh of page.querySelectorAll("[data-live]")) {
        const old = document.getElementById(fresh.id);
        if (!old || served.get(fresh.id) === fresh.outerHTML) continue;
        if (inUse(old)) live = true;
        else replace(old, fresh);
      }
      document.getElementById("stale").hidden = true;
    }
  } catch {
    document.getElementById("stale").hidden = false;
  }
  if (live) setTimeout(refresh, REFRESH_MILLISECONDS);
}

if ("refresh" in document.body.dataset) setTimeout(refresh, REFRESH_MILLISECONDS);
