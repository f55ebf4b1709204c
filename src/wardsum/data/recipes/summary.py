"""The rows that a history gives without a cohort file: every common code, before the outcome."""

import re
from collections.abc import Collection
from typing import Any

import pandas as pd

from wardsum.data.readers.sheet import Sheet
from wardsum.data.recipes.cohort import DEATH, VISIT
from wardsum.data.recipes.history import History
from wardsum.data.recipes.rows import Rows, known_by
from wardsum.data.recipes.values import units
from wardsum.data.schema.kinds import COMMON
from wardsum.text import counted, visible

_CAUSE_OF_DEATH = "69453-9"  # in LOINC; it would give `died` away


def summarise(history: History, expected: Collection[str], outcome: str | None) -> Sheet:
    """A code gets a column if it is common or `expected`: a rare one's name would reveal it.

    Features stop before death, and before any condition that the label `outcome` names.
    """
    patients, events = history.patients, history.events
    events = events.assign(
        column=events["kind"] + "_" + events["code"].str.replace(r"\W", "_", regex=True)
    )
    targets = {name for name in _coded_names([outcome or ""]) if name.startswith("condition")}
    reached = events[(events["kind"] == DEATH) | events["column"].isin(targets)]
    events = events[~events["entry"].isin(reached["entry"])]
    events = events[~events["entry"].isin(events.loc[events["code"] == _CAUSE_OF_DEATH, "entry"])]
    ends = reached.groupby("patient")["day"].min().dropna()
    if len(ends):
        events = _before(events, ends, history.notes)
    last_seen = events.groupby("patient")["known"].max()
    rows = Rows(history, last_seen.reindex(patients.index).fillna(ends))
    outcomes = " or ".join([*sorted(targets), "death"])
    history.notes.append(
        f"Each row is a patient's record up to its last entry before {outcomes}. "
        "To predict another outcome, give a cohort file."
    )
    rows.add("race", patients["race"])
    entries = events.drop_duplicates("entry")
    for name, kind, field in (
        ("encounters", VISIT, "entry"),
        ("medications", "medication", "code"),
    ):
        counts = entries[entries["kind"] == kind].groupby("patient")[field].nunique()
        rows.add(name, counts.reindex(patients.index, fill_value=0))
    coded = events[events["kind"].isin(["condition", "observation"])]
    wanted = _coded_names(expected) | targets
    _add_codes(rows, pd.concat([coded, reached[reached["column"].isin(targets)]]), wanted, targets)
    rows.flag("died", patients.index[patients["died"]], outcome=True)
    return rows.sheet()


def _coded_names(texts: Collection[str]) -> set[str]:
    return set(re.findall(r"\b(?:condition|observation)_\w+", " ".join(texts)))


def _before(events: pd.DataFrame, ends: "pd.Series[Any]", notes: list[str]) -> pd.DataFrame:
    """Undated records go for everyone: if only the dead lost theirs, the gap would tell."""
    open_ended = ~events["patient"].isin(ends.index) & events["known"].notna()
    kept = open_ended | known_by(events, ends - pd.Timedelta(days=1))
    if count := events.loc[~kept, "entry"].nunique():
        notes.append(f"Ignored {counted(count, 'record')} not dated before the outcome's day.")
    return events[kept]


def _add_codes(rows: Rows, coded: pd.DataFrame, wanted: set[str], targets: set[str]) -> None:
    notes = rows.history.notes
    holders = coded.groupby("column")["patient"].nunique()
    chosen = wanted.union(holders.index[holders >= COMMON])
    histories = dict(iter(coded[coded["column"].isin(chosen)].groupby("column")))
    for name in sorted(chosen):
        records = histories.get(name, coded[:0])
        text = _usual(records["text"])
        if name.startswith("condition"):
            is_target = name in targets
            rows.flag(name, records["patient"], text, outcome=is_target, prevalent=not is_target)
            continue
        records = records.dropna(subset="value")
        own_units = units(records)
        unit = _usual(own_units)
        if other := int((own_units != unit).sum()):
            notes.append(f"Ignored {counted(other, 'value')} of {name} not in '{visible(unit)}'.")
        rows.add(name, records[own_units == unit].groupby("patient")["value"].last(), text, unit)
    if rare := len(set(holders.index) - chosen):
        notes.append(f"Left out {counted(rare, 'code')} that fewer than {COMMON} patients have.")


def _usual(texts: "pd.Series[str]") -> str:
    return str(next(iter(texts.mode()), ""))
