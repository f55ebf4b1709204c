"""MIMIC-III. Without a cohort file: each patient's first admission, and whether they died in it."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from wardsum.data.readers.sheet import Sheet
from wardsum.data.recipes.cohort import ADMISSION, VISIT, Cohort
from wardsum.data.recipes.dates import first_days
from wardsum.data.recipes.history import VISIT_CLASS, History, gather, has_code
from wardsum.data.recipes.rows import Rows
from wardsum.data.recipes.tables import read_table, table_file
from wardsum.data.schema import Column, listed

_ON_ADMISSION = ["admission_type", "admission_location", "insurance", "marital_status", "ethnicity"]
_DIED = Column(name="hospital_expire_flag", kind="category", levels=("0", "1"), outcome=True)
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
_CODED_AT_DISCHARGE = {"icd9": "diagnoses_icd", "icd9-procedure": "procedures_icd"}
_LABORATORY = "mimic-lab"
_RENAMED = {
    "subject_id": "patient",
    "icd9_code": "code",
    "itemid": "code",
    "charttime": "start",
    "valueuom": "unit",
}


def read_mimic(folder: Path, cohort: Cohort) -> History:
    """Only the tables whose code systems the cohort uses are read, and they must be there."""
    sets = [cohort.concepts[name] for name in cohort.used_sets & cohort.concepts.keys()]
    systems = {system for concepts in sets for system in concepts.codes}
    stays = read_table(folder, "admissions", ["subject_id", "hadm_id", "admittime", "dischtime"])
    tables = [
        stays.assign(kind=VISIT, system=VISIT_CLASS, code=ADMISSION, start=stays["admittime"]),
        stays.assign(kind="discharge", start=stays["dischtime"]),
    ]
    for system, name in _CODED_AT_DISCHARGE.items():
        if system in systems:
            coded = read_table(folder, name, ["hadm_id", "icd9_code"]).merge(stays, on="hadm_id")
            tables.append(coded.assign(system=system, start=coded["dischtime"]))

    def is_wanted(results: pd.DataFrame) -> "pd.Series[bool]":
        coded = results.rename(columns=_RENAMED).assign(system=_LABORATORY)
        return pd.concat([has_code(coded, concepts) for concepts in sets], axis=1).any(axis=1)

    if _LABORATORY in systems:
        columns = ["subject_id", "itemid", "charttime", "value", "valueuom"]
        results = read_table(folder, "labevents", columns, where=is_wanted)
        tables.append(results.assign(system=_LABORATORY))
    events = pd.concat([table.rename(columns=_RENAMED) for table in tables])
    return gather(folder, _patients(folder, ["dod"]), events)


def _patients(folder: Path, more: list[str]) -> pd.DataFrame:
    patients = read_table(folder, "patients", ["subject_id", "gender", "dob", *more])
    names = {"subject_id": "id", "gender": "sex", "dob": "born", "dod": "died_on"}
    patients = patients.rename(columns=names).reindex(columns=[*names.values(), "race"])
    return patients.assign(died=patients["died_on"].notna())


def first_admissions(folder: Path, expected: Collection[str]) -> Sheet:
    """Dates of death and the discharge location, which give the outcome away, are never read."""
    patients = _patients(folder, [])
    stays = read_table(
        folder, "admissions", ["subject_id", "hadm_id", "admittime", *_ON_ADMISSION, _DIED.name]
    ).rename(columns={"subject_id": "patient"})
    history = gather(folder, patients, stays.assign(start=stays["admittime"]))
    first = stays[stays["patient"].isin(history.patients.index)].sort_values(
        ["admittime", "hadm_id"]
    )
    first = first.drop_duplicates("patient").set_index("patient").sort_index()
    rows = Rows(history, first_days(first["admittime"]))
    history.notes.append("Each row is a patient's first admission.")
    for name in _ON_ADMISSION:
        rows.add(name, first[name])
    if table_file(folder, "icustays"):
        units = read_table(folder, "icustays", ["hadm_id", "intime", "first_careunit"])
        units = units.sort_values("intime").drop_duplicates("hadm_id").set_index("hadm_id")
        rows.add("first_careunit", first["hadm_id"].map(units["first_careunit"]))
    asked = [name for name in _ICD9_CHAPTERS if f"diagnosis_{name}" in " ".join(expected)]
    if asked:
        diagnoses = read_table(folder, "diagnoses_icd", ["hadm_id", "icd9_code"])
        category = pd.to_numeric(diagnoses["icd9_code"].str[:3], errors="coerce")
        for chapter in asked:
            low, high = _ICD9_CHAPTERS[chapter]
            coded = first.index[
                first["hadm_id"].isin(diagnoses["hadm_id"][category.between(low, high)])
            ]
            about = f"ICD-9 {low:03}-{high}, at discharge"
            rows.flag(f"diagnosis_{chapter}", coded, about, outcome=True)
        history.notes.append(
            f"The diagnoses {listed(asked)} are coded at discharge, after the outcome."
        )
    rows.declare(_DIED, first[_DIED.name])
    return rows.sheet()
