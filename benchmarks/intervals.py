"""How often 95% intervals hold the truth after imputation, weighting and noise.

The methods run as in their tests, on three sites' tables and with no cryptography.
"""

import argparse
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import wardsum as ws
from tests import methods
from wardsum.data.schema import Column, Schema
from wardsum.learning.methods.method import Method
from wardsum.learning.task import resolve_task
from wardsum.privacy import accounting

SCHEMA = Schema(
    columns=(
        Column(name="age", kind="number", bounds=(0, 120)),
        Column(name="marker", kind="number", bounds=(-10, 10)),
        Column(name="treated", kind="integer", bounds=(0, 1)),
        Column(name="stay", kind="number", bounds=(-20, 60)),
        Column(name="ill", kind="integer", bounds=(0, 1)),
        Column(name="days", kind="number", bounds=(0, 100)),
        Column(name="died", kind="integer", bounds=(0, 1)),
    )
)
# Of the linear predictor. The stay is 10 days, and 3 more for each unit of it.
EFFECTS = {"age": 0.02, "marker": 0.5, "treated": -0.4}
_DAYS_A_UNIT, _HAZARD, _LANDMARK = 3, 0.02, 40
_EPSILON, _DELTA = 1, 1e-5
Case = Callable[[int], list[bool]]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    coverage, failures = {}, {}
    for name in arguments.cases:
        each = [CASES[name](seed) for seed in range(arguments.repeats)]
        coverage[name] = round(float(np.mean([own for held in each for own in held])), 3)
        failures[name] = each.count([])
        print(name, coverage[name], failures[name], flush=True)
    return {"repeats": arguments.repeats, "coverage": coverage, "without_estimates": failures}


def patients(rows: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    age = random.normal(60, 12, rows)
    marker = (age - 60) / 24 + random.normal(size=rows)
    treated = (random.random(rows) < expit(0.7 * marker)).astype(float)
    frame = pd.DataFrame({"age": age, "marker": marker, "treated": treated})
    scores = (frame.assign(age=age - 60) * EFFECTS).sum(axis=1)
    onset, last_seen = random.exponential(np.exp(-scores) / _HAZARD), random.uniform(0, 100, rows)
    return frame.assign(
        stay=10 + _DAYS_A_UNIT * scores + random.normal(0, 4, rows),
        ill=(random.random(rows) < expit(scores - 0.7)).astype(float),
        days=np.minimum(onset, last_seen),
        died=(onset < last_seen).astype(float),
    )


def analysed(method: Method, label: str, frame: pd.DataFrame, seed: int, noised: bool) -> Any:
    features = [*EFFECTS, "days"] if label == "died" else list(EFFECTS)
    task, noise = resolve_task({"site": SCHEMA}, label, features), 0.0
    if noised:
        rounds = methods.bound(method, task, rules=methods.NO_RULES, noised=True).rounds
        # Three sites that share the noise each add enough for two.
        noise = _multiplier() * math.sqrt(rounds * 3 / 2)
    sites = [frame[site::3] for site in range(3)]
    return methods.run(method, task, sites, noise=noise, seed=[seed, 2]).result


@cache
def _multiplier() -> float:
    event = accounting.Event(mechanism="gaussian", multiplier=1, count=1)
    return accounting.calibrate([event], _EPSILON, _DELTA)


def holds(fit: Any, label: str) -> list[bool]:
    fit, held = getattr(fit, "cox", fit), []
    for own in fit.estimates:
        if effect := EFFECTS.get(own.term):
            truth = _DAYS_A_UNIT * effect if label == "stay" else math.exp(effect)
            held.append(own.low <= truth <= own.high)
    return held


def imputed(method: Method, label: str) -> Case:
    """About 58% of the rows lack a value. Whether the marker does depends on the outcome."""

    def case(seed: int) -> list[bool]:
        frame, random = patients(600, seed), np.random.default_rng([seed, 1])
        high = frame[label] > frame[label].mean()
        frame["marker"] = frame.marker.mask(random.random(600) < np.where(high, 0.5, 0.25))
        frame["age"] = frame.age.mask(random.random(600) < 0.25)
        frame["treated"] = frame.treated.mask(random.random(600) < 0.1)
        return holds(analysed(method, label, frame, seed, noised=False), label)

    return case


def weighted(method: Method, label: str) -> Case:
    return lambda seed: holds(analysed(method, label, patients(900, seed), seed, False), label)


def with_noise(method: Method, label: str, rows: int) -> Case:
    return lambda seed: holds(analysed(method, label, patients(rows, seed), seed, True), label)


def noised_curve(seed: int) -> list[bool]:
    frame, random = patients(2000, seed), np.random.default_rng([seed, 1])
    onset, last_seen = random.exponential(1 / _HAZARD, 2000), random.uniform(0, 200, 2000)
    frame = frame.assign(days=np.minimum(onset, last_seen), died=(onset < last_seen) * 1.0)
    curves = analysed(ws.Survival(time="days", by="treated"), "died", frame, seed, True).curves
    return [
        c.at(_LANDMARK)[1] <= math.exp(-_HAZARD * _LANDMARK) <= c.at(_LANDMARK)[2] for c in curves
    ]


_WEIGHTS = ws.Propensity(treatment="treated == 1", terms="age + marker")
CASES: dict[str, Case] = {
    "imputed_linear": imputed(ws.LinearRegression(imputations=10), "stay"),
    "imputed_logistic": imputed(ws.LogisticRegression(imputations=10), "ill"),
    "imputed_cox": imputed(ws.Survival(time="days", imputations=10), "died"),
    "weighted_linear": weighted(ws.LinearRegression(terms="treated", weights=_WEIGHTS), "stay"),
    "weighted_cox": weighted(ws.Survival(time="days", weights=_WEIGHTS), "died"),
    "noised_linear": with_noise(ws.LinearRegression(), "stay", 5000),
    "noised_logistic": with_noise(ws.LogisticRegression(), "ill", 5000),
    "noised_linear_small": with_noise(ws.LinearRegression(), "stay", 1000),
    "noised_logistic_small": with_noise(ws.LogisticRegression(), "ill", 1000),
    "noised_curve": noised_curve,
}
