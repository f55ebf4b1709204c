import gzip
import json
from functools import partial

import pandas as pd
import pytest

from wardsum.data.schema import Column, Schema
from wardsum.data.table import load_table
from wardsum.errors import WardsumError


def test_mimic_gives_each_patients_first_admission(write, tmp_path):
    write("SUBJECT_ID,GENDER,DOB\n1,F,2100-06-02 00:00:00\n2,M,1850-01-01\n", "PATIENTS.csv")
    stays = (
        "subject_id,hadm_id,admittime,hospital_expire_flag,admission_type,admission_location,"
        "insurance,marital_status,ethnicity\n"
        "1,10,2160-01-01,1,a,b,c,d,e\n1,11,2150-06-01,0,a,b,c,d,e\n2,20,2150-01-01,1,a,b,c,d,e\n"
    )
    write(gzip.compress(stays.encode()), "ADMISSIONS.csv.gz")
    write("hadm_id,icd9_code\n10,4280\n11,0389\n20,V420\n20,4280\n", "DIAGNOSES_ICD.csv")
    assert not any(name.startswith("diagnosis") for name in load_table(tmp_path).frame)
    names = ["age", "sex", "diagnosis_infectious", "diagnosis_circulatory", "hospital_expire_flag"]
    table = load_table(tmp_path, keep=names[2:4])
    assert table.patient_ids.tolist() == ["1", "2"]
    assert table.frame[names].to_numpy().tolist() == [
        [49, "F", "yes", "no", "0"],
        [90, "M", "no", "yes", "1"],
    ]


def test_the_mimic_demo(public_data):
    folder = public_data / "mimic-iii-demo"
    table = load_table(folder)
    stays = pd.read_csv(folder / "ADMISSIONS.csv").sort_values("admittime")
    died = stays.groupby("subject_id")["hospital_expire_flag"].first()
    assert len(table) == 100
    flags = table.frame["hospital_expire_flag"].astype(int)
    assert dict(zip(map(int, table.patient_ids), flags, strict=True)) == died.to_dict()
    assert table.frame["age"].max() == 90
    assert not {"row_id", "hadm_id", "deathtime", "discharge_location"} & set(table.frame)


def test_synthea_and_its_fhir_export_agree(public_data):
    table = load_table(public_data / "synthea/csv")
    assert (len(table), (table.frame["died"] == "yes").sum()) == (50, 6)
    read = partial(
        pd.read_csv, usecols=lambda name: name in ("START", "PATIENT", "Id", "DEATHDATE")
    )
    visits, people = (
        read(public_data / f"synthea/csv/{n}.csv") for n in ("encounters", "patients")
    )
    too_late = visits["START"] >= visits["PATIENT"].map(people.set_index("Id")["DEATHDATE"])
    assert too_late.any()  # a death is certified in an encounter
    assert table.frame["encounters"].sum() == 2356 - too_late.sum()
    bundles = load_table(public_data / "synthea/fhir", schema=table.schema)
    assert len(bundles) == 5
    same = table.frame.set_axis(table.patient_ids).loc[bundles.patient_ids]
    pd.testing.assert_frame_equal(bundles.frame, same.reset_index(drop=True))


def test_synthea_takes_the_latest_observation_but_no_cause_of_death(write, tmp_path):
    people = "".join(f"p{n},F,white,1980-01-01,,Nordmann\n" for n in range(10))
    write("Id,GENDER,RACE,BIRTHDATE,DEATHDATE,LAST\n" + people, "patients.csv")
    write("START,PATIENT\n2020-01-01T08:00:00Z,p0\n", "encounters.csv")
    rows = (
        "2021-01-01,p{0},29463-7,Weight,7{0}.5,kg\n2019-01-01,p{0},29463-7,Weight,60,kg\n"
        "2021-01-01,p{0},69453-9,Cause of death,Stroke,\n"
    )
    observations = "".join(map(rows.format, range(10)))
    write("DATE,PATIENT,CODE,DESCRIPTION,VALUE,UNITS\n" + observations, "observations.csv")
    table = load_table(tmp_path)
    assert table.frame["observation_29463_7"].tolist() == [70.5 + n for n in range(10)]
    assert table.schema.by_name()["observation_29463_7"].unit == "kg"
    assert table.frame["encounters"].tolist() == [1] + [0] * 9
    assert not any(word in table.schema.to_toml() for word in ("Nordmann", "69453"))


