"""One row from each patient's history of encounters, conditions, drugs and observations."""

import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from wardsum.data.readers.sheet import Sheet
from wardsum.data.recipes.common import AGE, SEX, age_in_years, as_sheet, days, flag, yes_or_no
from wardsum.data.schema.kinds import COMMON
from wardsum.errors import WardsumError
from wardsum.text import counted, visible

PATIENT_FIELDS = ["id", "sex", "race", "born", "died_on", "died"]
EVENT_FIELDS = ["patient", "kind", "code", "text", "date", "value", "unit"]
_CODED = ("condition", "observation")
_CAUSE_OF_DEATH = "69453-9"  # in LOINC; it would give `died` away


def summarise(
    source: Path, patients: pd.DataFrame, events: pd.DataFrame, expected: Collection[str]
) -> Sheet:
    """A code gets a column if it is common or `expected`: a rare one's name would reveal it."""
    if patients.empty:
        raise WardsumError(f"{visible(str(source))} holds no patient.", "Give the whole export.")
    patients = patients.drop_duplicates("id").set_index("id").sort_index()
    events = events.astype("str")
    events = events[events["patient"].isin(patients.index)].sort_values(
        ["date", "value"], na_position="first"
    )
    events["column"] = events["kind"] + "_" + events["code"].str.replace(r"\W", "_", regex=True)
    last_seen = events.groupby("patient")["date"].last().reindex(patients.index)

    def count(kind: str) -> "pd.Series[int]":
        own = events[events["kind"] == kind].groupby("patient")
        counts = own.size() if kind == "encounter" else own["code"].nunique()
        return counts.reindex(patients.index, fill_value=0)

    columns = {
        "age": age_in_years(days(patients["born"]), days(patients["died_on"].fillna(last_seen))),
        "sex": patients["sex"],
        "race": patients["race"],
        "encounters": count("encounter"),
        "medications": count("medication"),
    }
    declared, about = [AGE, SEX, flag("died")], {}
    notes = ["Each row sums up a whole record, with age at death or at the last entry."]
    coded = events[events["kind"].isin(_CODED) & (events["code"] != _CAUSE_OF_DEATH)]
    holders = coded.groupby("column")["patient"].nunique()
    wanted = set(re.findall(r"\b(?:condition|observation)_\w+", " ".join(expected)))
    chosen = wanted.union(holders.index[holders >= COMMON])
    histories = dict(iter(coded[coded["column"].isin(chosen)].groupby("column")))
    for name in sorted(chosen):
        history = histories.get(name, coded[:0])
        text, unit = _usual(history["text"])[:200], _usual(history["unit"])
        if name.startswith("condition"):
            declared.append(flag(name, text))
            columns[name] = yes_or_no(patients.index.isin(history["patient"]))
            continue
        comparable = history["unit"].fillna("") == unit
        if other := int((~comparable).sum()):
            notes.append(f"Ignored {counted(other, 'value')} of {name} not in '{visible(unit)}'.")
        columns[name] = history[comparable].groupby("patient")["value"].last()
        about[name] = text, unit[:40]
    if rare := len(set(holders.index) - chosen):
        notes.append(f"Left out {counted(rare, 'code')} that fewer than {COMMON} patients have.")
    columns["died"] = yes_or_no(patients["died"])
    sheet = as_sheet(source, pd.DataFrame(columns, index=patients.index), declared)
    for name, (text, unit) in about.items():
        sheet.columns[name].description, sheet.columns[name].unit = text, unit
    sheet.notes += notes
    return sheet


def _usual(texts: "pd.Series[str]") -> str:
    return str(next(iter(texts.mode()), ""))
