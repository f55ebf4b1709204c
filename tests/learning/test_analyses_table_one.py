from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.learning.test_analyses_common import analyse, cohort, sample_of, task_of
from wardsum.data.schema import Column
from wardsum.learning.methods.statistics.suppression import least_cell, lower_bounds
from wardsum.learning.methods.statistics.table_one import TableOne


def describe(task, frames, by=None, min_cell=5, noise=0.0):
    return analyse(TableOne(task, by), [sample_of(task, f, min_cell) for f in frames], noise)


def released(task, frame, by=None):
    method = TableOne(task, by)
    return method.count(sample_of(task, frame, 5), method.start()).tolist()


def text(result):
    return {row[0].strip(): row[1:] for row in result.tables()[1][2]}


def patients(**cells):
    """`yes_a=3` is three who died in arm a."""
    rows = [name.split("_") for name, count in cells.items() for _ in range(count)]
    return pd.DataFrame(rows, columns=["died", "arm"]).astype("category")


@pytest.mark.parametrize(
    ("by", "label"), [("arm", "arm = b"), ("died", "died = yes"), ("grade", "grade = 2")]
)
def test_figures_equal_those_of_the_pooled_rows(by, label):
    task = task_of(["age", "arm", "days"], where="grade < 3")
    frames = [cohort(300, 1), cohort(200, 2)]
    result, frame = describe(task, frames, by, min_cell=0), pd.concat(frames)
    passing = frame[(frame.grade < 3).fillna(False)]
    rows = passing.dropna(subset="died")
    assert result.filtered_out.value == len(frame) - len(passing)
    assert result.outcome_unknown.value == len(passing) - len(rows)
    for name, part in ("Overall", rows), (label, rows[rows[by].astype(str) == label.split()[-1]]):
        group = result.groups.index(name)
        assert result.sizes[group].value == len(part) > 0
        for variable in result.variables:
            found, values = variable.groups[group], part[variable.name]
            assert (found.known.value, found.missing.value) == (values.count(), values.isna().sum())
            if variable.levels:
                expected = [(values == level).sum() for level in variable.levels]
                assert [count.value for count in found.levels] == expected
            else:
                assert (found.mean, found.sd) == pytest.approx((values.mean(), values.std()))
    assert "≥" not in str(result.tables())


@pytest.mark.parametrize(
    ("cells", "min_cell", "total"),
    [(2, m, total) for m in (2, 3, 5) for total in range(m + 1, 24)]
    + [(3, 5, total) for total in range(5, 42)]
    + [(4, 3, 20), (4, 4, 27)],
)
def test_bounds_and_total_never_pin_a_small_count(cells, min_cell, total):
    """The researcher knows the algorithm and the total, and tries every possible table."""
    least, candidates = least_cell(min_cell), defaultdict(list)
    for head in product(range(total + 1), repeat=cells - 1):
        if sum(head) <= total:
            counts = np.array([*head, total - sum(head)])
            bounds, flags = lower_bounds(counts, least)
            assert (np.where(flags, bounds <= counts, bounds == counts)).all()
            assert ((bounds == 0) | (bounds >= least)).all()
            candidates[tuple(bounds), tuple(flags)].append(counts)
    for (bounds, _), tables in candidates.items():
        for values in map(set, np.transpose(tables)):
            if small := values & set(range(1, min_cell)):
                assert len(values) > 1
                assert small == set(range(1, min_cell)) or not any(bounds)


def test_the_whole_release_is_the_same_whatever_the_small_count():
    task = task_of(["arm"])

    def site(few):
        return patients(yes_a=few, yes_b=40 - few, yes_c=9, no_a=20, no_b=30, no_c=7)

    assert all(
        released(task, site(k), "died") == released(task, site(1), "died") for k in (2, 3, 4)
    )
    table = text(describe(task, [site(2)], "died"))
    assert table["Rows"] == ["106", "57", "49"]
    assert table["a"] == ["≥ 20 (≈ 19.6%)", "20 (35.1%)", "withheld"]
    assert table["b"] == ["≥ 66 (≈ 64.7%)", "30 (52.6%)", "≥ 36 (≈ 80.0%)"]
    assert table["c"] == ["16 (≈ 15.7%)", "7 (12.3%)", "9 (≈ 20.0%)"]


