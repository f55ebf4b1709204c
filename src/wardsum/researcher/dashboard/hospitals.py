"""The pinned hospitals: what each has published, and where it stands on the open requests."""

from itertools import islice

from wardsum.researcher.dashboard.overviews import overviews
from wardsum.researcher.dashboard.runs import Runs
from wardsum.researcher.running.store import Stored
from wardsum.web.pages import Page, Pages, Reply, Visit

_OPEN_STUDIES = 10

pages = Pages()


@pages.get("/hospitals")
def hospitals(runs: Runs, visit: Visit) -> Reply:
    researcher = runs.researcher
    unfinished = (s for s in Stored.all(researcher.party.home) if not s.standing().outcome)
    shown = {
        "sites": [card for card in researcher.party.roster.cards().values() if card.role == "site"],
        "published": researcher.datasets(),
        "studies": list(overviews(researcher, islice(unfinished, _OPEN_STUDIES)).values()),
    }
    return Page("hospitals.html", shown)
