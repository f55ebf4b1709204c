"""What the statistics promise a site, and the cohorts that the other tests share."""

import numpy as np
import pandas as pd
import pytest

from tests.methods import bound, rows_of
from wardsum.data.schema import Column, Schema
from wardsum.errors import WardsumError
from wardsum.learning.methods import limits
from wardsum.learning.methods.statistics.logistic import LogisticRegression
from wardsum.learning.methods.statistics.survival import Survival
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


def hostile(method, seed):
    rng = np.random.default_rng(seed)
    pool = [np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, 0, 1, -0.3, 40, -150]
    pool = rng.choice(pool, rng.integers(1, 5))
    return {name: rng.choice(pool, value.shape) for name, value in method.start().items()}


def extreme(rows, seed):
    frame = cohort(rows, seed, missing=0.1)
    return frame.assign(age=(frame.age - 60) * 1e6, marker=frame.marker * 8, days=frame.days * 2)


TASK = task_of(where="grade < 3")
METHODS = {"logistic": LogisticRegression(), "survival": Survival(time="days", by="arm")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 3, 40])
@pytest.mark.parametrize("name", METHODS)
def test_sums_stay_within_reach_whatever_the_state(name, rows):
    method, own = bound(METHODS[name], TASK), rows_of(TASK, extreme(rows, rows))
    release = method.release()
    for seed in range(15):
        sums = method.measure(own, hostile(method, seed), None)
        assert (sums.dtype, sums.shape) == (np.int64, (release.size,))
        assert np.abs(sums.astype(float)).max() <= release.reach * rows * UNIT


@pytest.mark.parametrize("name", METHODS)
def test_sums_do_not_depend_on_the_block_size(name, monkeypatch):
    method, frame = bound(METHODS[name], TASK), cohort(150)
    own = rows_of(TASK, frame.assign(days=frame.days // 8))  # ties longer than a block
    state = {name: value + 0.3 for name, value in method.start().items()}
    whole = method.measure(own, state, None)
    monkeypatch.setattr(limits, "_CELLS_AT_ONCE", 30)
    assert np.abs(method.measure(own, state, None) - whole).max() < 1e-5 * UNIT


def test_what_does_not_fit_is_refused_with_its_cause():
    levels = tuple(map(str, range(1000)))
    extra = tuple(Column(name=f"code{i}", kind="category", levels=levels) for i in range(4))
    wide, three_classes = task_of(extra=extra), task_of(label="arm")
    for method, task, cause in [
        (LogisticRegression(), wide, "the limit is 5,000,000"),
        (Survival(time="days"), wide, "the limit is 5,000,000"),
        (LogisticRegression(), three_classes, "two classes"),
        (Survival(time="arm"), TASK, "is a category"),
        (Survival(time="days", by="died"), TASK, "not among"),
    ]:
        with pytest.raises(WardsumError, match=cause):
            bound(method, task)
