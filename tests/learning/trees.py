"""Trees grown over several sites' rows, screening included, with no cryptography."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pandas as pd

from tests.methods import NO_RULES, USUAL_RULES, rows_of
from wardsum.data.schema import Column, Schema
from wardsum.learning.methods.chain import Chain
from wardsum.learning.methods.method import Setup
from wardsum.learning.methods.releases import EXACT_UNIT, Total
from wardsum.learning.methods.screening import Screening
from wardsum.learning.methods.trees.settings import Circumstances
from wardsum.learning.rows import Rows
from wardsum.learning.task import resolve_task
from wardsum.study.splits import Holdout

# Gaussian noise of this many sensitivities gives ε = 1 at δ = 1e-5.
_AT_EPSILON_ONE = 3.731
_AS_THEY_ARE = {"outputs": lambda rows, reuse: rows.x, "memory": {}, "site": "site"}


WARDS = tuple("abcdefgh")
SCHEMA = Schema(
    columns=(
        Column(name="dose", kind="number", bounds=(0, 1000)),
        Column(name="marker", kind="number", bounds=(-5, 5)),
        Column(name="visits", kind="integer", bounds=(0, 9)),
        Column(name="ward", kind="category", levels=WARDS),
        Column(name="sex", kind="category", levels=("F", "M")),
        Column(name="ill", kind="integer", bounds=(0, 1)),
        Column(name="grade", kind="integer", bounds=(0, 2)),
        Column(name="cost", kind="number", bounds=(0, 20_000)),
        Column(name="days", kind="number", bounds=(0, 1000)),
        Column(name="died", kind="integer", bounds=(0, 1)),
    )
)
FEATURES = ["dose", "marker", "visits", "ward", "sex"]


def task_of(label):
    return resolve_task({"site": SCHEMA}, label, FEATURES)


def table(rows, seed):
    """Risk turns on a skewed dose, its absence, scattered wards and an interaction."""
    random = np.random.default_rng(seed)
    dose = np.where(random.random(rows) < 0.2, np.nan, random.lognormal(1, 1, rows).round(1))
    marker, ward, sex = (
        random.normal(size=rows),
        random.integers(-1, 8, rows),
        random.integers(0, 2, rows),
    )
    risk = np.nan_to_num(np.log(dose + 0.1) - 1, nan=1) + ward % 2 * 2 - 1 + marker * (2 * sex - 1)
    event, end = random.exponential(500 / np.exp(risk)), random.uniform(0, 1000, rows)
    return pd.DataFrame(
        {
            "dose": dose,
            "marker": marker.round(2),
            "visits": random.integers(0, 10, rows),
            "ward": pd.Categorical.from_codes(ward, WARDS),
            "sex": pd.Categorical.from_codes(sex, ["F", "M"]),
            "ill": (risk + random.logistic(size=rows) > 0).astype(int),
            "grade": np.digitize(risk + random.normal(size=rows), [-1, 1]),
            "cost": 5000 + 300 * (risk + random.normal(size=rows)),
            "days": np.minimum(event, end),
            "died": (event < end).astype(int),
        }
    )


def frames(sites, rows):
    return [table(rows, seed) for seed in range(sites)]


@dataclass
class Grown:
    chain: Chain
    state: dict  # what the researcher gets
    rounds: int

    @property
    def trees(self):
        return self.chain.methods[-1]

    @property
    def own(self):
        return self.chain.view(self.trees, self.state)

    def binned(self, frame):
        rows = frame if isinstance(frame, Rows) else rows_of(self.trees.task, frame)
        return self.chain.inputs(rows.x, self.state)

    def outputs(self, frame):
        return self.chain.outputs(self.binned(frame), self.state)


def grow(settings, task, frames, *, rules=USUAL_RULES, epsilon=None, early_stopping=None, seed=0):
    sites = [own if isinstance(own, Rows) else rows_of(task, own) for own in frames]
    patients = sum(len(np.unique(rows.patients)) for rows in sites)
    known = Circumstances(len(task.features), patients, epsilon, None, early_stopping)
    rules, noised = NO_RULES if epsilon else rules, bool(epsilon)
    setup = Setup(task, built_in=True, noised=noised, rules=rules, seed=seed)
    methods = [method.within(setup) for method in settings.methods(known)]
    assert not [problem for method in methods for problem in method.problems()]
    screening = Screening.of(setup, methods, Holdout())
    chain = Chain(setup, (screening, *methods), (1,) * len(task.classes))
    state, random, runner = (
        chain.start({}),
        np.random.default_rng(seed),
        SimpleNamespace(**_AS_THEY_ARE),
    )
    for step in chain.methods[noised:]:
        prepared = [replace(r, x=chain.inputs(r.x, state, step), noised=noised) for r in sites]
        release, noise, rounds = step.release(), 0, 0
        if epsilon:
            share = step.budget_share / sum(method.budget_share for method in methods)
            noise = (
                _AT_EPSILON_ONE / epsilon * release.sensitivity(2) * (step.rounds / share) ** 0.5
            )
        while rounds < step.rounds and not step.finished(view := chain.view(step, state)):
            sums = sum(step.measure(rows, view, runner) for rows in prepared) / EXACT_UNIT
            total = Total(sums + random.normal(0, noise, release.size), noise, patients)
            state |= chain.placed(step, step.absorb(total, view))
            rounds += 1
        state |= chain.disclosed(step, state)
    return Grown(chain, chain.public(state), rounds)
