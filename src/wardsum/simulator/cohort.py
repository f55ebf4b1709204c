"""One study over simulated sites, which take turns on the local cores."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce
from typing import Protocol

import numpy as np

from wardsum.crypto.adder import Adder
from wardsum.data.table import coarse_size
from wardsum.protocol.identity import Card, Identity, Signed
from wardsum.researcher.planning import plan as planning
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.progress import Progress
from wardsum.researcher.running.rounds import RoundLoop
from wardsum.researcher.running.state import State
from wardsum.researcher.running.watching import Watcher
from wardsum.sandbox import Sandbox
from wardsum.simulator.population import Population
from wardsum.simulator.site import SimulatedSite, open_policy
from wardsum.study.definition import Study
from wardsum.study.layout import carrier_for
from wardsum.study.manifest import SHARES, Request
from wardsum.study.messages import REQUEST, Call, Offer

_AUXILIARIES = [f"https://auxiliary-{number}.simulation.example" for number in range(SHARES)]

Answer = tuple[bytes, str, int]
Holdings = Mapping[str, tuple[Identity, Population]]


class Sites(Protocol):
    def acceptances(self) -> dict[str, Signed]: ...

    def answers(self, sites: list[str], body: bytes) -> Iterator[Answer]: ...


class LocalSites:
    def __init__(self, request: Request, holdings: Holdings, sandbox: Sandbox) -> None:
        cards, carrier = cards_of(holdings), carrier_for(request.manifest)
        self._sites = {
            email: SimulatedSite(request, identity, cards, own, sandbox, carrier)
            for email, (identity, own) in holdings.items()
        }

    def acceptances(self) -> dict[str, Signed]:
        return {email: site.acceptance() for email, site in self._sites.items()}

    def answers(self, sites: list[str], body: bytes) -> Iterator[Answer]:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            yield from pool.map(lambda email: self._sites[email].release(body), sites)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def cards_of(holdings: Holdings) -> dict[str, Card]:
    return {email: identity.card for email, (identity, _) in holdings.items()}


@dataclass
class DirectLink:
    """Stands in for the aggregator, and keeps the first thing that the code printed."""

    sites: Sites
    log: str = ""
    failed_shards: dict[str, int] = field(default_factory=dict)

    def acceptances(self) -> dict[str, Signed]:
        return self.sites.acceptances()

    def exchange(self, call: Call, body: bytes, adder: Adder, size: int, patient: bool) -> bytes:
        def payloads() -> Iterator[bytes]:
            sites = [signed.signer for signed in call.cohort]
            for site, (payload, log, failed) in zip(
                sites, self.sites.answers(sites, body), strict=True
            ):
                self.log, self.failed_shards[site] = self.log or log, failed
                yield payload

        return reduce(adder.add, payloads())

    def forget(self, call: Call) -> None:
        return


def site_names(count: int) -> list[str]:
    """The demo's addresses, so that a study which names sites runs in both."""
    return [f"data@hospital-{number:02}.example" for number in range(1, count + 1)]


def offer_of(name: str, own: Population) -> Offer:
    ids = own.table.patient_ids
    return Offer(
        name=name,
        summary="",
        version=1,
        patients=coarse_size(len(own.table) if ids is None else len(np.unique(ids))),
        rows=coarse_size(len(own.table)),
        columns=own.table.schema,
        policy=open_policy(),
    )


def run_study(
    study: Study,
    parts: Mapping[str, Population],
    host: Callable[[Request, Holdings], Sites],
    watcher: Watcher,
    fit: tuple[float, float] | None = None,
) -> tuple[Result, DirectLink]:
    researcher = Identity.generate("researcher@simulation.example", "Researcher", "researcher")
    holdings = {
        email: (Identity.generate(email, email[:100], "site"), own) for email, own in parts.items()
    }
    offers = {email: offer_of(study.dataset, own) for email, own in parts.items()}
    plan = planning.plan(
        study,
        offers,
        researcher.card,
        cards_of(holdings),
        fits=fit and (fit,),
        auxiliaries=_AUXILIARIES,
    )
    request = Request.read(researcher.sign(REQUEST, plan.manifest.to_bytes()))
    link, state = (
        DirectLink(host(request, holdings)),
        State.starting(request.manifest, plan.weights),
    )
    loop = RoundLoop(request, plan.keys, link, Progress(), state, lambda progress, state: None)
    loop.run(watcher.progress)
    return Result.of(request, loop.progress, state), link
