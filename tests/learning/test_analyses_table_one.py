import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.learning.test_analyses_common import cohort, task_of
from tests.methods import NO_RULES, analyse, bound, rows_of
from wardsum.data.schema import Column, Mapping, Schema
from wardsum.data.table import load_tables
from wardsum.learning.methods.statistics.table_one import TableOne
from wardsum.learning.task import resolve_task


def describe(task, frames, by=None, **options):
    return analyse(TableOne(by=by), task, frames, **options)


def counts(result):
    summaries = [summary for variable in result.variables for summary in variable.groups]
    return [count for summary in summaries for count in (summary.missing, *summary.levels)]


@pytest.mark.parametrize(
    ("by", "label"), [("arm", "arm = b"), ("died", "died = yes"), ("grade", "grade = 2")]
)
def test_figures_equal_those_of_the_pooled_rows(by, label):
    task = task_of(["age", "arm", "days"], where="grade < 3")
    frames = [cohort(300, 1), cohort(200, 2)]
    result, frame = describe(task, frames, by, rules=NO_RULES), pd.concat(frames)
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
                continue
            assert (found.mean, found.sd) == pytest.approx((values.mean(), values.std()))
            expected = values.astype(float).quantile([0.5, 0.25, 0.75]).tolist()
            assert [found.median, *found.quartiles] == pytest.approx(expected, abs=0.056)
    assert not any(count.at_least for count in counts(result))


@pytest.mark.parametrize("by", ["died", "arm"])
def test_comparisons_are_scipys_even_beside_withheld_missing_counts(by):
    frames = [cohort(300, seed, missing=0) for seed in (1, 2)]
    result = describe(task_of(["age", "marker", "days", "arm", "grade"]), frames, by)
    pooled = pd.concat(frames, ignore_index=True)
    for variable in result.variables:
        groups = [own[variable.name] for _, own in pooled.groupby(by, observed=True)]
        if variable.levels:
            table = pd.crosstab(pooled[by], pooled[variable.name])
            assert variable.p == pytest.approx(stats.chi2_contingency(table, False).pvalue)
            continue
        groups = [own.astype(float) for own in groups]
        assert variable.p == pytest.approx(stats.f_oneway(*groups, equal_var=False).pvalue)
        statistic = stats.chi2.isf(variable.rank_p, len(groups) - 1)
        assert statistic == pytest.approx(stats.kruskal(*groups).statistic, rel=0.02, abs=0.02)
        if by == "died":
            spread = np.sqrt((groups[0].var() + groups[1].var()) / 2)
            assert variable.smd == pytest.approx(abs(groups[0].mean() - groups[1].mean()) / spread)
    if by == "arm":
        shares = (pooled.died == "yes").groupby(pooled.arm, observed=True).mean().to_numpy()
        a, b = shares, np.roll(shares, 1)
        each = abs(a - b) / np.sqrt((a * (1 - a) + b * (1 - b)) / 2)
        assert result.variables[-1].smd == pytest.approx(each.mean())


@pytest.mark.parametrize(("shift", "scale"), [(0, 4), (0, 1e9), (0, 1e-3), (1e5, 1)])
def test_values_beyond_their_bounds_or_tiny_within_them_are_true(shift, scale):
    frame = cohort(200, missing=0)
    frame["marker"] = shift + scale * np.exp(frame.marker)
    found = describe(task_of(["marker"]), [frame[:90], frame[90:]]).variables[0].groups[0]
    assert (found.mean, found.sd) == pytest.approx((frame.marker.mean(), frame.marker.std()), 1e-5)
    assert found.median - shift == pytest.approx(frame.marker.median() - shift, rel=0.01)


def test_values_too_large_to_sum_are_withheld_and_never_wrap():
    frame = cohort(50, missing=0)
    found = describe(task_of(["age"]), [frame, frame.assign(age=frame.age * 1e200)])
    assert found.variables[0].groups[0].mean_and_sd() == "withheld"


