"""MIMIC-III: each patient's first admission, and whether they died during it."""

from pathlib import Path

import pandas as pd

from wardsum.data.readers.sheet import Sheet
from wardsum.data.recipes.common import (
    AGE,
    SEX,
    age_in_years,
    as_sheet,
    days,
    flag,
    read_table,
    table_file,
    yes_or_no,
)
from wardsum.data.schema import Column

_ON_ADMISSION = ["admission_type", "admission_location", "insurance", "marital_status", "ethnicity"]
_DIED = Column(name="hospital_expire_flag", kind="category", levels=("0", "1"))
_ICD9_CHAPTERS = {
    "infectious": (1, 139),
    "neoplasm": (140, 239),
    "endocrine": (240, 279),
    "blood": (280, 289),
    "mental": (290, 319),
    "nervous": (320, 389),
    "circulatory": (390, 459),
    "respiratory": (460, 519),
    "digestive": (520, 579),
    "genitourinary": (580, 629),
    "skin": (680, 709),
    "musculoskeletal": (710, 739),
    "injury": (800, 999),
}


def read_mimic(folder: Path) -> Sheet:
    """Dates of death and the discharge location, which give the outcome away, are never read."""
    patients = read_table(folder, "patients", ["subject_id", "gender", "dob"])
    stays = read_table(
        folder, "admissions", ["subject_id", "hadm_id", "admittime", *_ON_ADMISSION, _DIED.name]
    )
    first = stays.sort_values(["admittime", "hadm_id"]).drop_duplicates("subject_id")
    first = first.merge(patients.drop_duplicates("subject_id"), "left", on="subject_id")
    first = first.set_index("subject_id").sort_index()
    age = age_in_years(days(first["dob"]), days(first["admittime"]))
    rows = first[_ON_ADMISSION].assign(age=age, sex=first["gender"])
    declared = [AGE, SEX, _DIED]
    notes = ["Each row is a patient's first admission."]

    if table_file(folder, "icustays"):
        units = read_table(folder, "icustays", ["hadm_id", "intime", "first_careunit"])
        units = units.sort_values("intime").drop_duplicates("hadm_id").set_index("hadm_id")
        rows["first_careunit"] = first["hadm_id"].map(units["first_careunit"])
    if table_file(folder, "diagnoses_icd"):
        diagnoses = read_table(folder, "diagnoses_icd", ["hadm_id", "icd9_code"])
        category = pd.to_numeric(diagnoses["icd9_code"].str[:3], errors="coerce")
        for chapter, (low, high) in _ICD9_CHAPTERS.items():
            coded = diagnoses["hadm_id"][category.between(low, high)]
            declared.append(flag(f"diagnosis_{chapter}", f"ICD-9 {low:03}-{high}, at discharge"))
            rows[declared[-1].name] = yes_or_no(first["hadm_id"].isin(coded))
        notes.append("Diagnoses are coded at discharge: leave them out to predict at admission.")
    rows[_DIED.name] = first[_DIED.name]
    sheet = as_sheet(folder, rows, declared)
    sheet.notes += notes
    return sheet
