"""Synthea's CSV export."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from wardsum.data.readers.sheet import Sheet
from wardsum.data.recipes.common import read_table
from wardsum.data.recipes.history import EVENT_FIELDS, summarise

_EVENTS = {
    "encounter": ["start"],
    "medication": ["start", "code"],
    "condition": ["start", "code", "description"],
    "observation": ["date", "code", "description", "value", "units"],
}
_RENAMED = {
    "gender": "sex",
    "birthdate": "born",
    "deathdate": "died_on",
    "start": "date",
    "description": "text",
    "units": "unit",
}


def read_synthea(folder: Path, expected: Collection[str]) -> Sheet:
    patients = read_table(folder, "patients", ["id", "gender", "race", "birthdate", "deathdate"])
    patients = patients.rename(columns=_RENAMED).assign(died=patients["deathdate"].notna())
    events = [
        read_table(folder, f"{kind}s", ["patient", *columns], needed=kind == "encounter")
        .rename(columns=_RENAMED)
        .assign(kind=kind)
        for kind, columns in _EVENTS.items()
    ]
    history = pd.concat(events, ignore_index=True).reindex(columns=EVENT_FIELDS)
    return summarise(folder, patients, history, expected)
