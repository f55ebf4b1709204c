"""The inbox, the review, and the owner's decision."""

from datetime import UTC, date, datetime, time
from typing import TYPE_CHECKING

from wardsum.datasite.approval.changes import code_diff
from wardsum.datasite.approval.review import Review
from wardsum.datasite.console.code import highlighted_files
from wardsum.datasite.site import Site
from wardsum.datasite.store.requests import Entry
from wardsum.errors import WardsumError
from wardsum.study.messages import OPEN, RequestState
from wardsum.web.pages import Page, PageError, Pages, Redirect, Reply, Visit

if TYPE_CHECKING:
    from wardsum.datasite.approval.trial import Trial

PAGE_ROWS = 50

pages = Pages()


def entry_of(site: Site, study: str) -> Entry:
    if entry := site.inbox.find(study):
        return entry
    raise PageError(404, "There is no such request.", "Choose one from the inbox.")


def listed(site: Site, visit: Visit, *states: RequestState) -> tuple[list[Entry], int, bool]:
    """One page of requests, the page's number, and whether another follows."""
    number = visit.number("page")
    entries = site.inbox.entries(*states, limit=PAGE_ROWS + 1, offset=number * PAGE_ROWS)
    return entries[:PAGE_ROWS], number, len(entries) > PAGE_ROWS


def history_of(site: Site, entry: Entry) -> dict[str, object]:
    """Who closed it, and what has taken its place."""
    closing = None if entry.state in OPEN else site.audit.latest(entry.id, entry.state)
    return {"closing": closing, "successors": site.records.requests.successors(entry.id)}


@pages.get("/")
def inbox(site: Site, visit: Visit) -> Reply:
    return Page("inbox.html", {"listing": listed(site, visit, "pending"), "everything": False})


@pages.get("/requests")
def all_requests(site: Site, visit: Visit) -> Reply:
    return Page("inbox.html", {"listing": listed(site, visit), "everything": True})


@pages.get("/requests/{study}")
def review(
    site: Site,
    visit: Visit,
    study: str,
    trial: "Trial | None" = None,
    problem: WardsumError | None = None,
) -> Reply:
    described = site.review(entry_of(site, study).id)
    files = site.inbox.request(described.entry.id).terms.files
    shown = {
        "review": described,
        "entry": described.entry,
        "history": history_of(site, described.entry),
        "code": highlighted_files(files),
        "diff": _diff(site, described),
        "trial": trial,
        "typed": visit.text,
    }
    return Page("review.html", shown, problem)


@pages.get("/requests/{study}/standing")
def standing(site: Site, visit: Visit, study: str) -> Reply:
    """The parts of the review that change. The rest can be costly."""
    entry = entry_of(site, study)
    return Page("request.html", {"entry": entry, "history": history_of(site, entry)})


@pages.post("/requests/{study}/try")
def try_request(site: Site, visit: Visit, study: str) -> Reply:
    try:
        trial = site.try_request(entry_of(site, study).id)
    except WardsumError as error:
        return review(site, visit, study, problem=error)
    return review(site, visit, study, trial=trial)


@pages.post("/requests/{study}/approve")
def approve(site: Site, visit: Visit, study: str) -> Reply:
    study = entry_of(site, study).id
    try:
        if visit.text("digest") != site.inbox.request(study).digest.hex():
            raise PageError(409, "This is not the request that you were shown.", "Read it again.")
        site.approve(
            study,
            note=visit.text("note"),
            until=_end_of(visit.text("until")),
            share_figures=bool(visit.text("share_figures")),
            override=visit.text("override"),
        )
    except WardsumError as error:
        return review(site, visit, study, problem=error)
    return Redirect(f"/studies/{study}", "You have approved this request.")


@pages.post("/requests/{study}/deny")
def deny(site: Site, visit: Visit, study: str) -> Reply:
    try:
        entry = site.deny(entry_of(site, study).id, visit.text("reason"))
    except WardsumError as error:
        return review(site, visit, study, problem=error)
    return Redirect(f"/requests/{entry.id}", "You have denied this request.")


def _diff(site: Site, described: Review) -> str:
    """The review's own has been spelled out, after which nothing tells what to mark."""
    if not (described.replaces and described.diff):
        return ""
    return code_diff(site.inbox.request(described.replaces), site.inbox.request(described.entry.id))


def _end_of(day: str) -> datetime | None:
    if not day:
        return None
    try:
        last = date.fromisoformat(day)
    except ValueError:
        raise WardsumError(f"{day!r} is not a date.", "Write it as 2027-12-31.") from None
    # The calendar's first and last days do not exist in every time zone.
    return datetime.combine(min(max(last, date(2000, 1, 1)), date(9000, 1, 1)), time.max, UTC)
