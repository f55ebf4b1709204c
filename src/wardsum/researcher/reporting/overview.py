"""Where a request stands, site by site."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Literal

from wardsum.displayed import html
from wardsum.record import Record
from wardsum.researcher.running.link import explain
from wardsum.researcher.running.store import Stored
from wardsum.study.messages import OPEN


class SiteStanding(Record):
    state: str
    words: str
    awaited: bool
    has_approved: bool  # even if the request has closed since


class Overview(Record):
    id: str
    name: str
    kind: str
    dataset: str
    state: Literal[
        "awaiting approval",
        "approved",
        "running",
        "interrupted",
        "failed",
        "stopped",
        "done",
        "cancelled",
        "expired",
    ]
    releases: int
    planned: int  # the most that it can make
    failure: str  # of the latest run
    sites: dict[str, SiteStanding]

    @property
    def out_of(self) -> int:
        """A method that converges early needs fewer releases than were planned."""
        return self.releases if self.state == "done" else self.planned

    def _repr_html_(self) -> str:
        return html("status", self)


def overview(stored: Stored, missing: Collection[str]) -> Overview:
    """`missing` are the sites that have not answered the current round."""
    request, terms = stored.request, stored.request.terms
    standing, sites = stored.standing(), {}
    for site in terms.members:
        status = standing.sites.get(site)
        state = status.state if status else "not received"
        behind = site in missing and state == "accepted"
        words = explain(status) + ("; it has not answered the current round" if behind else "")
        awaited = not standing.outcome and (behind or state in ("not received", "pending"))
        approved = state in ("accepted", "done") or bool(status and status.was_approved)
        sites[site] = SiteStanding(state=state, words=words, awaited=awaited, has_approved=approved)
    releases = len(stored.progress().history) if request.is_study else 0
    return Overview.model_validate(
        {
            **terms.model_dump(include={"name", "kind", "dataset"}),
            "id": stored.id,
            "state": standing.outcome or _state(stored, sites, bool(releases or missing)),
            "releases": releases,
            "planned": request.planned_releases if request.is_study else 0,
            "failure": standing.failure.cause if standing.failure and not standing.outcome else "",
            "sites": sites,
        }
    )


def _state(stored: Stored, sites: dict[str, SiteStanding], begun: bool) -> str:
    request = stored.request
    needed = request.needed_sites
    states = [site.state for site in sites.values()]
    if datetime.now(UTC) > request.terms.expires:
        return "expired"
    willing = sum(state in (*OPEN, "not received", "done") for state in states)
    if willing < needed or request.is_outdated:
        return "stopped"
    approved = states.count("accepted") + states.count("done") >= needed
    if stored.is_running():
        return "running" if begun or approved else "awaiting approval"
    if stored.standing().failure:
        return "failed"
    if begun:
        return "interrupted"
    return "approved" if approved else "awaiting approval"
