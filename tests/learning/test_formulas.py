"""Derived columns: their formulas, and their use wherever a column is."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wardsum as ws
from tests.learning.test_analyses_common import SCHEMA, cohort
from tests.methods import rows_of
from wardsum.errors import WardsumError
from wardsum.learning.formulas.expression import text_of, values_of
from wardsum.learning.formulas.parsing import parse_expression
from wardsum.learning.task import Task, resolve_task

nan = np.nan
FRAME = pd.DataFrame(
    {
        "a": [1.0, 4, 0, nan],
        "stay (days)": pd.array([2, None, 40, 50], "Int64"),
        "class": pd.Categorical(["x", "y", None, "x"]),
    }
)
DERIVED = {
    "log_days": "log(days)",
    "early": "died == 'yes' and days <= 10",
    "band": "'young' if age < 50 else 'middle' if age < 70 else 'old'",
    "decades": "age / 10",
}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("-a ^ 2 + 10 / 2", [4, -11, 5, nan]),
        ("log2(A)", [0, 2, nan, nan]),
        ("1 / a", [1, 0.25, nan, nan]),
        ("a ** 0", [1, 1, 1, nan]),
        ("max(a, `stay (days)`)", [2, nan, 40, nan]),
        ("a = 1 AND `stay (days)` <= 30", [1, 0, 0, 0]),
        ("a > 2 or class == 'y'", [0, 1, nan, nan]),
        ("not 0 < a < 2", [0, 1, 1, nan]),
        ("(a is missing) + (class in ('x',))", [1, 0, nan, 2]),
        ("a if a * 2 > 3 else -1", [-1, 4, -1, nan]),
    ],
)
def test_a_formula_gives_its_values_and_reads_back(text, values):
    formula = parse_expression(text, FRAME.columns)
    np.testing.assert_equal(values_of(formula, FRAME), values)
    assert parse_expression(text_of(formula)) == formula


@pytest.mark.parametrize(
    "text",
    ["print('x')", "a.b()", "a[0]", "a # b", "1e999", "a and a", "'x' + a", "log(a, 2)", "(" * 999],
)
def test_anything_else_is_refused(text):
    with pytest.raises(WardsumError, match="formula"):
        parse_expression(text)


_WORDS = "a b 1 -2.5 'x' ( ) [ ] , + - * / ** == < and or not in is missing if else log min"


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.sampled_from(_WORDS.split()), max_size=7))
def test_what_an_owner_reads_is_what_is_computed(words):
    try:
        formula = parse_expression(" ".join(words))
    except WardsumError:
        return
    assert parse_expression(text_of(formula)) == formula


def test_derived_columns_are_a_label_features_and_a_filter():
    task = resolve_task({"site": SCHEMA}, "early", ["band", "marker"], "decades > 4", DERIVED)
    assert Task.model_validate_json(task.to_bytes()) == task
    assert {column.name for column in task.stored} == {"age", "marker", "days", "died"}
    assert task.features[0].levels == ("young", "middle", "old")
    assert task.where_columns[0].bounds == (0, 12)
    frame = cohort(200, missing=0)
    rows, kept = rows_of(task, frame), frame[frame.age > 40]
    assert rows.y.tolist() == ((kept.died == "yes") & (kept.days <= 10)).tolist()
    assert (rows.frame.band == "old").tolist() == (kept.age >= 70).tolist()


def test_by_default_no_feature_is_part_of_a_derived_outcome():
    task = resolve_task({"site": SCHEMA}, "early", derived=DERIVED)
    assert [c.name for c in task.features] == ["age", "marker", "arm", "grade", "band", "decades"]


@pytest.mark.parametrize(
    ("derived", "cause"),
    [
        ({"new": "arm + 1"}, "is a category"),
        ({"new": "arm == 'z'"}, "the levels are"),
        ({"new": "agee / 2"}, "did you mean 'age'"),
        ({"new": "later", "later": "age"}, "no column 'later'"),
        ({"new": "age", "age": "marker"}, "both derived and stored"),
    ],
)
def test_a_formula_that_does_not_fit_the_data_is_refused(derived, cause):
    with pytest.raises(WardsumError, match=cause):
        resolve_task({"site": SCHEMA}, "died", ["new"], derived=derived)


@pytest.mark.slow
def test_a_model_is_reviewed_trained_and_used_with_derived_columns(tmp_path):
    frame = cohort(400, missing=0)
    study = ws.Study(
        name="derived",
        dataset="rows",
        label="early",
        features=["band", "risk"],
        derived=DERIVED | {"risk": "marker * 2"},
        model=ws.models.Logistic,
        rounds=3,
        encryption=ws.Masks(),
    )
    result = ws.simulate(study, data=frame, quiet=True).result
    assert "Derived: early = died == 'yes' and days <= 10." in result.request.patients_and_columns()
    frame[["age", "marker"]].to_csv(tmp_path / "new.csv", index=False)
    risks = result.model.predict(tmp_path / "new.csv")["P(1)"]
    assert np.corrcoef(risks, frame.marker)[0, 1] > 0.5
