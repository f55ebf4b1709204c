"""The rows that a cohort file defines: features up to an index date, and outcomes after it."""

from typing import Any

import pandas as pd

from wardsum.data.readers.sheet import Sheet
from wardsum.data.recipes.cohort import LONGEST, Cohort, Feature, Outcome
from wardsum.data.recipes.dates import age_in_years
from wardsum.data.recipes.history import UNNAMED, History
from wardsum.data.recipes.rows import Rows, for_each, known_by
from wardsum.data.recipes.values import numbers, scaled, units
from wardsum.data.schema import Column, listed
from wardsum.errors import WardsumError
from wardsum.text import counted

_DAY = pd.Timedelta(days=1).as_unit("s")


def follow(history: History, cohort: Cohort) -> Sheet:
    records = {name: _dated(history, cohort, name) for name in sorted(cohort.used_sets)}
    entrants = _entrants(history, cohort, records)
    rows = Rows(history, entrants["day"])
    rows.add("race", history.patients["race"])
    if name := cohort.index.column:
        rows.declare(Column(name=name, kind="category", levels=cohort.index.event), entrants["set"])
    for name, feature in cohort.features.items():
        own = records[feature.concepts]
        recent = own["day"] >= for_each(own, entrants["day"]) - feature.days * _DAY
        _add_feature(rows, name, feature, own[recent & known_by(own, entrants["known"])])
    if unobserved := int(entrants["end"].isna().sum()):
        history.notes.append(
            f"The index date of {counted(unobserved, 'patient')} lies outside every observation "
            "period, so they have no follow-up."
        )
    for name, outcome in cohort.outcomes.items():
        _add_outcome(rows, name, outcome, records[outcome.concepts], entrants["end"])
    return rows.sheet()


def _dated(history: History, cohort: Cohort, name: str) -> pd.DataFrame:
    records = history.records(name, cohort.concepts.get(name))
    if records.empty:
        history.notes.append(f"No record is in the concept set {listed([name])}: check its codes.")
    if undated := int(records["day"].isna().sum()):
        history.notes.append(f"Ignored {counted(undated, 'undated record')} of {listed([name])}.")
    return records


