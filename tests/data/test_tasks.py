import numpy as np
import pandas as pd
import pytest

from wardsum.data.schema import Column, Mapping, Schema
from wardsum.data.schema.condition import MAX_CHARACTERS
from wardsum.data.table import Table, load_table
from wardsum.errors import WardsumError
from wardsum.learning.answers import cases_of
from wardsum.learning.encoding import (
    encode_features,
    passes_filter,
    select_rows,
)
from wardsum.learning.rows import Rows
from wardsum.learning.task import Task, resolve_task

AGE = Column(name="age", kind="integer", bounds=(0, 100), unit="years")
SEX = Column(name="sex", kind="category", levels=("F", "M"))
BLOOD = Column(name="blood group", kind="category", levels=("A", "B", "O"))
GRADE = Column(name="grade", kind="integer", bounds=(1, 3))
SCHEMA = Schema(columns=(AGE, SEX, BLOOD, GRADE))
ROWS = "age,sex,blood group,grade\n25,F,A,1\n150,M,O,3\n,,,2\n50,F,B,\n"
INPUTS = [[-0.5, -1, 1, 0, 0], [1, 1, 0, 0, 1], [np.nan, 0, 0, 0, 0], [0, -1, 0, 1, 0]]


def task_of(label="grade", **options):
    return resolve_task({"a": SCHEMA}, label, **options)


@pytest.fixture
def table(write):
    return load_table(write(ROWS), schema=SCHEMA)


def test_inputs_come_from_the_schema_and_each_row_alone(table):
    task = task_of()
    assert task.input_names == ("age", "sex=M", "blood group=A", "blood group=B", "blood group=O")
    np.testing.assert_array_equal(encode_features(task, table), INPUTS)
    for row, inputs in enumerate(INPUTS):
        np.testing.assert_array_equal(encode_features(task, table.take([row])), [inputs])
    assert encode_features(task, table.take([])).shape == (0, 5)


@pytest.mark.parametrize(
    ("label", "labels"),
    [
        ("grade", [0, 2, 1, -1]),
        ("Grade > 1", [0, 1, 1, -1]),
        ("sex", [0, 1, -1, 0]),
        ("`blood group` in ('A', 'B')", [1, 0, -1, 1]),
        ("age is missing", [0, 0, 1, 0]),
    ],
)
def test_an_unknown_outcome_is_never_a_class(label, labels, table):
    task = task_of(label)
    assert task.outcome.encode(table.frame).tolist() == labels
    assert select_rows(task, table).tolist() == [label >= 0 for label in labels]
    assert task.outcome.column not in task.features


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("age >= 50", [1, 3]),
        ("not age >= 50", [0]),
        ("sex != 'M'", [0, 3]),
        ("age is missing or sex = 'M' and grade < 3", [2]),
        ("(age is missing or sex == 'F') AND grade not in [1]", [2]),
        ("blood_group not in ('A')", [1, 3]),
    ],
)
def test_filters(where, rows, table):
    task = Task.model_validate_json(task_of(where=where, features=["age"]).to_bytes())
    assert np.flatnonzero(passes_filter(task, table)).tolist() == rows
    assert task.input_names == ("age",)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"label": "grde"}, "did you mean 'grade'"),
        ({"label": "age > 1 and age < 5"}, "several comparisons"),
        ({"features": ["age", "grade"]}, "outcome cannot be a feature"),
        ({"where": "sex == 'female'"}, "the levels are 'F', 'M'"),
        ({"where": "sex > 1"}, "orders a category"),
        ({"where": "age == 'old'"}, "number with text"),
        ({"where": "len(age) > 1"}, "expected a comparison"),
        ({"where": "(" * 100 + "age > 1" + ")" * 100}, "nesting"),
        ({"where": " or ".join(["age > 1"] * 65)}, "at most 64"),
        ({"where": "a" * (MAX_CHARACTERS + 1)}, "characters"),
    ],
)
def test_a_mistaken_study_is_explained(options, complaint):
    with pytest.raises(WardsumError, match=complaint):
        task_of(**options)


