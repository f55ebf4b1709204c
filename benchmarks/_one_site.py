"""Real sites that answer a study's calls in this process, one after another. The first is timed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

import wardsum as ws
from wardsum.data.table import Table
from wardsum.datasite.agent.opening import open_gate
from wardsum.datasite.datasets.dataset import Reading
from wardsum.datasite.release.gate import Gate
from wardsum.protocol.identity import Identity, Signed
from wardsum.researcher.planning.plan import plan
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.rounds import RoundLoop
from wardsum.sandbox import Sandbox


@dataclass
class DirectLink:
    gates: list[Gate]
    accepted: dict[str, Signed]
    seconds: list[float] = field(default_factory=list)

    def acceptances(self):
        return self.accepted

    def exchange(self, call, body, adder, size, last_try):
        timed, *others = self.gates
        start = time.perf_counter()
        payload = timed.release(body)
        self.seconds.append(time.perf_counter() - start)
        return reduce(adder.add, (gate.release(body) for gate in others), payload)

    def forget(self, call):
        pass


def timed_rounds(
    folder: Path, sandbox: Sandbox, tables: Sequence[Table], use_gpu: bool = False, **settings
):
    """Yields the seconds from each training call's arrival until its answer is recorded."""
    researcher = Identity.generate("group@university.example", "Group", "researcher")
    sites = [
        ws.Site.create(folder / f"site{n}", name=f"Hospital {n}", email=f"data@site{n}.example")
        for n in range(len(tables))
    ]
    cards, offers, email = (
        {site.email: site.party.card for site in sites},
        {},
        researcher.card.email,
    )
    for site, table in zip(sites, tables, strict=True):
        site.party.roster.pin([researcher.card, *cards.values()])
        site.set_policy(site.policy().changed(use_gpu=use_gpu))
        site.datasets.add("rows", table, Reading(), site.actor)
        site.publish("rows")
        [offers[site.email]] = site.datasets.catalogs([email])[email].offers
    settings |= {} if tables[0].schema.image else {"scale": False}
    study = ws.Study(name="round", dataset="rows", label="label", holdout=0, **settings)
    planned, link = plan(study, offers, researcher, cards), DirectLink([], {})
    for site in sites:
        entry = site.inbox.receive(planned.request.signed, researcher.card)
        site.approve(entry.id)
        link.accepted[site.email] = site.inbox.status(site.inbox.entry(entry.id)).acceptance
        link.gates.append(open_gate(site, entry.id, sandbox))
    start = Checkpoint.starting(planned.request, planned.weights)
    loop = RoundLoop(start, planned.keys, link, lambda checkpoint: None)
    while loop.checkpoint.course.next:
        method = loop.checkpoint.course.stage.method
        loop.attempt()
        if method.name == "train":
            yield link.seconds[-1]