def _entrants(history: History, cohort: Cohort, records: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """By patient: the index `day` and `set`, the features' last day `known`, and the `end`."""
    index = cohort.index
    firsts = pd.concat(
        {name: records[name].groupby("patient")["day"].min().dropna() for name in index.event},
        names=["set", "patient"],
    ).reset_index()
    firsts = firsts[firsts["day"] == firsts.groupby("patient")["day"].transform("min")]
    entrants: pd.DataFrame = firsts.drop_duplicates("patient").set_index("patient").sort_index()
    day = entrants["day"]
    same_day_outcome = any(outcome.from_day == 0 for outcome in cohort.outcomes.values())
    entrants["known"] = day - _DAY if same_day_outcome else day
    periods = history.periods
    periods = periods[for_each(periods, day).between(periods["start"], periods["end"])]
    spans = periods.groupby("patient").agg(start=("start", "min"), end=("end", "max"))
    entrants = entrants.join(spans)
    patients = history.patients.loc[day.index]
    age = age_in_years(patients["born"], day)

    def had(name: str) -> Any:
        own = records[name]
        return day.index.isin(own.loc[known_by(own, entrants["known"]), "patient"])

    tied = firsts.loc[firsts.duplicated("patient"), "patient"]
    reasons: dict[str, Any] = {"who died before their index date": patients["died_on"] < day}
    if index.column:
        reasons["with several index events on one day"] = day.index.isin(tied)
    if index.min_age is not None:
        reasons[f"not known to be {index.min_age} or older"] = ~(age >= index.min_age)
    if index.max_age is not None:
        reasons[f"not known to be {index.max_age} or younger"] = ~(age <= index.max_age)
    if index.observed_days is not None:
        observed = (day - entrants["start"]).dt.days >= index.observed_days
        reasons[f"not observed for {counted(index.observed_days, 'day')} before"] = ~observed
    reasons |= {f"without {listed([name])}": ~had(name) for name in index.require}
    reasons |= {f"with {listed([name])}": had(name) for name in index.exclude}

    history.notes.append(
        f"Found an index event for {len(day):,} of {counted(len(history.patients), 'patient')}."
    )
    kept = pd.Series(True, index=day.index)
    for reason, fails in reasons.items():
        if count := int((kept & fails).sum()):
            history.notes.append(f"Left out {counted(count, 'patient')} {reason}.")
        kept &= ~fails
    if not kept.any():
        raise WardsumError(
            "\n  - ".join([f"No patient of {history.origin} is in the cohort:", *history.notes]),
            "Check the cohort file's [index] and its concept sets.",
        )
    return entrants.loc[kept]


def _add_feature(rows: Rows, name: str, feature: Feature, records: pd.DataFrame) -> None:
    window = "" if feature.days == LONGEST else f" in the {counted(feature.days, 'day')}"
    about = f"{feature.take} {feature.concepts}{window} up to the index date"
    if feature.take == "any":
        rows.flag(name, records["patient"], about)
        return
    if feature.take == "count":
        values = records.groupby("patient").size().reindex(rows.index.index, fill_value=0)
    else:
        results = _results(name, feature, records.dropna(subset="value"), rows.history.notes)
        if feature.take != "last":
            results = results.sort_values("number", ascending=feature.take == "highest")
        values = results.groupby("patient")["value"].last()
    if not feature.bounds:
        rows.add(name, values, about, feature.unit)
        return
    column = Column(
        name=name,
        kind="integer" if feature.take == "count" else "number",
        bounds=feature.bounds,
        unit=feature.unit,
        description=about,
    )
    rows.declare(column, values)


def _results(name: str, feature: Feature, records: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """In the feature's unit. Words such as "haemolysed" are no value of a quantity."""
    if feature.unit or feature.bounds or feature.take != "last":
        words = numbers(records["value"]).isna()
        if count := int(words.sum()):
            notes.append(f"Ignored {counted(count, 'result')} of {listed([name])} with no number.")
        records = records[~words]
    own = units(records)
    factors = {unit.lower(): by for unit, by in (feature.convert | {feature.unit: 1.0}).items()}
    if feature.unit:
        others = sorted(unit for unit in set(own) if unit.lower() not in factors)
    else:
        others = sorted(set(own) - {""}) if records["unit"].nunique() > 1 else []
    if unnamed := [unit.removeprefix(UNNAMED) for unit in others if unit.startswith(UNNAMED)]:
        raise WardsumError(
            f"The feature {listed([name])} has values in units that the export gives only as "
            f"concept ids: {listed(unnamed)}.",
            "Export the CONCEPT table too, with the rows of these concepts.",
        )
    if others:
        wanted = "factors" if feature.unit else "a `unit`, and factors"
        raise WardsumError(
            f"The feature {listed([name])} has values in {listed(others)}.",
            f"In the cohort file, give it {wanted} for other units: convert = {{ g = 1000 }}.",
        )
    values = records["value"]
    if feature.unit:
        values = scaled(values, own.str.lower().map(factors).astype(float))
    return records.assign(value=values, number=numbers(values))


def _add_outcome(
    rows: Rows, name: str, outcome: Outcome, records: pd.DataFrame, observed_until: "pd.Series[Any]"
) -> None:
    index, notes = rows.index, rows.history.notes
    died = (rows.history.patients.loc[index.index, "died_on"] - index).dt.days
    followed = (observed_until - index).dt.days.fillna(0)
    if outcome.assume_followed:
        followed[:] = outcome.days or LONGEST
    ended_by_death = died <= followed
    followed = followed.mask(ended_by_death, died).clip(upper=outcome.days)
    after = (records["day"] - for_each(records, index)).dt.days
    in_window = after.between(outcome.from_day, for_each(records, followed))
    first = after[in_window].groupby(records["patient"]).min().reindex(index.index)

    unknown = {"an undated record": records.loc[records["day"].isna(), "patient"]}
    if not outcome.recurrent:
        unknown["a record before the window"] = records.loc[after < outcome.from_day, "patient"]
    if not outcome.time:  # without a time to censor, a patient who left is no negative
        left = first.isna() & ~ended_by_death & (followed < (outcome.days or 1))
        unknown["too short a follow-up"] = index.index[left].to_series()
    known = pd.Series(True, index=index.index)
    for reason, patients in unknown.items():
        lost = known & index.index.isin(patients)
        if count := int(lost.sum()):
            notes.append(
                f"{listed([name])} is missing for {counted(count, 'patient')} with {reason}."
            )
        known &= ~lost

    window = f"within {counted(outcome.days, 'day')} of" if outcome.days else "after"
    about = f"{outcome.concepts} {window} the index date"
    if outcome.time:
        time = Column(
            name=outcome.time,
            kind="integer",
            bounds=(0, outcome.days or LONGEST),
            unit="days",
            description=f"until {outcome.concepts} or the end of follow-up",
            outcome=True,
        )
        rows.declare(time, first.fillna(followed).where(known))
    event = Column(name=name, kind="category", levels=("0", "1"), description=about, outcome=True)
    rows.declare(event, first.notna().astype(int).where(known))
