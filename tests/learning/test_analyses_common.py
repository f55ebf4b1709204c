"""What the statistics promise a site, and the cohorts that the other tests share."""

import numpy as np
import pandas as pd
import pytest

from tests.methods import NO_RULES, bound, rows_of, run
from wardsum import LinearRegression, LogisticRegression, PoissonRegression, Propensity, Survival
from wardsum.data.schema import Column, Schema
from wardsum.errors import WardsumError
from wardsum.learning.methods import limits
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
EVERYTHING = {
    "terms": "spline(age) + arm",
    "imputations": 2,
    "heterogeneity": True,
    "weights": Propensity(treatment="arm == 'a'", terms="marker"),
}
METHODS = {
    "logistic": LogisticRegression(site_effects=True, **EVERYTHING),
    "survival": Survival(time="days", by="arm", horizon=10, **EVERYTHING),
    "unstratified": Survival(time="days", entry="marker", stratify=False),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 40])
@pytest.mark.parametrize("name", METHODS)
def test_sums_stay_within_reach_whatever_the_state(name, rows):
    method, own = bound(METHODS[name], TASK), rows_of(TASK, extreme(rows, rows))
    release = method.release()
    for seed in range(60):
        state = hostile(method, seed) | {"step": np.array([seed % 16.0])}
        sums = method.measure(own, state, None)
        assert (sums.dtype, sums.shape) == (np.int64, (release.size,))
        assert np.abs(sums.astype(float)).max() <= release.reach * len(own) * UNIT


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("method", "label"),
    [
        (LogisticRegression(terms="age * arm + log(marker)"), "died"),
        (LinearRegression(), "days"),
        (Survival(time="days", by="arm", intervals=8), "died"),
    ],
)
def test_with_noise_one_patient_moves_the_sums_by_at_most_the_sensitivity(method, label):
    task = task_of(label=label)
    method = bound(method, task, rules=NO_RULES, noised=True)
    for seed in range(40):
        frame = (extreme if seed % 2 else cohort)(12, seed).assign(mrn=[0, 0, 0, *range(1, 10)])
        state = hostile(method, seed) if seed % 4 < 2 else method.start()
        state["round"] = np.array([seed % 7.0])
        with_patient, without = (
            method.measure(rows_of(task, own, noised=True, unit=2**12), state, None)
            for own in (frame, frame[3:])
        )
        for norm in 1, 2:
            moved = np.linalg.norm((with_patient - without) / 2**12, norm)
            assert moved <= method.release().sensitivity(norm)


@pytest.mark.parametrize(
    "method",
    [
        LogisticRegression(site_effects=True, robust=True),
        Survival(time="days", robust=True, stratify=False),
        Survival(time="days", robust=True),
    ],
)
def test_estimates_do_not_depend_on_the_block_size(method, monkeypatch):
    frames = [cohort(150, seed).assign(mrn=np.arange(150) % 70) for seed in range(2)]
    whole = run(method, task_of(), frames).seen["fit/estimates"]
    monkeypatch.setattr(limits, "_CELLS_AT_ONCE", 300)
    assert whole[1].any()
    np.testing.assert_allclose(run(method, task_of(), frames).seen["fit/estimates"], whole, 1e-7)


def test_what_does_not_fit_is_refused_with_its_cause():
    levels = tuple(map(str, range(1000)))
    extra = tuple(Column(name=f"code{i}", kind="category", levels=levels) for i in range(4))
    wide, three_classes = task_of(extra=extra), task_of(label="arm")
    for method, task, cause in [
        (LogisticRegression(), wide, "the limit is 5,000,000"),
        (Survival(time="days"), wide, "the limit is 5,000,000"),
        (LogisticRegression(), three_classes, "two classes"),
        (PoissonRegression(), three_classes, "a number for its label"),
        (Survival(time="arm"), TASK, "is a category"),
        (Survival(time="days", by="died"), TASK, "not among"),
        (Survival(time="days", by="age"), TASK, "quantity"),
        (Survival(time="days", site_effects=True), TASK, "stratify=True"),
        (Survival(time="days", terms="1", robust=True), TASK, "no terms"),
        (LogisticRegression(terms="age ** 2"), TASK, "inside I"),
        (LogisticRegression(terms="age - marker"), TASK, "inside I"),
        (LogisticRegression(terms="age:arm"), TASK, "lower terms"),
        (LogisticRegression(terms="spline(age, 9)"), TASK, "3 to 7 knots"),
        (LogisticRegression(terms="spline(arm)"), TASK, "takes a number"),
        (LogisticRegression(terms="died"), TASK, "reads the outcome"),
        (LogisticRegression(terms="*".join("abcdefghijklmnopq")), TASK, "more than 1,000"),
        (LogisticRegression(reference={"arm": "z"}), TASK, "no level 'z'"),
        (LogisticRegression(reference={"age": "3"}), TASK, "no category"),
        (LogisticRegression(l1_ratio=1), TASK, "needs a penalty"),
        (LogisticRegression(weights=Propensity(treatment="age")), TASK, "must be a comparison"),
    ]:
        with pytest.raises(WardsumError, match=cause):
            bound(method, task)


def test_with_noise_an_option_that_cannot_be_honoured_is_refused():
    for method in LogisticRegression(robust=True), Survival(time="days", stratify=False):
        with pytest.raises(WardsumError, match="cannot be used with noise"):
            bound(method, TASK, rules=NO_RULES, noised=True)


@pytest.mark.parametrize(
    ("levels", "event"),
    [(("Yes", "No"), "Yes"), (("false", "true"), "true"), (("deceased", "living"), None)],
)
def test_an_event_is_never_guessed(levels, event):
    task = task_of(
        ["days"], "status", extra=(Column(name="status", kind="category", levels=levels),)
    )
    for method in LogisticRegression(), Survival(time="days"):
        if event:
            assert f"status == '{event}'" in bound(method, task).sentence()
        else:
            with pytest.raises(WardsumError, match="label=\"status == 'deceased'\""):
                bound(method, task)


@pytest.mark.parametrize("round_", [0, 5])
def test_with_noise_no_state_makes_a_rows_part_depend_on_its_place(round_):
    """Huge coefficients that cancel leave only rounding, and BLAS rounds its last rows apart."""
    task, random = task_of(["age", "marker", "arm", "grade"]), np.random.default_rng(0)
    method = bound(LogisticRegression(), task, rules=NO_RULES, noised=True)
    frame = cohort(1, missing=0).assign(age=77.7, marker=1.234).loc[[0] * 23]

    def sums(count, state):
        return method.measure(rows_of(task, frame[:count], noised=True), state, None) / UNIT

    engine, rows = method._engine, rows_of(task, frame[:1], noised=True)
    (block,) = method._sample(rows, method.start()).raw_blocks()
    values = (block.x[engine._places, 0] - engine._box[0]) / engine._box[1]
    for _ in range(10):
        root = random.normal(size=(len(values),) * 2) * 1e16
        root[:, -1] = 0
        root[:, 0] -= root @ values
        state = method.start() | {"round": np.array([round_], float)}
        state |= {"trial": root[0]} if round_ else {"root": root}
        np.testing.assert_allclose(sums(23, state), 23 * sums(1, state), atol=1e-5)
