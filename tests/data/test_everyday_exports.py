from datetime import date

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from wardsum.data.schema import Mapping
from wardsum.data.table import load_table
from wardsum.errors import WardsumError

AGES = [30 + row * 7 % 11 * 5 for row in range(60)]


def stata(tmp_path, columns, **about):
    pyreadstat.write_dta(pd.DataFrame(columns), str(path := tmp_path / "export.dta"), **about)
    return load_table(path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("seen_by", ["Dr A Smith", "Prof. Jones"]),
        ("lives_at", ["12 Elm Road", "Flat 2, 7a High Street"]),
        ("area", ["LS1 4AP", "EC1A 1BB"]),
        ("contact", ["ward@example.org", "home@example.org"]),
        ("SurgeonName", ["Smith", "Jones"]),
    ],
)
def test_a_name_or_address_that_many_patients_share_is_not_drafted(name, values):
    table = load_table(pd.DataFrame({name: values * 30, "age": AGES}))
    assert list(table.frame) == ["age"]


def test_an_address_among_ordinary_answers_is_no_level():
    table = load_table(pd.DataFrame({"went_to": ["home", "home", "12 Elm Road"] * 20}))
    assert table.schema.columns[0].levels == ("home", "other")


def test_diagnoses_are_not_taken_for_names_or_addresses():
    findings = ["MR Severe", "MS Relapsing", "12 lead ST elevation"]
    table = load_table(pd.DataFrame({"finding": findings * 20}))
    assert set(table.schema.columns[0].levels) == set(findings)


def test_a_variables_label_can_show_that_it_identifies(tmp_path):
    columns = {"v1": ["Hansen", "Olsen"] * 30, "v2": ["no", "yes"] * 30}
    labels = {"v1": "Surname", "v2": "Was followed up by telephone"}
    assert list(stata(tmp_path, columns, column_labels=labels).frame) == ["v2"]


def test_an_assay_that_is_mostly_below_its_limit_is_a_number():
    frame = pd.DataFrame({"troponin": ["<5"] * 52 + ["7", "31", "12", "90", "8", "55", "6", "19"]})
    with pytest.raises(WardsumError, match="laboratory's limit"):
        load_table(frame)
    table = load_table(frame, mapping=Mapping(censored="half"))
    assert table.frame["troponin"].tolist() == [2.5] * 52 + [7, 31, 12, 90, 8, 55, 6, 19]


def test_a_scale_with_an_open_end_stays_a_category():
    table = load_table(pd.DataFrame({"births": ["0", "1", "2", ">2"] * 15}))
    assert table.schema.columns[0].levels == ("0", "1", "2", ">2")


@pytest.mark.parametrize(
    ("code", "label", "stored"),
    [
        (-99, "Too ill to ask", np.nan),
        (-9, "Skipped", np.nan),
        (998, "Form lost", np.nan),
        (0, "Not stated", np.nan),
        (999, "999 or more", 999),
        (99, "Oldest", 99),
        (0, "Newborn", 0),
    ],
)
def test_a_labelled_code_far_off_the_scale_is_missing(tmp_path, code, label, stored):
    table = stata(tmp_path, {"age": [code, *AGES]}, variable_value_labels={"age": {code: label}})
    np.testing.assert_equal(table.frame["age"].to_numpy(float, na_value=np.nan), [stored, *AGES])


@pytest.mark.parametrize(
    "name", ["consultant", "GP", "Lead Surgeon", "operator_2", "next_of_kin", "EnteredBy"]
)
def test_surnames_under_a_role_are_not_drafted(name):
    frame = pd.DataFrame({name: ["Hansen", "Olsen"] * 30, "age": AGES})
    assert list(load_table(frame).frame) == ["age"]
    assert list(load_table(frame, keep=[name]).frame) == [name, "age"]


def test_facts_about_a_role_are_drafted():
    grades = ["senior", "junior"] * 30
    columns = dict.fromkeys(["surgeon_grade", "grade_of_surgeon", "caused_by"], grades)
    columns |= {"gp_visits": AGES, "visits_to_gp": AGES, "seen_by_nurse": ["Yes", "No", ""] * 20}
    assert list(load_table(pd.DataFrame(columns)).frame) == list(columns)


@pytest.mark.parametrize("day", ["2024-12-31", date(2024, 12, 31)])
def test_follow_up_can_end_on_a_fixed_day(day):
    def days(*to):
        mapping = Mapping(columns={"days": {"days": {"from": "admitted", "to": to}}})
        assert Mapping.model_validate_json(mapping.model_dump_json()) == mapping
        frame = pd.DataFrame({"admitted": "2024-12-01", "died_on": ["2024-12-03", ""]})
        return load_table(frame, mapping=mapping).frame["days"].tolist()

    assert days("died_on", day) == [2, 30]
    with pytest.raises((ValueError, WardsumError), match="must come last"):
        days(day, "died_on")


@pytest.mark.parametrize(
    "columns",
    [
        {"record_id": range(60)},
        {"id": range(60), "redcap_event_name": "baseline"},
        {"id": range(60), "redcap_data_access_group": ["north", "south"] * 30},
        {"id": range(60), "labs_complete": [0, 1, 2, None] * 15},
    ],
)
def test_redcaps_bookkeeping_is_not_drafted(columns):
    frame = pd.DataFrame(columns | {"chemo_complete": [0, 1] * 30, "baseline_complete": 2})
    table = load_table(frame)
    assert list(table.frame) == ["chemo_complete"]
    assert "Dropped 'baseline_complete': it looks like REDCap's bookkeeping." in table.notes
    assert "baseline_complete" in load_table(frame, keep=["baseline_complete"]).frame


def test_another_files_column_may_be_named_like_a_form_status():
    assert "doses_complete" in load_table(pd.DataFrame({"doses_complete": [0, 1, 2] * 20})).frame