def test_a_small_group_and_small_exclusions_leave_only_flags():
    task, frame = task_of(["age", "arm"], where="grade < 3"), cohort(60, missing=0)
    frame.loc[:, ["grade", "arm"]] = 1, "a"

    def site(few):
        extra = cohort(3 * few, few, missing=0)
        extra.loc[:, ["grade", "arm"]] = 1, "b"
        extra.loc[: few - 1, "grade"] = 3
        extra.loc[2 * few :, "died"] = None
        return pd.concat([frame, extra], ignore_index=True)

    assert released(task, site(1), "arm") == released(task, site(4), "arm")
    result = describe(task, [site(4)], "arm")
    assert [row[1] for row in result.tables()[0][2]] == ["withheld", "withheld", "≥ 60"]
    assert text(result)["mean (SD)"][2] == "withheld"
    assert any("lower bound" in note for note in result.notes)
    assert text(describe(task, [site(5)], "arm"))["Rows"] == ["65", "60", "5", "0"]


def test_a_few_missing_or_known_values_are_hidden():
    task, frame = task_of(["age"]), cohort(50, missing=0)

    def age(values):
        return describe(task, [frame.assign(age=values)]).variables[0].groups[0]

    few_missing = [age(np.where(np.arange(50) < few, np.nan, 30.0)) for few in (1, 4)]
    assert few_missing[0] == few_missing[1]
    assert (str(few_missing[0].known), few_missing[0].mean) == ("≥ 46", pytest.approx(30))
    few_known = [age(frame.age.where(np.arange(50) < few)) for few in (1, 4)]
    assert few_known[0] == few_known[1]
    assert few_known[0].mean_and_sd() == "withheld"


def test_sums_do_not_give_away_the_few_who_differ():
    task, frame = task_of(["age"]), cohort(50, missing=0)
    one, four, five = ([*range(71, 71 + few)] + [0.0] * (50 - few) for few in (1, 4, 5))
    assert released(task, frame.assign(age=one)) == released(task, frame.assign(age=four))
    assert text(describe(task, [frame.assign(age=one)]))["mean (SD)"][0].startswith("≈")
    assert text(describe(task, [frame.assign(age=five)]))["mean (SD)"] == ["7.3 (22.1)"]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(0, 150))
def test_unflagged_counts_are_exact_and_flagged_ones_are_lower_bounds(seed, rows):
    task, frames = task_of(["age", "arm", "grade"]), [cohort(rows, seed)]
    shown, true = (describe(task, frames, "died", min_cell) for min_cell in (5, 0))

    def counts(result):
        summaries = [summary for variable in result.variables for summary in variable.groups]
        return [*result.sizes, *(c for s in summaries for c in (s.known, s.missing, *s.levels))]

    for count, truth in zip(counts(shown), counts(true), strict=True):
        assert count.value <= truth.value if count.at_least else count == truth
        assert not 0 < count.value < 5


def test_noise_is_stated_and_never_read_as_a_flag():
    task, frame = task_of(["age", "arm"]), cohort(5000, missing=0)
    result = describe(task, [frame], "died", min_cell=0, noise=5.0)
    age = result.variables[0].groups[0]
    assert (age.mean, age.sd) == pytest.approx((frame.age.mean(), frame.age.std()), abs=0.5)
    assert "≥" not in str(result.tables())
    assert any("privacy noise" in note for note in result.notes)
    assert describe(task, [frame[:3]], min_cell=0, noise=50.0).variables[0].groups[0].mean is None


def test_an_sd_that_the_grid_blurs_gets_a_note():
    task = task_of(["age", "dose"], extra=(Column(name="dose", kind="number", bounds=(0, 1e6)),))
    frame = cohort(100)
    assert "The SD of 'dose' is" in describe(task, [frame.assign(dose=frame.age)]).notes[-1]


def test_names_cannot_drive_the_terminal():
    ward = Column(name="ward\x1b[2J", kind="category", levels=("a\x07", "b"))
    frame = cohort(20).assign(**{ward.name: pd.Categorical(["b"] * 20)})
    for by in None, ward.name:
        _, headings, rows = describe(task_of([ward.name], extra=(ward,)), [frame], by).tables()[1]
        assert all(cell.isprintable() for row in [headings, *rows] for cell in row)
