"""The pinned hospitals: what each has published, and where it stands on the open requests."""

from itertools import islice

from wardsum.protocol.identity import Card
from wardsum.researcher.dashboard.overviews import online, overviews
from wardsum.researcher.dashboard.runs import Runs
from wardsum.researcher.running.store import Stored
from wardsum.web.pages import Page, Pages, Reply, Visit

_OPEN_STUDIES = 10

pages = Pages()


@pages.get("/hospitals")
def hospitals(runs: Runs, visit: Visit) -> Reply:
    researcher = runs.researcher
    unfinished = (s for s in Stored.all(researcher.party.home) if not s.standing().outcome)
    studies, fresh = overviews(researcher, list(islice(unfinished, _OPEN_STUDIES)))
    connected = online(researcher) if fresh else None
    shown = {
        "sites": _sites(runs),
        "online": connected,
        "published": {} if connected is None else researcher.datasets(),
        "studies": studies,
    }
    return Page("hospitals.html", shown)


@pages.get("/hospitals/online")
def presence(runs: Runs, visit: Visit) -> Reply:
    """The part of the page that changes often. Catalogs are too large to fetch each time."""
    shown = {"sites": _sites(runs), "online": online(runs.researcher)}
    return Page("hospitals.html", {**shown, "published": {}, "studies": []})


def _sites(runs: Runs) -> list[Card]:
    cards = runs.researcher.party.roster.cards()
    return [card for _, card in sorted(cards.items()) if card.role == "site"]
