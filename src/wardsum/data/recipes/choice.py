"""Recognising an export, and following its recipe."""

from collections.abc import Collection
from pathlib import Path

from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.sql import read_only
from wardsum.data.recipes.cohort import Cohort
from wardsum.data.recipes.fhir import read_fhir
from wardsum.data.recipes.follow_up import follow
from wardsum.data.recipes.mimic import first_admissions, read_mimic
from wardsum.data.recipes.omop import read_omop
from wardsum.data.recipes.omop.store import Database, Folder
from wardsum.data.recipes.summary import summarise
from wardsum.data.recipes.synthea import read_synthea
from wardsum.data.recipes.tables import table_file
from wardsum.data.schema import listed
from wardsum.errors import WardsumError

RECIPES = ("omop", "fhir", "synthea", "mimic-iii")
_TELLING_TABLES = {
    "mimic-iii": ("patients", "admissions"),
    "synthea": ("patients", "encounters"),
    "omop": ("person", "observation_period"),
}


def recipe_of_tables(folder: Path) -> str | None:
    found = (
        recipe
        for recipe, tables in _TELLING_TABLES.items()
        if all(table_file(folder, name) for name in tables)
    )
    return next(found, None)


def read_export(
    recipe: str, path: Path, cohort: Cohort | None, expected: Collection[str], outcome: str | None
) -> Sheet:
    match recipe:
        case "omop":
            cohort = _required(cohort)
            history = read_omop(str(path), Folder(path), cohort)
        case "mimic-iii" | "mimic":
            if not cohort:
                return first_admissions(path, expected)
            history = read_mimic(path, cohort)
        case "synthea":
            history = read_synthea(path)
        case "fhir":
            history = read_fhir(path)
        case _:
            raise WardsumError(
                f"There is no recipe {listed([recipe])}.", f"Choose from {listed(RECIPES)}."
            )
    return follow(history, cohort) if cohort else summarise(history, expected, outcome)


def read_database(recipe: str | None, url: str, cohort: Cohort | None, query: str | None) -> Sheet:
    if query or recipe not in (None, "omop"):
        raise WardsumError(
            "A database is read either by a query or by the recipe 'omop'.", "Give one of the two."
        )
    cohort = _required(cohort)
    with read_only(url) as connection:
        history = read_omop("the database", Database(connection), cohort)
    return follow(history, cohort)


def _required(cohort: Cohort | None) -> Cohort:
    if not cohort:
        raise WardsumError(
            "OMOP data needs a cohort file, which says whom to take and from when.",
            "Give one with --cohort; docs/recipes.md shows the format.",
        )
    return cohort
