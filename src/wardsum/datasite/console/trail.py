"""The audit trail."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from starlette.responses import StreamingResponse

from wardsum.datasite.console.requests import PAGE_ROWS, entry_of
from wardsum.datasite.site import Site
from wardsum.datasite.store.audit import Entry
from wardsum.text import counted
from wardsum.web.pages import Page, Pages, Redirect, Reply, Visit, attachment

_HASHES = ("digest", "input", "sha256")

pages = Pages()


@pages.get("/audit")
def trail(site: Site, visit: Visit) -> Reply:
    (study, words), before = _filter(site, visit), visit.number("before")
    where = _matching(site, study, words) if words else None
    events = site.audit.entries(study=study, before=before, limit=PAGE_ROWS + 1, where=where)
    shown = {
        "events": events[:PAGE_ROWS],
        "more": len(events) > PAGE_ROWS,
        "names": site.records.requests.names(),
        "study": study,
        "words": words,
        "before": before,
    }
    return Page("audit.html", shown)


@pages.post("/audit/verify")
def verify(site: Site, visit: Visit) -> Reply:
    checked = counted(site.audit.verify(), "signature")
    return Redirect("/audit", f"The trail is whole: {checked} checked, and no entry is missing.")


@pages.get("/audit/export")
def export(site: Site, visit: Visit) -> Reply:
    study, words = _filter(site, visit)
    where = _matching(site, study, words) if study or words else None
    with tempfile.TemporaryDirectory(dir=site.home, prefix=".partial-") as folder:
        path = Path(folder, "audit-filtered.jsonl" if where else "audit.jsonl")
        site.audit.export(path, where)
        return StreamingResponse(_chunks(path.open("rb")), headers=attachment(path.name))


def _filter(site: Site, visit: Visit) -> tuple[str, str]:
    study = visit.query.get("study", "")
    return study and entry_of(site, study).id, visit.query.get("words", "").strip()


def _matching(site: Site, study: str, words: str) -> Callable[[Entry], bool]:
    """Each word must occur in something that the page shows of an entry, other than a hash."""
    names, wanted = site.records.requests.names(), words.casefold().split()

    def matches(entry: Entry) -> bool:
        details = (value for name, value in entry.details.items() if name not in _HASHES)
        about = [entry.study, names.get(entry.study)] if entry.study else []
        shown = [entry.time.date(), entry.actor, entry.action, *about, *details]
        text = " ".join(map(str, shown)).casefold()
        return study in ("", entry.study) and all(word in text for word in wanted)

    return matches


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, 1 << 20), b"")
