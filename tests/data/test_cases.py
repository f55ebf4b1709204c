import numpy as np
import pandas as pd
import pytest

from wardsum.data.cases import load_cases
from wardsum.data.schema import Column, Mapping, Schema
from wardsum.data.table import load_table
from wardsum.errors import WardsumError

SCHEMA = Schema(
    columns=(
        Column(name="chol", kind="integer", bounds=(100, 600)),
        Column(name="sex", kind="category", levels=("F", "M")),
        Column(name="sick", kind="integer", bounds=(0, 1)),
    )
)
FILE = """Clinic list

mrn,chol,sex,remark
007,200.5,F,"seen twice,
and well"
,,,
7.0,5.2,M,
A 9,high,X,
,?,F,
11,250
12,300,M,

Printed on Monday
"""


def test_every_row_keeps_its_line_its_id_and_what_is_wrong_with_it(write):
    cases = load_cases(write(FILE), SCHEMA, id_column="MRN", optional=["sick"])
    assert cases.table.lines.tolist() == [4, 6, 7, 8, 9, 10, 11]
    assert cases.ids.tolist() == ["007", "", "7.0", "A 9", "", "11", "12"]
    np.testing.assert_array_equal(
        cases.table.frame["chol"], [200.5, np.nan, 5.2, np.nan, np.nan, 250, 300]
    )
    assert np.flatnonzero(cases.missing["chol"]).tolist() == [1, 4]
    assert np.flatnonzero(cases.beyond_bounds["chol"]).tolist() == [2]
    assert cases.faults.loc[3].tolist() == [
        "'high' is not a plain number",
        "'X' is not one of 'F', 'M'",
        "",
    ]
    assert (cases.faults.drop(3) == "").all(axis=None)
    assert cases.typed["chol"][2] == "5.2"
    assert cases.row_faults.tolist() == [*[""] * 5, "has 2 fields where the table has 4", ""]


def test_a_file_in_another_unit_is_read_and_an_absent_column_is_refused(write):
    cases = load_cases(write("chol,sex\n" + "5.2,F\n" * 30), SCHEMA, optional=["sick"])
    assert cases.beyond_bounds["chol"].all()
    with pytest.raises(WardsumError, match="no column 'sex'"):
        load_cases(write("chol,sick\n200,1\n"), SCHEMA, optional=["sick"])


@pytest.mark.parametrize("text", ["200,F\n300,M\n", "200,F,1\n300,M,0\n"])
def test_a_file_without_header_may_end_before_the_outcome(text, write):
    assert load_cases(write(text), SCHEMA, optional=["sick"]).table.frame["sex"].tolist() == [*"FM"]


def test_a_dataframe_keeps_every_row_beside_its_index():
    frame = pd.DataFrame(
        {"chol": [None, 5, "n.d.", None], "sex": [None, "F", "M", None]},
        index=pd.Index([40, 10, 30, 20]),
    )
    mapping = Mapping(columns={"chol": {"scale": 40}})
    cases = load_cases(frame, SCHEMA, mapping=mapping, optional=["sick"])
    assert cases.table.lines.tolist() == [40, 10, 30, 20]
    assert cases.missing["chol"].tolist() == [True, False, False, True]
    assert (cases.table.frame["chol"][1], cases.typed["chol"][1]) == (200, "5")


def test_a_dataframe_loads_as_its_file_does(ward, write):
    typed = ward.astype({"sex": "category", "age": "Int64"}).assign(
        smoker=[True, False] * 30, seen=pd.Timestamp("2024-01-02"), scans=[[1]] * 60
    )
    typed.index = pd.Index([f"p{n // 2}" for n in range(60)], name="who")
    table = load_table(typed, patient_id="who")
    saved = load_table(write(typed.drop(columns="scans").to_csv()), patient_id="who")
    pd.testing.assert_frame_equal(table.frame, saved.frame)
    assert table.schema == saved.schema
    assert table.lines.tolist() == table.patient_ids.tolist() == typed.index.tolist()


@pytest.mark.parametrize("frame", [pd.DataFrame(), pd.DataFrame({"a": []})])
def test_an_empty_dataframe_is_explained(frame):
    with pytest.raises(WardsumError, match="no rows"):
        load_table(frame)


def test_a_table_knows_its_lines_past_titles_and_empty_rows(write):
    table = load_table(write("Ward 4\n\nage,sex\n50,F\n\n60,M\n70,M\n\n(3 rows affected)\n"))
    assert table.lines.tolist() == [4, 6, 7]
    assert table.take([2, 0]).lines.tolist() == [7, 4]
