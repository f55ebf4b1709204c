"""Table 1 says nothing of a few patients, not even whether they are there."""

from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd
import pytest

import wardsum as ws
from tests.learning.test_analyses_common import cohort, task_of
from tests.methods import bound, rows_of, run
from tests.ward import add_patients, patients
from wardsum.data.schema import Column
from wardsum.learning.methods.statistics.suppression import ranges
from wardsum.learning.methods.statistics.table_one import TableOne


def assert_alike(task, frames, by=None):
    first, *others = (run(TableOne(by=by), task, [frame]) for frame in frames)
    for other in others:
        np.testing.assert_equal(other.seen, first.seen)
    return first.result


def text(result):
    return {row[0].strip(): row[1:] for row in result.tables()[1][2]}


def table(**cells):
    """`yes_a=3` is three who died in arm a."""
    rows = [name.split("_") for name, count in cells.items() for _ in range(count)]
    return pd.DataFrame(rows, columns=["died", "arm"]).astype("category")


@pytest.mark.slow
def test_one_patient_with_five_visits_is_no_group(ward):
    for seed, site in enumerate(ward.sites):
        rows = patients(60, seed).replace({"ward": {"west": "east"}})
        visits = [rows[:1].assign(mrn="often", ward="west")] * 5 if seed == 1 else []
        add_patients(site, pd.concat([rows, *visits]), "visits")
    study = ward.approved(
        dataset="visits", model=None, rounds=None, analysis=ws.TableOne(by="ward")
    )
    result = study.run().analysis
    assert result.groups == ("Overall", "ward = east", "ward = north")
    assert result.sizes[0].value == 180
    assert result.variables[0].groups[0].median
    assert all(stage.hidden for stage, _ in study.seen if stage.part == "sums")


def test_a_table_cannot_be_given_hold_outs_to_subtract(ward):
    manifest = ward.plan(model=None, rounds=None, analysis=ws.TableOne()).manifest
    with pytest.raises(ValueError, match="only a study with a model holds patients out"):
        manifest.changed(split={"kind": "folds", "count": 10})


@pytest.mark.parametrize(
    ("cells", "least", "totals"), [(2, 2, 9), (2, 5, 25), (3, 5, 36), (4, 3, 21)]
)
def test_ranges_and_total_never_pin_a_small_count(cells, least, totals):
    """The researcher knows the algorithm and the total, and tries every possible table."""
    candidates = defaultdict(list)
    for counts in product(range(totals), repeat=cells):
        if least <= sum(counts) < totals:
            low, high = ranges(np.array(counts, float), least)
            assert (low <= counts).all()
            assert (counts <= high).all()
            candidates[sum(counts), tuple(low), tuple(high)].append(counts)
    for (_, low, _), tables in candidates.items():
        for values in map(set, np.transpose(tables)):
            if values & {*range(least)}:
                assert values >= {*range(least)} or (len(values) > 1 and not any(low))


def test_a_small_count_and_an_empty_one_give_the_same_table():
    frames = [
        table(yes_a=few, yes_b=40 - few, yes_c=9, no_a=20, no_b=30, no_c=7) for few in range(5)
    ]
    lines = text(assert_alike(task_of(["arm"]), frames, "died"))
    assert lines["Patients"][:3] == ["106", "57", "49"]
    assert [lines[level][2].split(" (")[0] for level in "abc"] == ["< 5", "32 to 40", "9"]


def test_a_level_that_is_small_at_each_site_is_exact_over_the_cohort():
    frames = [table(yes_a=30, yes_b=2, no_c=20)] * 3
    assert (
        run(TableOne(), task_of(["arm"]), frames).result.variables[0].groups[0].levels[1].value == 6
    )


def test_small_groups_and_exclusions_leave_no_trace():
    frame = cohort(60, missing=0)
    frame.loc[:, ["grade", "arm"]] = 1, "a"

    def site(few):
        extra = cohort(3 * few, few, missing=0)
        extra.loc[:, ["grade", "arm"]] = 1, "b"
        extra.loc[: few - 1, "grade"] = 3
        extra.loc[2 * few :, "died"] = None
        return pd.concat([frame, extra], ignore_index=True)

    task = task_of(["age", "arm"], where="grade < 3")
    result = assert_alike(task, [frame, site(1), site(4)], "arm")
    assert [row[1] for row in result.tables()[0][2]] == ["< 5", "< 5", "60"]
    assert text(run(TableOne(by="arm"), task, [site(5)]).result)["Patients"][:3] == [
        "65",
        "60",
        "5",
    ]


def test_a_few_known_values_are_not_shown():
    frame = cohort(50, missing=0)
    frames = [frame.assign(age=frame.age.where(frame.index < few)) for few in (0, 1, 4)]
    assert text(assert_alike(task_of(["age"]), frames))["mean (SD)"] == ["withheld"]


@pytest.mark.parametrize("few", range(5))
def test_the_mean_of_whole_numbers_does_not_count_the_few_missing(few):
    frame = cohort(50, missing=0)
    frame.loc[frame.index < few, "days"] = None
    days = run(TableOne(), task_of(["days"]), [frame]).result.variables[0].groups[0]
    assert (str(days.known), str(days.missing)) == ("46 to 50", "< 5")
    for total in 50 * days.mean, 49 * days.sd**2 + 50 * days.mean**2:
        assert total == pytest.approx(round(total), abs=1e-6)
    assert (days.mean, days.sd) == pytest.approx((frame.days.mean(), frame.days.std()), abs=0.011)


def test_a_nearly_constant_column_does_not_give_away_the_few_who_differ():
    task, frame = task_of(["age"]), cohort(50, missing=0)
    *few, five = (frame.assign(age=[*range(71, 71 + n)] + [0.0] * (50 - n)) for n in (0, 1, 4, 5))
    assert text(assert_alike(task, few))["mean (SD)"] == ["withheld"]
    assert text(run(TableOne(), task, [five]).result)["mean (SD)"] == ["7.3 (22.1)"]


@pytest.mark.parametrize(("count", "figures"), [(10, 1), (19, 1), (20, 3)])
def test_a_quartile_has_enough_patients_beyond_it(count, figures):
    age = (
        run(TableOne(), task_of(["age"]), [cohort(count, missing=0)]).result.variables[0].groups[0]
    )
    assert len([age.median, *(age.quartiles or ())]) == figures


def test_a_site_that_stands_alone_sends_nothing_that_it_could_not_show():
    task = task_of(["arm"])
    method = bound(TableOne(), task)
    frames = [table(yes_a=few, yes_b=40 - few, no_c=9) for few in (0, 4)]
    first, second = (method.measure(rows_of(task, f, site_min_cell=5), {}, None) for f in frames)
    np.testing.assert_equal(first, second)
    ages = run(TableOne(), task_of(["age"]), [cohort(50), cohort(50, 1)], alone=[0])
    assert len(ages.totals) == 1
    assert ages.result.variables[0].groups[0].mean


@pytest.mark.parametrize(("top", "usual"), [(10, 5), (1e6, 5), (2e9, 1e9)])
def test_a_stored_number_that_one_patient_dominates_is_withheld(top, usual):
    task = task_of(["dose"], extra=(Column(name="dose", kind="number", bounds=(0, top)),))
    frame = cohort(80, missing=0).assign(dose=np.random.default_rng(0).normal(usual, 1, 80))

    def dose():
        return run(TableOne(), task, [frame[:40], frame[40:]]).result.variables[0].groups[0]

    assert dose().mean == pytest.approx(frame.dose.mean())
    frame.loc[0, "dose"] += 987.6
    assert (dose().mean, dose().sd) == (None, None)
