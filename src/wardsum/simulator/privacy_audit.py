"""Attacking a simulated study, and showing what its privacy costs in accuracy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wardsum.charts import chart
from wardsum.data.schema.mock import mock_table
from wardsum.files import write_durably
from wardsum.learning.encoding import select_rows, with_derived
from wardsum.learning.findings import Plot
from wardsum.learning.outcomes.tally import probabilities
from wardsum.learning.task import Task
from wardsum.privacy.audit import one_run_lower_bound
from wardsum.simulator.bench import Bench
from wardsum.simulator.population import Population
from wardsum.study.choices import with_epsilon
from wardsum.study.definition import Study

_CANARIES, _GUESSED_SHARE, _CONFIDENCE = 200, 0.25, 0.95
_EPSILONS = (0.25, 0.5, 1, 2, 4, 8)


def audit(bench: Bench, study: Study, everyone: Population, task: Task) -> dict[str, Any]:
    """Membership inference: made-up patients join by coin toss, and the attack guesses which did.

    It knows everyone else, so it discounts what a model trained without any canary predicts.
    """
    everyone = replace(everyone, own_tables=())  # Canaries must not move a site's draft.
    canaries = _canaries(everyone, task, study.seed)
    included = np.random.default_rng().random(len(canaries.table)) < 0.5
    joined = everyone.joined(canaries.take(included))
    labels, margins = task.outcome.encode(with_derived(task, canaries.table).frame), []
    for rows, title in [(everyone, "without canaries"), (joined, "with canaries")]:
        result = bench.run(study.changed(holdout=0), rows, title).result
        scores = probabilities(bench.outputs(result.model, canaries))
        scores = scores[np.arange(len(labels)), labels].clip(1e-12, 1 - 1e-12)
        margins.append(np.log(scores / (1 - scores)))
    without, within = margins
    explained = without * (without @ within) / max(without @ without, 1e-12)
    ranked, side = included[np.argsort(within - explained)], int(_GUESSED_SHARE * len(labels))
    counts = {
        "canaries": len(labels),
        "guesses": 2 * side,
        "correct": int(ranked[len(ranked) - side :].sum() + (~ranked[:side]).sum()),
    }
    delta = result.manifest.privacy.delta if result.manifest.privacy else 0
    bound = one_run_lower_bound(**counts, delta=delta, confidence=_CONFIDENCE)
    return {"epsilon_lower_bound": bound, "confidence": _CONFIDENCE, **counts}


def _canaries(everyone: Population, task: Task, seed: int) -> Population:
    table = mock_table(everyone.table.schema, 10 * _CANARIES, seed)
    table = table.take(np.flatnonzero(select_rows(task, table))[:_CANARIES])
    table = replace(table, patient_ids=np.array([f"canary {n}" for n in range(len(table))], object))
    return Population(table, np.resize(np.unique(everyone.sites), len(table)), np.zeros(len(table)))


def plot(
    bench: Bench, study: Study, everyone: Population, path: Path
) -> list[dict[str, float | None]]:
    points: list[dict[str, float | None]] = []
    for epsilon in _EPSILONS:
        run = bench.run(with_epsilon(study, epsilon), everyone, f"ε = {epsilon}")
        points.append({"epsilon": epsilon, **run.result.figures(run.exact)})
    titles, axes = run.result.titles, {"xscale": "log", "xticks": _EPSILONS}
    lines = {titles[name]: (_EPSILONS, [point[name] for point in points]) for name in titles}
    write_durably(path, chart(Plot(lines, "ε", "On held-out patients", axes=axes)).encode())
    return points
