"""A researcher's formulas draw no patient's values out, and ordinary ones still work."""

import numpy as np
import pandas as pd
import pytest

import wardsum as ws
from tests.learning.test_analyses_common import SCHEMA, cohort
from tests.methods import analyse, bound, run
from wardsum.errors import WardsumError
from wardsum.learning.methods.statistics.derived_check import DerivedCheck
from wardsum.learning.task import resolve_task

ORDINARY = {
    "log_age": "log(age)",
    "ratio": "days / (age / 100) ** 2",
    "band": "'young' if age < 50 else 'middle' if age < 70 else 'old'",
    "decades": "age / 10",
    "early": "died == 'yes' and days <= 10",
}


def sites(marked=1):
    """So many patients, all in arm a, stayed 777 days."""
    frames = [cohort(80, seed, missing=0) for seed in range(3)]
    frames[0].loc[: marked - 1, ["days", "arm"]] = 777, "a"
    return frames


def task_with(features, label="died", subgroups=(), **derived):
    return resolve_task({"site": SCHEMA}, label, features, None, derived, subgroups)


def stops(task, frames):
    return bool(run(DerivedCheck(), task, frames).seen["stops"][0])


def lines(task, frames, by=None):
    return {own.name: own.groups for own in analyse(ws.TableOne(by=by), task, frames).variables}


def test_ordinary_columns_pass_and_are_described():
    frames, features = sites(0), ["age", "log_age", "ratio", "band", "decades"]
    task = task_with(features, "early", **ORDINARY)
    assert not stops(task, frames)
    table, pooled = lines(task, frames, by="early"), pd.concat(frames)
    ratio = (pooled.days / (pooled.age / 100) ** 2).astype(float)
    for name, true in ("log_age", np.log(pooled.age)), ("ratio", ratio):
        assert table[name][0].mean == pytest.approx(true.mean(), abs=true.sem())
        assert table[name][0].sd == pytest.approx(true.std(), abs=true.sem())
        assert table[name][0].median == pytest.approx(true.median(), abs=1.01 * true.sem())
        assert all(group.mean for group in table[name])
    assert table["band"][0].levels[2].value == (pooled.age >= 70).sum()


@pytest.mark.parametrize("marked", [0, 1, 3])
@pytest.mark.parametrize(
    "made",
    [
        "age + marker * (days == 777)",
        "age + 1e-7 * marker * (days == 777)",
        "age / (days != 777)",
        "age + 1e-7 * part",
    ],
)
def test_a_column_that_singles_patients_out_stops_the_study_even_if_none_is_there(made, marked):
    task = task_with(["age", "made"], part="marker * (days == 777)", made=made)
    assert stops(task, sites(marked))


@pytest.mark.parametrize(
    "use",
    [
        {"subgroups": ["made"]},
        {"label": ["died == 'yes'", "made == 1"]},
        {"label": ws.TimeToEvent(time="days", event="made == 1")},
    ],
    ids=["subgroups", "second label", "event"],
)
def test_a_column_is_checked_wherever_it_is_shown(use):
    def task(made):
        return task_with(["old"], **use, old="age > 60", made=made)

    assert not stops(task("marker > 0"), sites())
    frames = sites()
    frames[0].loc[0, "age"] = 40
    assert stops(task("age > 60 or days == 777"), frames)


def test_two_means_in_one_group_cannot_be_subtracted_down_to_a_patient():
    task = task_with(["age", "arm", "made"], made="age + marker * (days == 777 or arm == 'b')")
    means = set()
    for marker in np.linspace(-3, 3, 5):
        frames = sites()
        frames[0].loc[0, "marker"] = marker
        means.add(lines(task, frames, by="arm")["made"][1].mean)
    assert not stops(task, frames) and None not in means and len(means) <= 2


@pytest.mark.parametrize("made", ["{}", "1e-12 * ({})", "1e9 + {}"])
def test_a_mean_that_one_patient_dominates_in_a_group_is_withheld(made):
    made = made.format("marker + 100 * age * (days == 777 or arm == 'b')")
    overall, first, *_ = lines(task_with(["arm", "made"], made=made), sites(), by="arm")["made"]
    assert (overall.mean, first.mean, first.sd, first.median) == (None,) * 4


def test_a_median_cannot_be_made_one_patients_value():
    frames = sites()
    frames[0].loc[0, "marker"] = 2.5
    frames[2] = frames[2][1:]
    middle = pd.concat(frames).age.iloc[1:].median()
    task = task_with(["made"], made=f"marker if days == 777 else 9 if age > {middle} else -9")
    (overall,) = lines(task, frames)["made"]
    assert overall.quartiles and overall.median is None


@pytest.mark.parametrize(
    ("features", "label"),
    [(["old", "older"], "died"), (["arm", "treated"], "died"), (["old"], "age > 61")],
)
def test_a_table_counts_by_each_column_once(features, label):
    task = task_with(features, label, old="age > 60", older="age > 62", treated="arm != 'a'")
    with pytest.raises(WardsumError, match="both count patients by"):
        bound(ws.TableOne(), task)


@pytest.mark.slow
def test_a_cohort_that_may_change_cannot_check_them_and_is_refused(ward):
    named = {"features": ["age", "made"], "derived": {"made": "log(age)"}}
    manifest = ward.plan(analysis=ws.TableOne(), **named).manifest
    with pytest.raises((WardsumError, ValueError), match="derived columns need a fixed cohort"):
        manifest.changed(attendance=manifest.attendance.changed(min_sites=2))
