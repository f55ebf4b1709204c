"""Choosing the reader for whatever a user names as data."""

import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from wardsum.data.readers.files import read_file
from wardsum.data.readers.images import image_files, read_images, read_npz
from wardsum.data.readers.redcap import joined_by_record
from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.sql import read_query
from wardsum.data.readers.typed import read_frame
from wardsum.data.recipes.common import table_file
from wardsum.data.recipes.fhir import fhir_files, read_fhir
from wardsum.data.recipes.mimic import read_mimic
from wardsum.data.recipes.synthea import read_synthea
from wardsum.data.schema import ImageShape, Mapping, listed
from wardsum.errors import WardsumError
from wardsum.text import visible

Source = Path | str | pd.DataFrame

RECIPES = ("mimic-iii", "synthea", "fhir")


def read_source(
    source: Source,
    mapping: Mapping,
    expected: Collection[str] = (),
    *,
    image: ImageShape | None = None,
    labels: Path | None = None,
    query: str | None = None,
    recipe: str | None = None,
    every_row: bool = False,
) -> Sheet:
    """`expected` are column names that the caller looks for; `image` is the shape it wants."""
    if isinstance(source, pd.DataFrame):
        if query or recipe or labels:
            raise WardsumError("A DataFrame takes no query, recipe or labels.", "Leave them out.")
        return joined_by_record(read_frame(source, mapping, every_row), mapping)
    if re.match(r"[\w+]+://", str(source)):
        return read_query(str(source), query, mapping)
    path, shown = Path(source), visible(str(source))
    if query:
        raise WardsumError(
            "A query needs a database's address as its source.",
            "Give a SQLAlchemy URL, such as sqlite:///records.db or postgresql://user@host/db.",
        )
    try:
        path.stat()
        label_sheet = read_file(Path(labels), mapping, expected) if labels else None
        if path.suffix.lower() == ".npz":
            return read_npz(path, label_sheet, image)
        if not recipe and (files := image_files(path)) and not _recipe_of_tables(path):
            return read_images(path, files, label_sheet, image)
        if labels:
            raise WardsumError(f"{shown} holds no images.", "Give labels only with images.")
        if recipe := recipe or _recipe_of_tables(path) or ("fhir" if fhir_files(path) else None):
            return _follow(recipe, path, expected)
        if path.is_dir():
            raise WardsumError(
                f"{shown} holds no images and no MIMIC-III, Synthea or FHIR export.",
                "Name a CSV, Excel or Parquet file in it.",
            )
        return joined_by_record(read_file(path, mapping, expected, every_row=every_row), mapping)
    except OSError as error:
        raise WardsumError(
            f"Cannot read {visible(str(error.filename or source))}: {error.strerror or error}.",
            "Check the path and its permissions.",
        ) from None


def _recipe_of_tables(folder: Path) -> str | None:
    if table_file(folder, "patients"):
        if table_file(folder, "admissions"):
            return "mimic-iii"
        if table_file(folder, "encounters"):
            return "synthea"
    return None


def _follow(recipe: str, path: Path, expected: Collection[str]) -> Sheet:
    match recipe:
        case "mimic-iii" | "mimic":
            return read_mimic(path)
        case "synthea":
            return read_synthea(path, expected)
        case "fhir":
            return read_fhir(path, expected)
    raise WardsumError(f"There is no recipe {listed([recipe])}.", f"Choose from {listed(RECIPES)}.")
