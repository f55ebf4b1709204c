"""What every summation promises a site, and the cohorts that the other tests share."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wardsum.learning.methods.prepare.imputation import Medians, Regression

from wardsum.data.schema import Column, Schema
from wardsum.data.table import Table
from wardsum.errors import WardsumError
from wardsum.learning.encoding import encode_features, passes_filter, select_rows
from wardsum.learning.methods import limits
from wardsum.learning.methods.method import Sample
from wardsum.learning.methods.statistics.logistic import LogisticRegression
from wardsum.learning.methods.statistics.survival import Survival
from wardsum.learning.methods.statistics.table_one import TableOne
from wardsum.learning.task import resolve_task

UNIT = 2**30
SCHEMA = Schema(
    columns=(
        Column(name="age", kind="number", bounds=(0, 120), unit="years"),
        Column(name="marker", kind="number", bounds=(-10, 10)),
        Column(name="arm", kind="category", levels=("a", "b", "c")),
        Column(name="grade", kind="integer", bounds=(1, 3)),
        Column(name="days", kind="integer", bounds=(0, 60)),
        Column(name="died", kind="category", levels=("no", "yes")),
    )
)


def cohort(rows, seed=0, missing=0.05):
    rng = np.random.default_rng(seed)
    age, arm = rng.uniform(30, 90, rows), rng.integers(0, 3, rows)
    marker = ((age - 60) / 15 + rng.normal(size=rows)).clip(-10, 10)
    onset = rng.exponential(25 * np.exp(-0.3 * marker - 0.4 * (arm == 1)))
    last_seen = rng.uniform(0, 60, rows)
    frame = pd.DataFrame(
        {
            "age": age,
            "marker": marker,
            "arm": pd.Categorical.from_codes(arm, ["a", "b", "c"]),
            "grade": pd.array(rng.integers(1, 4, rows), dtype="Int64"),
            "days": pd.array(np.ceil(np.minimum(onset, last_seen)), dtype="Int64"),
            "died": pd.Categorical.from_codes((onset < last_seen).astype(int), ["no", "yes"]),
        }
    )
    return frame.mask(rng.random(frame.shape) < missing)


def task_of(features=None, label="died", where=None, extra=()):
    return resolve_task({"site": Schema(columns=SCHEMA.columns + extra)}, label, features, where)


def sample_of(task, frame, min_cell=0, weights=None):
    table = Table(frame, SCHEMA, np.zeros(len(frame), np.uint64))
    weights = np.full(len(frame), UNIT) if weights is None else weights
    passes, chosen = passes_filter(task, table), select_rows(task, table)
    excluded = int(weights[~passes].sum()), int(weights[passes & ~chosen].sum())
    table = table.take(chosen)
    x, y = encode_features(task, table), task.outcome.encode(table.frame)
    return Sample(x, y, table.frame, weights[chosen], UNIT, excluded, min_cell)


def run(method, samples, noise=0.0):
    rng = np.random.default_rng(0)
    parameters = start = method.start()
    for _ in range(method.rounds):
        total = sum(method.count(sample, parameters) for sample in samples) / UNIT
        parameters = method.absorb(total + rng.normal(0, noise, method.size), parameters, noise)
        assert {k: v.shape for k, v in parameters.items()} == {k: v.shape for k, v in start.items()}
        assert all(v.dtype == np.float64 and np.isfinite(v).all() for v in parameters.values())
        if method.finished(parameters):
            break
    return parameters


def analyse(method, samples, noise=0.0):
    result = method.result(run(method, samples, noise))
    assert type(result).model_validate_json(result.to_bytes()) == result
    for _, headings, rows in result.tables():
        assert all(len(row) == len(headings) for row in rows)
    return result


def hostile(method, seed):
    rng = np.random.default_rng(seed)
    pool = [np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, 0, 1, -0.3, 40, -150]
    pool = rng.choice(pool, rng.integers(1, 5))
    return {name: rng.choice(pool, value.shape) for name, value in method.start().items()}


TASK = task_of(where="grade < 3")
METHODS = {
    "table": TableOne(TASK, None),
    "table by arm": TableOne(TASK, "arm"),
    "medians": Medians(*TASK.input_shape),
    "regression": Regression(*TASK.input_shape),
    "logistic": LogisticRegression(TASK),
    "survival": Survival(TASK, "days", "arm"),
}
NOISABLE = [name for name, method in METHODS.items() if np.isfinite(method.sensitivity(2))]
seeds = st.integers(0, 2**32)


def extreme(rows, seed):
    frame = cohort(rows, seed, missing=0.1)
    return frame.assign(age=(frame.age - 60) * 1e6, marker=frame.marker * 8, days=frame.days * 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 3, 40])
@pytest.mark.parametrize("name", METHODS)
def test_counts_stay_within_reach_whatever_the_parameters(name, rows):
    method, sample = METHODS[name], sample_of(TASK, extreme(rows, rows), min_cell=5)
    for seed in range(15):
        counts = method.count(sample, hostile(method, seed))
        assert (counts.dtype, counts.shape) == (np.int64, (method.size,))
        assert np.abs(counts.astype(float)).max() <= method.reach * rows * UNIT


@settings(max_examples=25)
@given(seeds, st.integers(1, 3))
def test_one_patient_moves_the_counts_by_at_most_the_sensitivity(seed, visits):
    frame, weights = extreme(12, seed), np.full(12, UNIT)
    weights[:visits] //= visits
    with_patient = sample_of(TASK, frame, weights=weights)
    without = sample_of(TASK, frame[visits:], weights=weights[visits:])
    assert len(NOISABLE) == 4
    for method in map(METHODS.get, NOISABLE):
        parameters = hostile(method, seed)
        change = method.count(with_patient, parameters) - method.count(without, parameters)
        for norm in (1, 2):
            assert np.linalg.norm(change / UNIT, norm) <= method.sensitivity(norm) * (1 + 1e-12)


@pytest.mark.parametrize("name", NOISABLE)
def test_noisable_counts_add_up_exactly_row_by_row(name):
    method, frame = METHODS[name], cohort(20)
    weights = UNIT // np.arange(1, 21)
    parts = [sample_of(TASK, frame[i : i + 1], weights=weights[i : i + 1]) for i in range(20)]
    whole = method.count(sample_of(TASK, frame, weights=weights), method.start())
    assert whole.any()
    assert np.array_equal(whole, sum(method.count(part, method.start()) for part in parts))


@pytest.mark.parametrize("name", METHODS)
def test_counts_do_not_depend_on_the_block_size(name, monkeypatch):
    method, frame = METHODS[name], cohort(150)
    sample = sample_of(TASK, frame.assign(days=frame.days // 8))  # ties longer than a block
    parameters = {name: value + 0.3 for name, value in method.start().items()}
    whole = method.count(sample, parameters)
    monkeypatch.setattr(limits, "_CELLS_AT_ONCE", 30)
    assert np.abs(method.count(sample, parameters) - whole).max() < 1e-5 * UNIT


@pytest.mark.parametrize("name", ["table by arm", "logistic", "survival"])
def test_a_cohort_without_rows_still_has_a_result(name):
    result = analyse(METHODS[name], [sample_of(TASK, cohort(0))])
    assert "No estimates: no row is complete" in " ".join(result.notes) or not result.sizes[0].value


def test_what_does_not_fit_is_refused_with_its_cause():
    levels = tuple(map(str, range(1000)))
    extra = tuple(Column(name=f"code{i}", kind="category", levels=levels) for i in range(4))
    wide, three_classes = task_of(extra=extra), task_of(label="arm")
    for build, cause in [
        (lambda: TableOne(wide, "code0"), "the limit is 5,000,000"),
        (lambda: LogisticRegression(wide), "the limit is 5,000,000"),
        (lambda: Survival(wide, "days", None), "the limit is 5,000,000"),
        (lambda: Regression(2000), "the limit is 5,000,000"),
        (lambda: Medians(300_000), "the limit is 5,000,000"),
        (lambda: TableOne(TASK, "age"), "is a quantity"),
        (lambda: TableOne(TASK, "ward"), "not among"),
        (lambda: LogisticRegression(three_classes), "two classes"),
        (lambda: Survival(TASK, "arm", None), "is a category"),
        (lambda: Survival(TASK, "days", "died"), "not among"),
    ]:
        with pytest.raises(WardsumError, match=cause):
            build()
