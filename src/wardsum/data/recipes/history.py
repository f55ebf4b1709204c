"""Patients' dated records in one form, whichever system exported them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from wardsum.data.recipes.cohort import ADMISSION, DEATH, VISIT, ConceptSet
from wardsum.data.recipes.dates import first_days, instants, last_days
from wardsum.data.schema import listed
from wardsum.errors import WardsumError
from wardsum.text import counted, visible

PATIENT_FIELDS = ["id", "sex", "race", "born", "died_on", "died"]
# A record has a row for each of its codes, all with one `entry`. It happened at `start`, and was
# on file by `end`, which is `start` unless given.
EVENT_FIELDS = [
    "patient",
    "entry",
    "kind",
    "system",
    "code",
    "text",
    "start",
    "end",
    "value",
    "unit",
]
UNNAMED = "concept "  # and its id, where OMOP's vocabulary lacks a concept
VISIT_CLASS = "visit class"  # the system in which a visit may have the code ADMISSION


_SYSTEMS = {
    "snomed": r"^snomed|snomed\.info/sct|\.113883\.6\.96$",
    "loinc": r"^loinc|loinc\.org|\.113883\.6\.1$",
    "rxnorm": r"rxnorm|\.113883\.6\.88$",
    "atc": r"whocc\.no/atc",
    "cvx": r"sid/cvx",
    "cpt": r"ama-assn\.org/go/cpt",
    "icd10": r"icd-?10(-?(cm|gm|am|ca|nl))?$|\.113883\.6\.(3|90)$",
    "icd9": r"icd-?9(-?cm)?$|\.113883\.6\.(42|103)$",
}


@dataclass
class History:
    origin: str
    patients: pd.DataFrame  # by id
    events: pd.DataFrame  # oldest first, with the days `day` and `known` for `start` and `end`
    periods: pd.DataFrame  # the days from `start` to `end` in which a `patient` was observed
    notes: list[str] = field(default_factory=list)
    concept_ids: Mapping[str, set[int]] | None = None  # of OMOP alone: each set, with descendants

    def records(self, name: str, concepts: ConceptSet | None) -> pd.DataFrame:
        """One row for each record in a concept set; a built-in set has no `concepts`."""
        events = self.events
        if self.concept_ids is not None and name != DEATH:
            chosen = events["code"].isin(map(str, self.concept_ids[name]))
            chosen |= (events["kind"] == VISIT) & (name == VISIT)
        elif name == ADMISSION:
            chosen = (events["system"] == VISIT_CLASS) & (events["code"] == ADMISSION)
        elif not concepts:
            chosen = events["kind"] == name
        elif concepts.codes:
            chosen = has_code(events, concepts)
        else:
            raise WardsumError(
                f"The concept set {listed([name])} has no `codes`, and {self.origin} is not OMOP.",
                'Add them to the cohort file, such as codes = { snomed = ["74474003"] }.',
            )
        return events[chosen].drop_duplicates(["patient", "entry"])


def gather(source: Path | str, patients: pd.DataFrame, events: pd.DataFrame) -> History:
    """From text in PATIENT_FIELDS and EVENT_FIELDS. Observation spans a patient's records."""
    origin = visible(Path(source).name)
    if patients.empty:
        raise WardsumError(f"{visible(str(source))} holds no patient.", "Give the whole export.")
    patients = patients.drop_duplicates("id").set_index("id").sort_index()
    deaths = patients.loc[patients["died"], "died_on"].rename_axis("patient").rename("start")
    events = pd.concat([events, deaths.reset_index().assign(kind=DEATH)], ignore_index=True)
    events = events.reindex(columns=EVENT_FIELDS).astype("str")
    events["entry"] = events["entry"].fillna("row " + events.index.to_series().astype("str"))
    strangers = ~events["patient"].isin(patients.index)
    notes = []
    if count := events.loc[strangers, "entry"].nunique():
        notes.append(f"Ignored {counted(count, 'record')} of no patient in the export.")
    events = events[~strangers]
    start, end = events["start"].fillna(events["end"]), events["end"].fillna(events["start"])
    events = events.assign(
        system=events["system"].map(system_name, na_action="ignore").astype("str"),
        day=first_days(start),
        known=pd.concat([last_days(start), last_days(end)], axis=1).max(axis=1),
        instant=instants(start),
    ).sort_values(["instant", "value"], na_position="first", kind="stable")
    patients = patients.assign(
        born=first_days(patients["born"]), died_on=first_days(patients["died_on"])
    )
    spans = events.groupby("patient").agg(start=("day", "min"), end=("known", "max"))
    return History(origin, patients, events, spans.reset_index(), notes)


def system_name(system: str) -> str:
    """The short name of a well-known code system, however an export spells it."""
    names = (name for name, pattern in _SYSTEMS.items() if re.search(pattern, system, re.I))
    return next(names, system)


def has_code(events: pd.DataFrame, concepts: ConceptSet) -> "pd.Series[Any]":
    chosen = pd.Series(False, index=events.index)
    for spelled, codes in concepts.codes.items():
        system = system_name(spelled)
        own = events.loc[events["system"] == system, "code"]
        if system.startswith("icd"):  # exports write these with or without their full stop
            own = own.str.replace(".", "").str.upper()
            codes = tuple(code.replace(".", "").upper() for code in codes)
        stems = tuple(code[:-1] for code in codes if code.endswith("*"))
        chosen[own.index[own.isin(codes) | own.str.startswith(stems)]] = True
    return chosen
