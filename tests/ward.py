"""Real sites in one process, with the test in the place of the researcher and the network."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

import wardsum as ws
from wardsum.datasite.agent.serving import open_gate
from wardsum.datasite.site import Site
from wardsum.protocol.identity import Identity
from wardsum.researcher.planning import plan as planning
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.progress import Progress
from wardsum.researcher.running.rounds import RoundLoop
from wardsum.researcher.running.state import State
from wardsum.study.manifest import Request
from wardsum.study.messages import REQUEST, Call, ReleaseId
from wardsum.study.tensors import frame

SCHEMA = """version = 1
[columns.age]
kind = "integer"
bounds = [0, 100]
[columns.marker]
kind = "number"
bounds = [-5, 5]
[columns.ward]
kind = "category"
levels = ["east", "north", "west"]
[columns.ill]
kind = "category"
levels = ["no", "yes"]
"""


def patients(count, seed):
    random = np.random.default_rng(seed)
    marker = random.normal(size=count).round(3)
    return pd.DataFrame(
        {
            "mrn": [f"P{seed}-{number}" for number in range(count)],
            "age": random.integers(20, 90, count),
            "marker": marker,
            "ward": random.choice(["east", "north", "west"], count),
            "ill": np.where(marker + random.normal(0, 0.4, count) > 0, "yes", "no"),
        }
    )


def add_patients(site, rows, name="clinic", **options):
    source, schema = site.home.with_suffix(".csv"), site.home.with_suffix(".toml")
    rows.to_csv(source, index=False)
    schema.write_text(SCHEMA)
    site.add_dataset(name, source, schema=schema, **{"patient_id": "mrn", **options})
    site.publish(name)


def study(**changes):
    usual = {"model": ws.models.Logistic, "rounds": 2, "encryption": ws.Masks(), "scale": False}
    return ws.Study(**{"name": "test", "dataset": "clinic", "label": "ill", **usual, **changes})


class Ward:
    def __init__(self, folder, sandbox, sites=3, size=60):
        self.sandbox = sandbox
        self.researcher = Identity.generate("group@university.example", "Group", "researcher")
        self.sites = [
            Site.create(folder / f"site{n}", name=f"Site {n}", email=f"data@site{n}.example")
            for n in range(sites)
        ]
        self.site = self.sites[0]
        self.cards = {site.email: site.party.card for site in self.sites}
        for seed, site in enumerate(self.sites):
            site.party.roster.pin([self.researcher.card, *self.cards.values()])
            add_patients(site, patients(size, seed))

    def offers(self, dataset="clinic"):
        email = self.researcher.card.email
        return {
            site.email: offer
            for site in self.sites
            for offer in site.datasets.catalogs([email])[email].offers
            if offer.name == dataset
        }

    def plan(self, **changes):
        wanted = study(**changes)
        offers = self.offers(wanted.dataset)
        offers = {site: offers[site] for site in wanted.sites or offers}
        return planning.plan(wanted, offers, self.researcher.card, self.cards)

    def file(self, terms):
        request = Request.read(self.researcher.sign(REQUEST, terms.to_bytes()))
        for site in self.sites:
            if site.email in terms.members:
                site.inbox.receive(request.signed, self.researcher.card)
        return request

    def submit(self, **changes):
        plan = self.plan(**changes)
        return Submitted(self, plan, self.file(plan.manifest))

    def approved(self, **changes):
        submitted = self.submit(**changes)
        for site in submitted.sites:
            site.approve(submitted.id)
        return submitted


@dataclass
class Submitted:
    ward: Ward
    plan: planning.Plan
    request: Request

    def __post_init__(self):
        self.id, self.manifest = self.request.id, self.request.manifest
        self.sites = [site for site in self.ward.sites if site.email in self.manifest.members]
        self.state = State.starting(self.manifest, self.plan.weights)

    def acceptances(self):
        statuses = {s.email: s.inbox.status(s.inbox.entry(self.id)) for s in self.sites}
        return {email: status.acceptance for email, status in statuses.items() if status.acceptance}

    def call(self, stage=0, round=1, attempt=0, fit=0, tensors=(), **changes):
        release = ReleaseId(fit=fit, stage=stage, round=round, attempt=attempt)
        usual = {"digest": self.request.digest, "cohort": tuple(self.acceptances().values())}
        return frame(Call(release=release, **usual | changes), self.state.inputs() | dict(tensors))

    def gate(self, site=None):
        return open_gate(site or self.ward.site, self.id, self.ward.sandbox)

    def exchange(self, call, body, adder, size, patient):
        called = [site for site in self.sites if site.email in {s.signer for s in call.cohort}]
        return reduce(adder.add, [self.gate(site).release(body) for site in called])

    def forget(self, call):
        pass

    def run(self):
        loop = RoundLoop(self.request, self.plan.keys, self, Progress(), self.state, lambda *_: 0)
        loop.run()
        return Result.of(self.request, loop.progress, self.state)
