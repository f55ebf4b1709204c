"""One study over simulated sites, which take turns on the local cores."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce
from typing import Protocol

from threadpoolctl import ThreadpoolController

from wardsum.crypto.adder import Adder
from wardsum.data.table import coarse_size
from wardsum.learning.findings import Metrics
from wardsum.protocol.identity import Card, Identity, Signed
from wardsum.researcher.planning import plan as planning
from wardsum.researcher.planning.rehearsing import OpenSandbox
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.rounds import RoundLoop
from wardsum.researcher.running.watching import Watcher
from wardsum.sandbox import Sandbox
from wardsum.simulator.population import Population
from wardsum.simulator.site import Answer, Holding, SimulatedSite
from wardsum.study.carriers import SHARES
from wardsum.study.definition import Study
from wardsum.study.messages import Call, Offer
from wardsum.study.policy import Policy
from wardsum.study.request import StudyRequest
from wardsum.study.trained import TrainedModel

_AUXILIARIES = [f"https://auxiliary-{number}.simulation.example" for number in range(SHARES)]

Holdings = Mapping[str, Holding]


class Sites(Protocol):
    def acceptances(self) -> dict[str, Signed]: ...

    def answers(self, sites: list[str], body: bytes) -> Iterator[Answer]: ...

    def own_metrics(self) -> list[Metrics | None]: ...


Host = Callable[[StudyRequest, Holdings], Sites]


class LocalSites:
    def __init__(self, request: StudyRequest, holdings: Holdings, sandbox: Sandbox) -> None:
        cards, carrier = cards_of(holdings), request.manifest.carriage.carrier()
        self._sites = {
            email: SimulatedSite(request, holding, cards, sandbox, carrier)
            for email, holding in holdings.items()
        }
        self._blas = ThreadpoolController().select(user_api="blas")

    def acceptances(self) -> dict[str, Signed]:
        return {email: site.acceptance() for email, site in self._sites.items()}

    def answers(self, sites: list[str], body: bytes) -> Iterator[Answer]:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            # The sites already fill the cores, so the threads of numpy's BLAS would only contend.
            with self._blas.limit(limits=1):
                yield from pool.map(lambda email: self._sites[email].release(body), sites)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def own_metrics(self) -> list[Metrics | None]:
        return [site.own_metrics() for site in self._sites.values()]


def cards_of(holdings: Holdings) -> dict[str, Card]:
    return {email: holding.identity.card for email, holding in holdings.items()}


@dataclass
class DirectLink:
    """Stands in for the aggregator, and keeps the first thing that the code printed."""

    sites: Sites
    log: str = ""
    failed_shards: dict[str, int] = field(default_factory=dict)

    def acceptances(self) -> dict[str, Signed]:
        return self.sites.acceptances()

    def exchange(self, call: Call, body: bytes, adder: Adder, size: int, last_try: bool) -> bytes:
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


def offer_of(name: str, own: Population, policy: Policy) -> Offer:
    ids = own.table.patient_ids
    return Offer(
        name=name,
        summary="",
        version=1,
        patients=coarse_size(len(own.table.rows_of_each_patient())),
        rows=coarse_size(len(own.table)),
        unit="row" if ids is None else "patient",
        own_split=own.table.held_out is not None,
        columns=own.table.schema,
        policy=policy,
    )


@dataclass(frozen=True)
class Run:
    """`result` is what a researcher would get, and the rest what only a simulation can know."""

    result: Result
    exact: Metrics | None
    evaluated: dict[int, TrainedModel]  # by fit
    log: str
    failed_shards: int


def run_study(
    study: Study,
    parts: Mapping[str, Population],
    host: Host,
    watcher: Watcher,
    policy: Policy,
    rehearse_in: OpenSandbox | None = None,
    as_written: bool = False,
) -> Run:
    researcher = Identity.generate("researcher@simulation.example", "Researcher", "researcher")
    holdings = {
        email: Holding(Identity.generate(email, email[:100], "site"), own, policy)
        for email, own in parts.items()
    }
    offers = {email: offer_of(study.dataset, own, policy) for email, own in parts.items()}
    plan = planning.plan(
        study,
        offers,
        researcher,
        cards_of(holdings),
        auxiliaries=_AUXILIARIES,
        rehearse_in=rehearse_in,
        as_written=as_written,
    )
    link, evaluated = DirectLink(host(plan.request, holdings)), {}

    def keep(checkpoint: Checkpoint) -> None:
        course = checkpoint.course
        if course.next and course.stage.method.reads == "held-out":
            evaluated[course.next.fit] = TrainedModel(plan.manifest, course.public_state)

    loop = RoundLoop(Checkpoint.starting(plan.request, plan.weights), plan.keys, link, keep)
    loop.run(watcher.progress)
    exact = plan.manifest.task.outcome.pooled(list(filter(None, link.sites.own_metrics())))
    failed_shards = sum(link.failed_shards.values())
    return Run(Result.of(loop.checkpoint), exact, evaluated, link.log, failed_shards)
