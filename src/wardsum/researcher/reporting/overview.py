"""Where a request stands, site by site."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Literal

from wardsum.record import Record
from wardsum.researcher.running.link import explain
from wardsum.researcher.running.progress import schedule
from wardsum.researcher.running.store import Stored
from wardsum.study.manifest import Manifest, OneOff
from wardsum.study.messages import OPEN


class SiteStanding(Record):
    state: str
    words: str
    awaited: bool


class Overview(Record):
    id: str
    name: str
    kind: str
    dataset: str
    state: Literal[
        "awaiting approval", "approved", "running", "stopped", "done", "cancelled", "expired"
    ]
    releases: int
    planned: int
    sites: dict[str, SiteStanding]


def overview(stored: Stored, missing: Collection[str]) -> Overview:
    """`missing` are the sites that have not answered the current round."""
    terms = stored.request.terms
    standing, sites = stored.standing(), {}
    for site in terms.members:
        status = standing.sites.get(site)
        state = status.state if status else "not received"
        behind = site in missing and state == "accepted"
        words = explain(status) + ("; it has not answered the current round" if behind else "")
        awaited = not standing.outcome and (behind or state in ("not received", "pending"))
        sites[site] = SiteStanding(state=state, words=words, awaited=awaited)
    is_study = isinstance(terms, Manifest)
    releases = len(stored.progress().history) if is_study else 0
    return Overview.model_validate(
        {
            **terms.model_dump(include={"name", "kind", "dataset"}),
            "id": stored.id,
            "state": standing.outcome or _state(terms, sites, bool(releases or missing)),
            "releases": releases,
            "planned": len(schedule(terms)) if isinstance(terms, Manifest) else 0,
            "sites": sites,
        }
    )


def _state(terms: Manifest | OneOff, sites: dict[str, SiteStanding], begun: bool) -> str:
    needed = terms.min_sites if isinstance(terms, Manifest) else 1
    states = [site.state for site in sites.values()]
    if datetime.now(UTC) > terms.expires:
        return "expired"
    if sum(state in (*OPEN, "not received", "done") for state in states) < needed:
        return "stopped"
    if begun:
        return "running"
    return (
        "approved"
        if states.count("accepted") + states.count("done") >= needed
        else "awaiting approval"
    )
