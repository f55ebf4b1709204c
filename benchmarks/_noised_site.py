"""One real site that answers a DP-SGD study's calls in this process, with all of its waits."""

import time
from dataclasses import dataclass, field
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
    gate: Gate
    accepted: dict[str, Signed]
    seconds: list[float] = field(default_factory=list)

    def acceptances(self):
        return self.accepted

    def exchange(self, call, body, adder, size, last_try):
        start = time.perf_counter()
        payload = self.gate.release(body)
        self.seconds.append(time.perf_counter() - start)
        return payload

    def forget(self, call):
        pass


def timed_rounds(folder: Path, sandbox: Sandbox, table: Table, model, rounds: int):
    """Yields the seconds from each call's arrival until its answer is recorded."""
    site = ws.Site.create(folder, name="Hospital", email="data@hospital.example")
    researcher = Identity.generate("group@university.example", "Group", "researcher")
    site.party.roster.pin([researcher.card, site.party.card])
    site.datasets.add("rows", table, Reading(), site.actor)
    site.publish("rows")
    [offer] = site.datasets.catalogs([researcher.card.email])[researcher.card.email].offers
    study = ws.Study(
        name="round",
        dataset="rows",
        label="label",
        model=model,
        privacy=ws.DPSGD(epsilon=1),
        encryption=None,
        rounds=rounds,
        holdout=0,
        **({} if table.schema.image else {"scale": False}),
    )
    planned = plan(study, {site.email: offer}, researcher, {site.email: site.party.card})
    entry = site.inbox.receive(planned.request.signed, researcher.card)
    site.approve(entry.id)
    acceptance = site.inbox.status(site.inbox.entry(entry.id)).acceptance
    link = DirectLink(open_gate(site, entry.id, sandbox), {site.email: acceptance})
    start = Checkpoint.starting(planned.request, planned.weights)
    loop = RoundLoop(start, planned.keys, link, lambda checkpoint: None)
    for _ in range(rounds):
        loop.attempt()
        yield link.seconds[-1]
