"""Synthea's CSV export."""

from pathlib import Path

import pandas as pd

from wardsum.data.recipes.cohort import ADMISSION, VISIT
from wardsum.data.recipes.history import VISIT_CLASS, History, gather
from wardsum.data.recipes.tables import read_table

# Each table's kind of record, the system of its codes unless it names one, and its columns.
_TABLES = {
    "encounters": (VISIT, "snomed", ["start"]),
    "medications": ("medication", "rxnorm", ["start", "code"]),
    "conditions": ("condition", "snomed", ["start", "code", "description"]),
    "observations": ("observation", "loinc", ["date", "code", "description", "value", "units"]),
    "procedures": ("procedure", "snomed", ["code"]),
    "immunizations": ("immunization", "cvx", ["date", "code"]),
}
_OPTIONAL = ("date", "start", "code", "system", "encounterclass")
_RENAMED = {
    "gender": "sex",
    "birthdate": "born",
    "deathdate": "died_on",
    "description": "text",
    "units": "unit",
}


def read_synthea(folder: Path) -> History:
    patients = read_table(folder, "patients", ["id", "gender", "race", "birthdate", "deathdate"])
    patients = patients.rename(columns=_RENAMED).assign(died=patients["deathdate"].notna())
    events = pd.concat([_events(folder, name) for name in _TABLES], ignore_index=True)
    events["entry"] = events.index
    stays = events[events["encounterclass"] == "inpatient"]
    stays = stays.assign(system=VISIT_CLASS, code=ADMISSION)
    return gather(folder, patients, pd.concat([events, stays]))


def _events(folder: Path, name: str) -> pd.DataFrame:
    kind, system, columns = _TABLES[name]
    optional = [column for column in _OPTIONAL if column not in columns]
    table = read_table(folder, name, ["patient", *columns], optional=optional, needed=kind == VISIT)
    return table.rename(columns=_RENAMED).assign(
        kind=kind, system=table["system"].fillna(system), start=table["start"].fillna(table["date"])
    )
