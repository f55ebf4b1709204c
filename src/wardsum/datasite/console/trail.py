"""The audit trail."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from starlette.responses import StreamingResponse

from wardsum.datasite.console.requests import PAGE_ROWS, entry_of
from wardsum.datasite.site import Site
from wardsum.text import counted
from wardsum.web.pages import Page, Pages, Redirect, Reply, Visit, attachment

pages = Pages()


@pages.get("/audit")
def trail(site: Site, visit: Visit) -> Reply:
    study = entry_of(site, visit.query["study"]).id if visit.query.get("study") else None
    before = visit.number("before")
    events = site.audit.entries(study=study, before=before, limit=PAGE_ROWS + 1)
    shown = {"events": events[:PAGE_ROWS], "more": len(events) > PAGE_ROWS}
    return Page("audit.html", shown | {"study": study, "before": before})


@pages.post("/audit/verify")
def verify(site: Site, visit: Visit) -> Reply:
    checked = counted(site.audit.verify(), "signature")
    return Redirect("/audit", f"The trail is whole: {checked} checked, and no entry is missing.")


@pages.get("/audit/export")
def export(site: Site, visit: Visit) -> Reply:
    with tempfile.TemporaryDirectory(dir=site.home, prefix=".partial-") as folder:
        site.audit.export(path := Path(folder, "audit.jsonl"))
        return StreamingResponse(_chunks(path.open("rb")), headers=attachment(path.name))


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, 1 << 20), b"")
