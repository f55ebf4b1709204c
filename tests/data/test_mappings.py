import numpy as np
import pytest

from wardsum.data.schema import Mapping, Schema
from wardsum.data.table import load_table
from wardsum.errors import WardsumError

SCHEMA = """version = 1
[columns.glucose]
kind = "number"
bounds = [2, 30]
unit = "mmol/L"
[columns.fever]
kind = "integer"
bounds = [30, 45]
[columns.sex]
kind = "category"
levels = ["F", "M"]
[columns.diagnosis]
kind = "category"
levels = ["diabetes", "other"]
other = "other"
"""
MAPPING = """version = 1
missing = [-9]
[columns.glucose]
source = "Blood sugar"
unit = "mg/dL"
scale = 0.05
missing = [0, "not done"]
[columns.fever]
scale = 0.5556
offset = -17.78
[columns.sex.levels]
F = [2, "kvinne"]
M = [1]
[columns.diagnosis.ranges]
diabetes = [[250, 251]]
"""
HEADER = "glucose,fever,sex,diagnosis\n"


@pytest.fixture
def load(write):
    def load(text, mapping="version = 1", **options):
        return load_table(
            write(text),
            schema=Schema.load(write(SCHEMA, "schema.toml")),
            mapping=Mapping.load(write(mapping, "mapping.toml")),
            **options,
        )

    return load


def test_names_units_levels_and_missing_codes(load):
    rows = ["a,2.0,100,98.6,250.01", "b,Kvinne,0,-9.0,V57", "c,1,Not done,104,251", "d,-9,200,,?"]
    table = load("\n".join(["name,SEX,blood_sugar,Fever,diagnosis", *rows]), MAPPING)
    assert table.frame.astype(object).replace({np.nan: None}).to_dict("list") == {
        "glucose": [5, None, None, 10],
        "fever": [37, None, 40, None],
        "sex": ["F", "F", "M", None],
        "diagnosis": ["diabetes", "other", "other", None],
    }
    assert "Left out 'name': not in the schema." in table.notes


def test_spellings_that_differ_in_case_can_mean_different_levels(load):
    mapping = 'version = 1\ncolumns.sex.levels = { F = ["m"], M = ["M"] }'
    assert load(HEADER + "5,37,m,diabetes\n5,37,M,diabetes", mapping).frame["sex"].tolist() == [
        "F",
        "M",
    ]


def test_every_mismatch_is_listed_at_once(load):
    with pytest.raises(WardsumError) as caught:
        load("glucose,fever,sex\n5,37,F\nhigh,37.5,W\n")
    assert caught.value.cause.split("\n  - ")[1:] == [
        "data.csv, row 3, column 'glucose': 'high' is not a plain number",
        "data.csv, row 3, column 'fever': '37.5' is not a whole number; declare it a \"number\"",
        "data.csv, row 3, column 'sex': 'W' is not one of 'F', 'M'",
        "there is no column 'diagnosis'",
    ]


def test_another_unit_is_refused_but_an_extreme_patient_is_not(load):
    with pytest.raises(WardsumError, match="another unit"):
        load(HEADER + "100,37,F,diabetes\n" * 20)
    with pytest.raises(WardsumError, match="no `scale`"):
        load(HEADER + "5,37,F,diabetes\n", 'version = 1\ncolumns.glucose.unit = "mg/dL"')
    table = load(HEADER + "100,37,F,diabetes\n" + "5,37,F,diabetes\n" * 20)
    assert table.frame["glucose"][0] == 100
    assert any("beyond the bounds" in note for note in table.notes)


def test_dropping_narrows_the_schema_and_the_patient_id_cannot_be_declared(load):
    assert load("glucose,sex\n5,F", drop=["fever", "diagnosis"]).schema.names == ("glucose", "sex")
    with pytest.raises(WardsumError, match="patient id, yet is declared"):
        load(HEADER + "5,37,F,diabetes", patient_id="diagnosis")


def test_a_cell_cannot_write_to_the_terminal(load):
    with pytest.raises(WardsumError) as caught:
        load(HEADER + "5,37,\x1b[2J\u202e,diabetes")
    assert not {"\x1b", "\u202e"} & set(str(caught.value))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("columns.sugar.scale = 2", "'sugar', which the schema does not"),
        ("columns.glucose.scal = 2", "glucose.scal"),
        ("columns.sex.levels = { F = [1], M = [1] }", "two meanings"),
        ("columns.sex.ranges = { F = [[0, 2]], M = [[1, 3]] }", "overlap"),
        ("columns.sex.ranges = { F = [[2, 0]] }", r"\[from, to\)"),
        ('encoding = "klingon"', "encoding"),
    ],
)
def test_a_mistaken_mapping_is_explained(line, complaint, load):
    with pytest.raises(WardsumError, match=complaint):
        load(HEADER + "5,37,F,diabetes", f"version = 1\n{line}")


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("version = 1", "", "no version"),
        ("version = 1", "version = 2", "version 2"),
        ("[2, 30]", "[30, 2]", "needs bounds"),
        ("[2, 30]", "[2, inf]", "bounds"),
        ('["F", "M"]', '["F", "F"]', "twice"),
        ('other = "other"', 'other = "rest"', "one of its levels"),
        ("[2, 30]", "[2, 30", "Cannot read"),
        pytest.param("[2, 30]", "[" * 5000, "Cannot read", id="nested"),
    ],
)
def test_a_mistaken_schema_is_explained(before, after, complaint, write):
    with pytest.raises(WardsumError, match=complaint):
        Schema.load(write(SCHEMA.replace(before, after), "schema.toml"))
