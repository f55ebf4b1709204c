import numpy as np
import pandas as pd
import pytest

from wardsum.data.schema import Schema
from wardsum.data.schema.identifiers import normalise_patient_ids
from wardsum.data.table import coarse_size, load_table, load_tables
from wardsum.errors import WardsumError

SHUFFLED = np.random.default_rng(1).permutation(60)
NO_FEATURES = {
    "Patient ID": SHUFFLED % 3,
    "patientNbr": SHUFFLED * 7,
    "MRN": SHUFFLED * 7,
    "Sample code number": SHUFFLED * 7919,
    "Last name": ["Berg", "Dahl"] * 30,
    "zip_code": ["02134", "02139"] * 30,
    "date_of_birth": ["1950-01-01", "1960-01-01"] * 30,
    "hadm_id": SHUFFLED % 3,
    "order_id": SHUFFLED * 13,
    "ID_number": SHUFFLED * 13,
    "national": SHUFFLED * 104_729_001,
    "rising": np.arange(60) * 3,
    "shuffled": SHUFFLED + 100,
    "long": 4_000_000 + SHUFFLED * 7919,
    "seen": ["01/02/2024", "13 Mar 2024"] * 30,
    "compact": 2024_01_01 + SHUFFLED % 4,
    "serial": 45_000 + SHUFFLED % 7,
    "token": [f"A-{n}" for n in SHUFFLED],
    "remark": [f"Seen by the night shift, bed {n}" for n in SHUFFLED],
}


@pytest.fixture
def draft(write):
    return lambda frame, **options: load_table(write(frame.to_csv(index=False)), **options)


@pytest.mark.parametrize("name", NO_FEATURES)
def test_identifiers_row_numbers_dates_and_free_text_are_dropped(name, ward, draft):
    table = draft(ward.assign(**{name: NO_FEATURES[name]}), independent_rows=True)
    assert table.schema.names == tuple(table.frame) == tuple(ward)
    assert any(note.startswith(f"Dropped '{name}'") for note in table.notes)


@pytest.mark.parametrize("name", ["number_inpatient", "lipid", "num", "platelets", "last_hba1c"])
def test_measurements_with_similar_names_stay(name, ward, draft):
    assert name in draft(ward.rename(columns={"age": name})).schema.names


def test_a_short_files_row_numbers_are_dropped(ward, draft):
    assert "n" not in draft(ward[:8].assign(n=range(1, 9))).schema.names


def test_the_owner_can_drop_and_keep(ward, draft):
    table = draft(ward.assign(token=NO_FEATURES["token"]), drop=["Age"], keep=["token", "died > 0"])
    columns = table.schema.by_name()
    assert "age" not in columns
    assert len(columns["token"].levels) == 60
    assert columns["died"].bounds == (0, 1)
    for option in ("drop", "keep"):
        with pytest.raises(WardsumError, match=f"no column 'height' to {option}"):
            draft(ward, **{option: ["height"]})


def test_a_quantity_far_from_zero_gets_a_lower_bound_that_shows_another_unit(draft):
    spread = np.random.default_rng(0).normal(size=400)
    frame = pd.DataFrame({"creatinine": 90 * np.exp(spread / 3), "crp": 5 * np.exp(spread)})
    creatinine, crp = draft(frame.round(1)).schema.columns
    assert (creatinine.bounds[0], crp.bounds[0]) == (20, 0)


def test_bounds_are_round_and_ignore_the_extreme_patients(ward, draft):
    usual = draft(ward).schema
    assert usual.by_name()["weight"].bounds == (60, 100)
    ward.loc[ward["weight"].nlargest(4).index, "weight"] = 287.3
    table = draft(ward)
    assert table.schema == usual
    assert table.frame["weight"].max() == 287.3


def test_a_tiny_file_shows_no_value(draft):
    schema = draft(pd.DataFrame({"weight": [71.3, 71.9], "name": ["Berg", "Dahl"]})).schema
    assert [column.bounds for column in schema.columns] == [(0, 500)]


@pytest.mark.parametrize(("patients", "shown"), [(9, False), (10, True)])
def test_a_level_needs_ten_patients(patients, shown, ward, draft):
    ward["diagnosis"] = ["kuru"] * patients + ["flu"] * (60 - patients)
    table = draft(ward)
    assert ("kuru" in table.schema.to_toml()) == shown
    assert table.frame["diagnosis"][0] == ("kuru" if shown else "other")