def coded(code):
    return {"coding": [{"code": code, "display": f"About {code}"}]}


def history(number):
    subject = {"subject": {"reference": f"Patient/p{number}"}}

    def observation(date, value, unit="kg", status="final"):
        return subject | {
            "resourceType": "Observation",
            "id": f"{number}-{date}",
            "status": status,
            "code": coded("weight"),
            "effectiveDateTime": date,
            "valueQuantity": {"value": value, "code": unit},
        }

    pressure = [{"code": coded("systolic"), "valueQuantity": {"value": 120 + number}}]
    encounter = subject | {"resourceType": "Encounter", "id": f"e{number}"}
    return [
        {"resourceType": "Patient", "id": f"p{number}", "gender": "male", "birthDate": "1970"},
        observation("2020-01-01", 70.125 + number),
        observation("2019-01-01", 60),
        observation("2021-01-01", 154, unit="[lb_av]"),
        observation("2022-01-01", 700, status="entered-in-error"),
        subject | {"resourceType": "Observation", "code": coded("panel"), "component": pressure},
        subject | {"resourceType": "Condition", "code": coded("flu" if number else "kuru")},
        encounter,
        encounter,
    ]


@pytest.mark.parametrize("bulk", [False, True])
def test_fhir_gives_one_row_a_patient(bulk, write):
    resources = [resource for number in range(11) for resource in history(number)]
    bundle = {"resourceType": "Bundle", "entry": [{"resource": r} for r in resources]}
    lines = "\n".join(map(json.dumps, resources))
    path = write(lines, "all.ndjson") if bulk else write(json.dumps(bundle), "all.json")
    table = load_table(path)
    rows = table.frame.set_axis(table.patient_ids)
    assert len(rows) == 11
    assert rows.loc["p3"].to_dict() == {
        "age": 51,
        "sex": "M",
        "encounters": 1,
        "medications": 0,
        "condition_flu": "yes",
        "observation_systolic": 123,
        "observation_weight": 73.125,
        "died": "no",
    }
    assert "kuru" not in table.schema.to_toml()

    asked = [Column(name=f"condition_{n}", kind="category", levels=("no", "yes")) for n in "ab"]
    asked[0] = asked[0].model_copy(update={"name": "condition_kuru"})
    frame = load_table(path, schema=Schema(columns=asked)).frame
    assert (frame == "yes").sum().tolist() == [1, 0]


def test_a_patient_without_history_is_a_row(write):
    table = load_table(write(json.dumps(history(0)[0]), "one.json"))
    assert table.frame[["sex", "encounters"]].to_numpy().tolist() == [["M", 0]]


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[1]",
        '{"resourceType": "Bundle", "entry": [{"resource": 1}]}',
        '{"resourceType": "Bundle"}',
        '{"resourceType": "Patient", "id": "a", "birthDate": "01/02/1970"}',
        '{"resourceType": "Patient", "id": 1, "birthDate": {"year": 1970}}',
        pytest.param("[" * 100_000, id="nested"),
    ],
)
def test_other_json_is_explained(text, write):
    with pytest.raises(WardsumError):
        load_table(write(text, "a.json"))


def test_a_wrong_recipe_is_explained(tmp_path):
    with pytest.raises(WardsumError, match=r"patients\.csv.*no such file"):
        load_table(tmp_path, recipe="mimic-iii")
    with pytest.raises(WardsumError, match="no recipe 'hl7'"):
        load_table(tmp_path, recipe="hl7")
