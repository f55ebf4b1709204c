"""Choosing the reader for whatever a user names as data."""

import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from wardsum.data.readers.files import read_file
from wardsum.data.readers.image_rows import fill
from wardsum.data.readers.images import image_files, read_images, read_npz
from wardsum.data.readers.redcap import as_redcap
from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.sql import read_query
from wardsum.data.readers.typed import read_frame
from wardsum.data.recipes.choice import read_database, read_export, recipe_of_tables
from wardsum.data.recipes.cohort import Cohort
from wardsum.data.recipes.fhir import fhir_files
from wardsum.data.schema import Imaging, Mapping
from wardsum.errors import WardsumError
from wardsum.text import visible

Source = Path | str | pd.DataFrame


def read_source(
    source: Source,
    mapping: Mapping,
    expected: Collection[str] = (),
    *,
    image: Imaging | None = None,
    labels: Path | None = None,
    query: str | None = None,
    recipe: str | None = None,
    cohort: Cohort | None = None,
    outcome: str | None = None,
    every_row: bool = False,
) -> Sheet:
    """`expected` are column names that the caller looks for; `image` is what it wants.

    Without `image`, images are left for `draft_and_fill`.
    """
    if isinstance(source, pd.DataFrame):
        if query or recipe or cohort or labels:
            raise WardsumError(
                "A DataFrame takes no query, recipe, cohort or labels.", "Leave them out."
            )
        return as_redcap(read_frame(source, mapping, every_row), mapping)
    if re.match(r"[\w+]+://", str(source)):
        if recipe or cohort:
            return read_database(recipe, str(source), cohort, query)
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
        if path.suffix.lower() == ".npz" and not cohort:
            return _decoded(read_npz(path, label_sheet), image, every_row)
        if not (recipe or cohort) and (files := image_files(path)) and not recipe_of_tables(path):
            return _decoded(read_images(path, files, label_sheet, image), image, every_row)
        if labels:
            raise WardsumError(f"{shown} holds no images.", "Give labels only with images.")
        if recipe := recipe or recipe_of_tables(path) or ("fhir" if fhir_files(path) else None):
            return read_export(recipe, path, cohort, expected, outcome)
        if cohort:
            raise WardsumError(
                f"A cohort file is for an OMOP, FHIR, Synthea or MIMIC-III export, unlike {shown}.",
                "Name the export's folder, or leave out --cohort.",
            )
        if path.is_dir():
            raise WardsumError(
                f"{shown} holds no images and no OMOP, FHIR, Synthea or MIMIC-III export.",
                "Name a CSV, Excel or Parquet file in it.",
            )
        return as_redcap(read_file(path, mapping, expected, every_row=every_row), mapping)
    except OSError as error:
        raise WardsumError(
            f"Cannot read {visible(str(error.filename or source))}: {error.strerror or error}.",
            "Check the path and its permissions.",
        ) from None


def _decoded(sheet: Sheet, image: Imaging | None, every_row: bool) -> Sheet:
    """Without a schema the scans stay unread, since a draft must see every source first."""
    if image and sheet.scans:
        fill(sheet, sheet.scans, image, every_row)
    return sheet