def test_a_patient_counts_once():
    frame = cohort(60, missing=0).assign(mrn=[f"P{number}" for number in range(60)])
    once = describe(task_of(["age", "arm"]), [frame])
    often = describe(task_of(["age", "arm"]), [pd.concat([frame, *[frame[:20]] * 2])])
    assert often.tables() == once.tables()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(40, 150), st.sampled_from([(), (0,), (0, 1)]))
def test_every_range_holds_the_true_count(seed, rows, alone):
    task, frames = task_of(["age", "arm", "grade"]), [cohort(rows, seed), cohort(rows, seed + 1)]
    shown = describe(task, frames, "died", alone=alone)
    true = describe(task, frames, "died", rules=NO_RULES)
    for count, truth in zip(counts(shown), counts(true), strict=True):
        assert count.value <= truth.value <= (count.at_most or count.value)
        assert not 0 < count.value < 5


def test_hearts_table_is_exact_but_for_small_and_complementary_cells(public_data):
    names = ["cleveland", "hungarian", "switzerland", "va"]
    schema = Schema.load("domains/datasets/heart.schema.toml")
    tables = load_tables(
        [public_data / f"heart-disease/processed.{name}.data" for name in names],
        schema=schema,
        mapping=Mapping.load("domains/datasets/heart.mapping.toml"),
    )
    task, frames = resolve_task({"all": schema}, "num > 0"), [table.frame for table in tables]
    shown, true = describe(task, frames, "num"), describe(task, frames, "num", rules=NO_RULES)
    for variable, whole in zip(shown.variables, true.variables, strict=True):
        for own, truth in zip(variable.groups[1:], whole.groups[1:], strict=True):
            small = sum(count.value < 5 for count in (truth.missing, *truth.levels))
            withheld = sum(count.at_least for count in (own.missing, *own.levels))
            assert withheld == small + (1 if small and variable.levels else 0)
            assert variable.levels or own.mean == pytest.approx(truth.mean, rel=1e-4)
    assert (sum(not count.at_least for count in counts(shown)), len(counts(shown))) == (83, 108)


def test_noise_is_stated_with_what_it_clips():
    task, frame = task_of(["age", "arm"]), cohort(5000, missing=0)
    result = describe(task, [frame], "died", noise=2.0)
    age = result.variables[0].groups[0]
    assert (age.mean, age.sd) == pytest.approx((frame.age.mean(), frame.age.std()), abs=0.5)
    assert result.tables()[1][1][-1] == "SMD"
    assert "privacy noise" in result.notes[-2]
    assert "clipped to them, which can narrow an SD: age from 0 to 120" in result.notes[-1]
    assert describe(task, [frame[:3]], noise=50.0).variables[0].groups[0].mean is None


@pytest.mark.parametrize("norm", [1, 2])
def test_one_patient_stays_within_the_sensitivity(norm):
    task = task_of(["age", "marker", "arm", "grade"])
    method = bound(TableOne(by="arm"), task, noised=True)
    visits = cohort(3, missing=0).assign(mrn="P", age=1e9, marker=-1e9, arm=cohort(1).arm[0])
    rows = rows_of(task, visits.astype({"arm": "category"}), noised=True)
    moved = np.linalg.norm(method.measure(rows, {}, None) / rows.unit, norm)
    assert moved <= method.release().sensitivity(norm)


def test_names_cannot_drive_the_terminal():
    ward = Column(name="ward\x1b[2J", kind="category", levels=("a\x07", "b"))
    frame = cohort(20).assign(**{ward.name: pd.Categorical(["b"] * 20)})
    for by in None, ward.name:
        result = describe(task_of([ward.name], extra=(ward,)), [frame], by)
        _, headings, rows = result.tables()[1]
        assert all(cell.isprintable() for row in [headings, *rows, result.notes] for cell in row)