@pytest.mark.parametrize("patient_id", ["patient_id", None])
def test_one_patients_many_rows_make_nothing_common(patient_id, ward, draft):
    ward["patient_id"] = ["P0"] * 15 + [f"P{n}" for n in range(1, 46)]
    ward["diagnosis"] = ["kuru"] * 15 + ["flu"] * 45
    ward.loc[:14, "weight"] = 287.3
    table = draft(ward, patient_id=patient_id, independent_rows=not patient_id)
    assert "kuru" not in table.schema.to_toml()
    assert table.schema.by_name()["weight"].bounds[1] <= 120


def test_the_order_of_rows_shows_nowhere(ward, draft):
    table, shuffled = draft(ward), draft(ward.take(SHUFFLED))
    assert shuffled.schema == table.schema
    assert (shuffled.row_digests == table.row_digests[SHUFFLED]).all()


def test_a_rows_digest_outlasts_a_new_export(ward, draft, write):
    digests = draft(ward).row_digests
    again = ward[list(ward)[::-1]].rename(columns=str.upper)[1:].reset_index(drop=True)
    assert (load_table(write(again.to_csv(sep=";", decimal=","))).row_digests == digests[1:]).all()
    assert len(set(digests)) == len(ward)


def test_none_is_a_level_but_a_gap_among_numbers(ward, write):
    table = load_table(write(ward.to_csv(index=False, na_rep="None")))
    assert table.schema.by_name()["a1c"].levels == (">7", "None", "Norm")
    assert table.frame.isna().sum().to_dict() == ward.isna().sum().to_dict()


def test_codes_are_categories(ward, draft):
    codes = {"ward_id": [3, 7] * 30, "diag": ["250.01", "V57"] * 30, "unit": ["01", "02"] * 30}
    columns = draft(ward.assign(**codes)).schema.by_name()
    assert [columns[name].levels for name in codes] == [("3", "7"), ("250.01", "V57"), ("01", "02")]


def test_merged_spellings_are_reported(ward, draft):
    table = draft(ward.assign(smoker=["Yes", "Yes", "yes", "No"] * 15))
    assert table.schema.by_name()["smoker"].levels == ("No", "Yes")
    assert "In 'smoker', 'Yes' took in similar spellings." in table.notes


def test_several_files_share_one_draft(ward, write):
    women, men = (rows for _, rows in ward.groupby("sex"))
    men = men.rename(columns=str.upper).assign(height=180)
    paths = [write(rows.to_csv(index=False), f"{n}.csv") for n, rows in enumerate([women, men])]
    first, second = load_tables(paths)
    assert first.schema == second.schema == load_table(write(ward.to_csv(index=False))).schema
    assert "Dropped 'height': not in every file." in second.notes


def test_a_saved_draft_loads_its_file_alike(ward, write):
    path = write(ward.to_csv(index=False))
    table = load_table(path)
    again = load_table(path, schema=Schema.load(write(table.schema.to_toml(), "schema.toml")))
    pd.testing.assert_frame_equal(again.frame, table.frame)


def test_patient_ids_are_no_column_and_have_one_spelling(ward, draft):
    table = draft(ward.assign(who=["007", "7", "7.0", "Ab", "aB", "70"] * 10), patient_id="who")
    assert table.patient_ids[:6].tolist() == ["7", "7", "7", "ab", "ab", "70"]
    assert "who" not in table.frame
    assert normalise_patient_ids(["007", " AB "]) == ["7", "ab"]


@pytest.mark.parametrize(("id_", "complaint"), [("", "missing"), ("1.23E+11", "rounded")])
def test_a_lost_patient_id_is_refused(id_, complaint, ward, draft):
    with pytest.raises(WardsumError, match=f"{complaint}.* row 61"):
        draft(ward.assign(who=["a"] * 59 + [id_]), patient_id="who")


def test_sizes_are_coarse():
    assert [coarse_size(n) for n in (0, 11, 303, 569, 71_518)] == [10, 12, 300, 600, 80_000]
    assert len({coarse_size(n) for n in range(100, 1001)}) == 11
