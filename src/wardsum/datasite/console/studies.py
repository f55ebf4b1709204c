"""Approved requests: their progress and logs, revoking, pausing, and releasing a script's files."""

import hashlib

from starlette.responses import Response

from wardsum.datasite.console.requests import entry_of, history_of, listed
from wardsum.datasite.site import Site
from wardsum.datasite.store.requests import Entry
from wardsum.errors import WardsumError
from wardsum.study.messages import Outputs
from wardsum.web.pages import Page, PageError, Pages, Redirect, Reply, Visit, attachment

_LOG_CHARACTERS, _FILE_BYTES, _EVENTS = 20_000, 20_000, 8

pages = Pages()


@pages.get("/studies")
def running(site: Site, visit: Visit) -> Reply:
    listing = listed(site, visit, "accepted")
    releases = {entry.id: _releases(site, entry.id) for entry in listing[0]}
    return Page("running.html", {"listing": listing, "releases": releases})


@pages.get("/studies/{study}")
def progress(site: Site, visit: Visit, study: str, problem: WardsumError | None = None) -> Reply:
    entry = entry_of(site, study)
    journal, files = site.journal(entry.id), site.outputs(entry.id)
    log = journal.read()
    shown = {
        "entry": entry,
        "history": history_of(site, entry),
        "releases": _releases(site, entry.id),
        "figures": journal.figures(),
        "log": log[-_LOG_CHARACTERS:],
        "log_is_cut": len(log) > _LOG_CHARACTERS,
        "files": files,
        "erased": files is None and _has_run(site, entry),
        "files_digest": _digest(files or {}),
        "shown_bytes": _FILE_BYTES,
        "events": site.audit.entries(study=entry.id, limit=_EVENTS),
        "has_model": entry.state == "done" and entry in site.models(),
        "reason": visit.text("reason"),
    }
    return Page("progress.html", shown, problem)


@pages.get("/studies/{study}/log")
def whole_log(site: Site, visit: Visit, study: str) -> Reply:
    study = entry_of(site, study).id
    return Response(site.journal(study).read(), headers=attachment(f"{study}.log"))


@pages.get("/studies/{study}/files/{name}")
def output(site: Site, visit: Visit, study: str, name: str) -> Reply:
    files = site.outputs(entry_of(site, study).id) or {}
    if name not in files:
        raise PageError(404, "The script wrote no such file.", "Choose one from its page.")
    return Response(files[name], headers=attachment(name))


@pages.post("/studies/{study}/release")
def release(site: Site, visit: Visit, study: str) -> Reply:
    study = entry_of(site, study).id
    if visit.text("digest") != _digest(site.outputs(study) or {}):
        raise PageError(409, "These are not the files that you were shown.", "Read them again.")
    site.release(study)
    return Redirect(f"/studies/{study}", "You have released the files.")


@pages.post("/studies/{study}/revoke")
def revoke(site: Site, visit: Visit, study: str) -> Reply:
    try:
        entry = site.revoke(entry_of(site, study).id, visit.text("reason"))
    except WardsumError as error:
        return progress(site, visit, study, problem=error)
    return Redirect(f"/studies/{entry.id}", "You have revoked the approval. Nothing more leaves.")


@pages.post("/pause")
def pause(site: Site, visit: Visit) -> Reply:
    site.pause()
    return Redirect("/studies")


@pages.post("/resume")
def resume(site: Site, visit: Visit) -> Reply:
    site.pause(False)
    return Redirect("/studies", "Approved studies carry on.")


def _releases(site: Site, study: str) -> tuple[int, int]:
    """How many this site has made, and how many are planned."""
    return site.progress(study), site.inbox.request(study).planned_releases


def _has_run(site: Site, entry: Entry) -> bool:
    deeds = () if entry.kind == "study" else ("script ran", "script failed")
    return any(site.audit.latest(entry.id, deed) for deed in deeds)


def _digest(files: dict[str, bytes]) -> str:
    return hashlib.sha256(Outputs(files=files).to_bytes()).hexdigest()
