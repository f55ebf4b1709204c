"""Real sites in one process, with the test in the place of the researcher and the network."""

import hashlib
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

import wardsum as ws
from wardsum.crypto.fixed_point import signed
from wardsum.crypto.masks import StudyKey
from wardsum.datasite.agent.opening import open_gate
from wardsum.datasite.release.pacing import Clock
from wardsum.datasite.site import Site
from wardsum.learning.tensors import frame, unframe, unpack
from wardsum.protocol.identity import Identity
from wardsum.researcher.planning import plan as planning
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.rounds import RoundLoop
from wardsum.study.acceptance import Acceptance
from wardsum.study.messages import ReleaseId
from wardsum.study.request import Request

AUXILIARIES = [f"https://auxiliary-{number}.example" for number in range(3)]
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
    if changes.get("analysis"):
        usual = {"encryption": ws.Masks()}
    elif changes.get("label") in ("label", "marked", ws.Segmentation()):  # a set of images
        del usual["scale"]
    elif not changes.get("scale"):
        usual["impute"] = "midpoint"
    return ws.Study(**{"name": "test", "dataset": "clinic", "label": "ill", **usual, **changes})


class NoWaits(Clock):
    def sleep(self, seconds):
        pass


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

    def plan(self, rehearse_in=None, **changes):
        wanted = study(**changes)
        offers = self.offers(wanted.dataset)
        offers = {site: offers[site] for site in wanted.sites or offers}
        return planning.plan(
            wanted,
            offers,
            self.researcher,
            self.cards,
            auxiliaries=AUXILIARIES,
            rehearse_in=rehearse_in,
        )

    def file(self, terms):
        request = Request.sign(self.researcher, terms)
        for site in self.sites:
            if site.email in terms.members:
                site.inbox.receive(request.signed, self.researcher.card)
        return request

    def submit(self, **changes):
        plan = self.plan(**changes)
        return Submitted(self, plan, self.file(plan.manifest))

    def adopt(self, plan, manifest):
        """An approved study from a manifest that the planner would not have written."""
        submitted = Submitted(self, plan, self.file(manifest))
        for site in submitted.sites:
            site.approve(submitted.id)
        return submitted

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
        start = Checkpoint.starting(self.request, self.plan.weights)
        self.loop = RoundLoop(start, self.plan.keys, self, lambda checkpoint: None)
        self.seen = []  # each stage, with all that the researcher's keys open of its sum

    def acceptances(self):
        statuses = {s.email: s.inbox.status(s.inbox.entry(self.id)) for s in self.sites}
        return {email: status.acceptance for email, status in statuses.items() if status.acceptance}

    def ready(self, method=None, part="sums"):
        """Run it honestly until that method, by default the main one, is next."""
        wanted = method or self.manifest.main.name, part
        while (self.stage.method.name, self.stage.part) != wanted:
            self.loop.attempt()
        return self

    @property
    def stage(self):
        return self.loop.checkpoint.course.stage

    def call(self, tensors=(), **changes):
        """The next call as the researcher's client would send it, but for the changes."""
        checkpoint = self.loop.checkpoint
        if not checkpoint.progress.cohort:
            checkpoint = checkpoint.changed(cohort=tuple(self.acceptances().values()))
            self.loop.checkpoint = checkpoint
        release = {**checkpoint.course.next._asdict(), "attempt": checkpoint.progress.attempt}
        release |= {name: changes.pop(name) for name in release if name in changes}
        call, body = checkpoint.call(ReleaseId(**release))
        return frame(call.changed(**changes), unpack(unframe(body)[1]) | dict(tensors))

    def relayed(self):
        """The tensors of the next call."""
        return unpack(unframe(self.call())[1])

    def gate(self, site=None, clock=None):
        return open_gate(site or self.ward.site, self.id, self.ward.sandbox, clock or NoWaits())

    def exchange(self, call, body, adder, size, last_try):
        called = [site for site in self.sites if site.email in {s.signer for s in call.cohort}]
        payloads = [self.gate(site).release(body) for site in called]
        self.seen.append((self.stage, self.opened(payloads, body, called)))
        return reduce(adder.add, payloads)

    def opened(self, payloads, body, sites):
        """What the researcher's own keys make of these answers to the next call, without tags."""
        keys, stage, accepted = self.plan.keys, self.stage, self.acceptances()
        carrier = self.manifest.carriage.carrier(keys.carrier_secret)
        words = carrier.unload(reduce(carrier.adder(stage.shape).add, payloads), stage.shape)
        peers = [Acceptance.model_validate_json(accepted[site.email].body).key for site in sites]
        StudyKey(keys.mask_secret).mask(words, peers, hashlib.sha256(body).digest())
        return signed(words, stage.shape.bits)[: stage.headcount + 1]

    def forget(self, call):
        pass

    def run(self):
        self.loop.run()
        return Result.of(self.loop.checkpoint)