def test_a_category_that_one_site_lacks_breaks_nothing(table, write):
    fewer = Schema(columns=(AGE, SEX, BLOOD.model_copy(update={"levels": ("O", "A")}), GRADE))
    task = resolve_task({"b": fewer, "a": SCHEMA}, "grade", where="`blood group` != 'B'")
    assert task.mismatches(fewer) == task.mismatches(SCHEMA) == []
    small = load_table(write(ROWS.removesuffix("50,F,B,\n")), schema=fewer)
    np.testing.assert_array_equal(encode_features(task, small), INPUTS[:3])
    assert select_rows(task, small).tolist() == select_rows(task, table)[:3].tolist()


def test_every_disagreement_between_sites_is_listed():
    months = AGE.model_copy(update={"unit": "months"})
    other = Schema(columns=(months, SEX.model_copy(update={"levels": ("female", "male")}), GRADE))
    with pytest.raises(WardsumError) as caught:
        resolve_task({"a": SCHEMA, "b": other}, "grade")
    assert caught.value.cause.split("\n  - ")[1:] == [
        "b: 'age' is in months, not years as at a",
        "b: 'sex' has 'female', 'male', not 'F', 'M' as at a",
        "b: it has no column 'blood group'",
    ]
    assert len(task_of().mismatches(other)) == 3


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "Blood Group;name;Sex;Age\nA;w;f;25,0\nO;x;m;150\n;y;;\nB;z;F;50\n",
        "age,sex,blood group,grade\n25,F,A,pending\n150,M,O,\nNA,,,\n50,F,B,\n",
        "25,F,A,1\n150,M,O,3\n,,,2\n50,F,B,\n",
        "25,F,A\n150,M,O\n?,?,?\n50,F,B\n",
    ],
)
def test_prediction_encodes_every_row_as_training_did(text, write):
    table = cases_of(task_of(), write(text)).table
    np.testing.assert_array_equal(encode_features(task_of(), table), INPUTS)


def test_prediction_takes_one_row_a_mapping_and_the_filter(write):
    task = task_of(features=["age"], where="sex == 'F'")
    mapping = Mapping(columns={"age": {"source": "months", "scale": 1 / 12}})
    table = cases_of(task, write("months,sex\n900,M\n"), mapping).table
    assert encode_features(task, table).tolist() == [[0.5]]
    assert passes_filter(task, table).tolist() == [False]
    assert task.outcome.encode(table.frame).tolist() == [-1]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("age,sex\n25,F\n", "no column 'blood group'"),
        ("25,F\n30,M\n", "no header line"),
    ],
)
def test_prediction_refuses_what_the_model_cannot_read(text, complaint, write):
    with pytest.raises(WardsumError, match=complaint):
        cases_of(task_of(), write(text))


def test_prediction_does_not_shift_the_columns_of_a_file_without_header(write):
    with pytest.raises(WardsumError, match="'sex'"):
        cases_of(task_of("sex", features=["age", "grade"]), write("0,25,2\n1,30,3\n"))
    first = Column(name="column_1", kind="integer", bounds=(0, 1))
    third = AGE.model_copy(update={"name": "column_3"})
    task = resolve_task({"a": Schema(columns=(first, third))}, "column_1")
    table = cases_of(task, write("0,7,25\n1,8,75\n")).table
    assert encode_features(task, table).tolist() == [[-0.5], [0.5]]


def test_a_sets_own_test_split_holds_out_whole_patients():
    outcome = Column(name="ill", kind="integer", bounds=(0, 1))
    schema = Schema(columns=(Column(name="age", kind="integer", bounds=(0, 99)), outcome))
    table = Table(
        pd.DataFrame({"age": range(60), "ill": 0}),
        schema,
        np.arange(60, dtype=np.uint64),
        patient_ids=np.repeat([f"P{number}" for number in range(30)], 2).astype(object),
        held_out=np.arange(60) < 19,
    )
    rows = Rows.of(resolve_task({"site": schema}, "ill"), table, b"key")
    assert list(rows.split_points < 0.2) == [True] * 20 + [False] * 40
