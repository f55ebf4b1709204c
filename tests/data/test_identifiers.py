import numpy as np
import pandas as pd
import pytest

from wardsum.data.schema import Column, Schema
from wardsum.data.table import load_table
from wardsum.errors import WardsumError

SBP = Column(name="sbp", kind="integer", bounds=(60, 250))


def visits(name, spelling="TRIAL-{:03}".format):
    rows = [(spelling(p), 100 + (p * 13 + v * 7) % 70) for p in range(12) for v in range(10)]
    return pd.DataFrame(rows, columns=[name, "sbp"])


IDS = {
    "USUBJID": "TRIAL-{:03}".format,
    "SUBJID": lambda p: 1001 + p,
    "patient_mrn": "TRIAL-{:03}".format,
    "Pseudonym": lambda p: "abcdefghijkl"[p] * 3,
    "animal_id": lambda p: 7 * p,
    "who": "TRIAL-{:03}".format,
    "wer": "P{}".format,
    "qui": "01-701-{:04}".format,
    "key": lambda p: f"{(p + 3) * 0x9E3779B97F4A7C15F39C:x}"[:20],
}


@pytest.mark.parametrize("name", IDS)
def test_a_repeating_id_must_be_named_and_is_never_published(name):
    frame = visits(name, IDS[name])
    for schema in (None, Schema(columns=(SBP,))):
        with pytest.raises(WardsumError, match=rf"(?s)'{name}'.*--patient-id.*--independent-rows"):
            load_table(frame, schema=schema)
    named = load_table(frame, patient_id=name)
    assert len(set(named.patient_ids)) == 12
    assert named.schema.names == load_table(frame, independent_rows=True).schema.names == ("sbp",)


def test_dropping_the_id_does_not_make_its_rows_patients():
    with pytest.raises(WardsumError, match="--patient-id"):
        load_table(visits("mrn"), drop=["mrn"])


def test_one_id_spelled_twice_repeats_and_empty_ones_do_not(ward):
    ids = [str(n * 3) for n in range(58)]
    assert len(load_table(ward.assign(mrn=[*ids, "", ""]))) == 60
    with pytest.raises(WardsumError, match="--patient-id"):
        load_table(ward.assign(mrn=[*ids, "1", "003"]))


@pytest.mark.parametrize(
    "ids",
    [
        ["4,000", "12"],
        ["4.000", "4.001", "4"],
        ["4 000", "12"],
        ["4\u202f000", "12"],
        ["4'000", "12"],
        ["123 456 789", "123456789"],
    ],
)
def test_an_id_with_a_thousands_mark_is_refused(ids):
    with pytest.raises(WardsumError, match="thousands mark"):
        load_table(pd.DataFrame({"mrn": ids, "sbp": 120}), patient_id="mrn")


def test_ids_that_are_issued_in_groups_are_read():
    ids = ["123 456 789", "999 000 0011"]
    table = load_table(
        pd.DataFrame({"mrn": ids, "sbp": [120, 130]}), patient_id="mrn", keep=["sbp"]
    )
    assert list(table.patient_ids) == ids


def test_ids_can_be_neither_kept_nor_declared():
    frame = visits("USUBJID")
    ids = Column(name="USUBJID", kind="category", levels=tuple(frame["USUBJID"].unique()))
    for options in ({"keep": ["USUBJID"]}, {"schema": Schema(columns=(ids, SBP))}):
        with pytest.raises(WardsumError, match="would publish the values of 'USUBJID'"):
            load_table(frame, independent_rows=True, **options)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [("icd10", "C{}09".format), ("visit", "Week {}".format), ("band", "[{0}0-{0}9)".format)],
)
def test_categories_with_many_levels_are_no_ids(name, spelling):
    assert len(load_table(visits(name, spelling)).schema.columns[0].levels) == 12


def test_a_hospitals_id_is_a_feature_once_kept_and_asks_nothing_beside_single_rows():
    frame = visits("hospital_id", lambda p: 7 * p)
    assert len(load_table(frame, keep=["hospital_id"]).schema.columns[0].levels) == 12
    assert len(load_table(frame.assign(patient_id=np.arange(120)))) == 120


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_ids_stored_as_floats_are_whole_or_refused(suffix, tmp_path):
    path, ages = tmp_path / f"ids.{suffix}", 30 + np.arange(24) * 7 % 11 * 5

    def load(first):
        frame = pd.DataFrame({"mrn": first + 7919.0 * np.arange(1, 25), "age": ages})
        (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(path, index=False)
        return load_table(path, patient_id="mrn")

    assert load(1e10).patient_ids.tolist() == [str(10**10 + 7919 * n) for n in range(1, 25)]
    with pytest.raises(WardsumError, match="rounded the patient id"):
        load(1.2e17)
