"""The OMOP common data model, version 5. Only the records that the cohort uses are read."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pandas as pd

from wardsum.data.recipes.cohort import ADMISSION, DEATH, VISIT, Cohort, ConceptSet
from wardsum.data.recipes.dates import first_days
from wardsum.data.recipes.history import UNNAMED, History, gather
from wardsum.data.recipes.omop.store import Store
from wardsum.data.schema import listed
from wardsum.errors import WardsumError

# Each domain's table, and its column for the day of a record.
_TABLES = {
    "condition": ("condition_occurrence", "condition_start_date"),
    "drug": ("drug_exposure", "drug_exposure_start_date"),
    "procedure": ("procedure_occurrence", "procedure_date"),
    "device": ("device_exposure", "device_exposure_start_date"),
    "measurement": ("measurement", "measurement_date"),
    "observation": ("observation", "observation_date"),
    VISIT: ("visit_occurrence", "visit_start_date"),
}
_RESULT = (
    "value_as_number",
    "value_as_string",
    "value_as_concept_id",
    "operator_concept_id",
    "unit_concept_id",
    "unit_source_value",
)
_SIGNS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}
_INPATIENT = {9201, 262}
_SEXES = {"8532": "F", "8507": "M"}
_RACES = {  # for a store whose vocabulary is cut down
    "8515": "Asian",
    "8516": "Black or African American",
    "8527": "White",
    "8557": "Native Hawaiian or Other Pacific Islander",
    "8657": "American Indian or Alaska Native",
}
_NO_CONCEPT = "0"


def read_omop(origin: str, store: Store, cohort: Cohort) -> History:
    named = sorted(cohort.used_sets & cohort.concepts.keys())
    sets = {name: _members(store, name, cohort.concepts[name]) for name in named}
    wanted = set[int]().union(*sets.values(), _INPATIENT if ADMISSION in cohort.used_sets else ())
    needed = _domains(store, cohort, named)
    if cohort.used_sets & {VISIT, ADMISSION}:
        needed.add(VISIT)
    tables = [
        _records(store, domain, None if domain == VISIT and VISIT in cohort.used_sets else wanted)
        for domain, (table, _) in _TABLES.items()
        if domain in needed or store.has(table)
    ]
    events = pd.concat([pd.DataFrame(columns=["patient"]), *tables], ignore_index=True)
    history = gather(origin, _patients(store, cohort), events)
    concept_ids = sets | {VISIT: set[int](), ADMISSION: _INPATIENT}
    return replace(history, periods=_periods(store), concept_ids=concept_ids)


def _members(store: Store, name: str, concepts: ConceptSet) -> set[int]:
    if not concepts.omop:
        raise WardsumError(
            f"The concept set {listed([name])} has no OMOP concepts.",
            "Add their ids to the cohort file, such as omop = [192671].",
        )
    if not concepts.descendants:
        return set(concepts.omop) - set(concepts.omop_except)
    above, below = "ancestor_concept_id", "descendant_concept_id"
    roots = {*concepts.omop, *concepts.omop_except}
    pairs = store.read("concept_ancestor", [above, below], among=(above, roots))

    def family(ids: Collection[int]) -> set[int]:
        return {*ids, *map(int, pairs.loc[pairs[above].isin(map(str, ids)), below])}

    return family(concepts.omop) - family(concepts.omop_except)


def _domains(store: Store, cohort: Cohort, names: list[str]) -> set[str]:
    """Their tables must be there, or a lost table would read as patients without the records."""
    ids = [str(id_) for name in names for id_ in cohort.concepts[name].omop]
    concepts = _vocabulary(store, ids)
    if len(unused := concepts.index[concepts["standard_concept"].isna()]):
        raise WardsumError(
            f"The concepts {listed(unused)} are not standard, so no OMOP record holds them.",
            "Put the standard concepts that they map to in the cohort file.",
        )
    return set(concepts["domain_id"].str.lower()) & _TABLES.keys()


def _vocabulary(store: Store, ids: Any) -> pd.DataFrame:
    """What the CONCEPT table, if there is one, says of these concepts."""
    columns = ["concept_id", "concept_name", "concept_code", "domain_id", "standard_concept"]
    wanted = {int(id_) for id_ in set(ids) if str(id_).isdecimal() and id_ != _NO_CONCEPT}
    table = pd.DataFrame(columns=columns, dtype="str")
    if wanted and store.has("concept"):
        table = store.read("concept", columns, among=("concept_id", wanted))
    return table.drop_duplicates("concept_id").set_index("concept_id")


def _named(store: Store, ids: "pd.Series[Any]", column: str) -> "pd.Series[Any]":
    ids = ids.mask(ids == _NO_CONCEPT)
    return ids.map(_vocabulary(store, ids)[column]).astype("str").fillna(UNNAMED + ids)


def _records(store: Store, domain: str, concepts: set[int] | None) -> pd.DataFrame:
    (name, date), concept = _TABLES[domain], f"{domain}_concept_id"
    has_results = domain in ("measurement", "observation")
    table = store.read(
        name,
        ["person_id", concept, date],
        [*_RESULT, f"{date}time"] if has_results else [],
        None if concepts is None else (concept, concepts),
    )
    records = pd.DataFrame(
        {
            "patient": table["person_id"],
            "kind": domain,
            "code": table[concept],
            "start": table[date],
        }
    )
    if not has_results:
        return records
    moment = table[f"{date}time"]  # orders the results of one day
    signs = table["operator_concept_id"].map(_SIGNS).astype("str").fillna("")
    words = table["value_as_string"].fillna(
        _named(store, table["value_as_concept_id"], "concept_name")
    )
    return records.assign(
        start=moment.where(moment.str[:10] == table[date].str[:10], table[date]),
        value=(signs + table["value_as_number"]).fillna(words),
        unit=_named(store, table["unit_concept_id"], "concept_code").fillna(
            table["unit_source_value"]
        ),
    )


def _patients(store: Store, cohort: Cohort) -> pd.DataFrame:
    people = store.read(
        "person",
        ["person_id", "gender_concept_id", "year_of_birth"],
        ["month_of_birth", "day_of_birth", "race_concept_id"],
    )
    year, month, day = (
        people[f"{part}_of_birth"].str.replace(r"\.0*$", "", regex=True).str.zfill(2)
        for part in ("year", "month", "day")
    )
    races = people["race_concept_id"]
    deaths = pd.DataFrame(columns=["person_id", "death_date"], dtype="str")
    if DEATH in cohort.used_sets or store.has("death"):
        deaths = store.read("death", ["person_id", "death_date"])
    patients = {
        "id": people["person_id"],
        "sex": people["gender_concept_id"].map(_SEXES),
        "race": races.map(_RACES).astype("str").fillna(_named(store, races, "concept_name")),
        "born": year + "-" + month.fillna("01") + "-" + day.fillna("01"),
        "died_on": people["person_id"].map(deaths.groupby("person_id")["death_date"].min()),
        "died": people["person_id"].isin(deaths["person_id"]),
    }
    return pd.DataFrame(patients)


def _periods(store: Store) -> pd.DataFrame:
    start, end = "observation_period_start_date", "observation_period_end_date"
    table = store.read("observation_period", ["person_id", start, end])
    days = {"start": first_days(table[start]), "end": first_days(table[end])}
    return pd.DataFrame({"patient": table["person_id"], **days})
