"""A list of patients who opt out, as people save it. It withdraws them, or it is refused."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from wardsum.data.readers.cells import tidy
from wardsum.data.readers.workbooks import WORKBOOKS, read_workbook
from wardsum.data.rows.texts import Texts, as_arrow, text_batches
from wardsum.data.schema import Mapping, find_name, name_key
from wardsum.data.schema.identifiers import normalise_patient_ids, normalised_ids
from wardsum.errors import WardsumError
from wardsum.text import counted

_AS_CSV = 'Save the ids as "CSV UTF-8", one a line.'
_ROUNDED = re.compile(r"\d([.,]\d+)?e\+\d+", re.IGNORECASE)
_GROUPING = "[ ,'\u2019-]"
_DOTTED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")


class Matches(NamedTuple):
    spellings: set[str]
    named: int
    held: int


def read_list(path: Path, id_column: str | None) -> list[str]:
    """One id a line, or a table with the dataset's own id column."""
    if path.suffix.lower() in WORKBOOKS:
        return _from_workbook(path, id_column)
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        delimiter = next((mark for mark in "\t;" if lines and mark in lines[0]), ",")
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
    except (UnicodeError, csv.Error):
        raise WardsumError(f"{path} is not UTF-8 text.", _AS_CSV) from None
    rows = [row for row in rows if any(row)]
    heading = [name_key(cell) for cell in rows[0]] if rows else []
    if id_column and name_key(id_column) in heading:
        place = heading.index(name_key(id_column))
        rows = [row[place : place + 1] for row in rows[1:]]
    cells = [[cell for cell in row if cell] for row in rows]
    if any(len(row) != 1 for row in cells):
        raise WardsumError(
            f"{path} does not have exactly one id on each line.",
            f"Give one id a line, or a table whose column {id_column or 'of ids'} is filled in.",
        )
    return [row[0] for row in cells]


def _from_workbook(path: Path, id_column: str | None) -> list[str]:
    """Only a plain table, since a row that is taken for a title or a note may be a patient."""
    unclear = WardsumError(
        f"{path} is not one plain sheet with every row shown and "
        f"the column {id_column or 'of ids'} filled in.",
        _AS_CSV,
    )
    try:
        sheet = read_workbook(path, Mapping(), [id_column or ""], every_row=False)
    except WardsumError as error:  # its remedies speak of a mapping, which a list has not
        raise unclear from error
    name = find_name(id_column or "", sheet.columns)
    ids: list[str] = sheet.columns[name].text.to_pylist() if name else []
    if sheet.notes or not ids or not all(ids):
        raise unclear
    return ids


def match(listed: Iterable[str], held: Texts, allow_absent: bool) -> Matches:
    """An id may be grouped differently from the dataset's, as 999 000 0011 or 999-000-0011."""
    if not (given := list(map(str, listed))):
        raise WardsumError("The list names no patient.", "Give one id a line.")
    exact = _candidates(as_arrow(held), given)
    if rounded := [text for text in given if _ROUNDED.fullmatch(text.strip())]:
        raise WardsumError(
            f"A spreadsheet has rounded ids in the list, such as {rounded[0]}.",
            "Export it again with that column formatted as text. Nobody was withdrawn.",
        )
    if dotted := [text for text in given if _DOTTED.fullmatch(text.strip()) and text not in exact]:
        raise WardsumError(  # 4.000 would otherwise withdraw patient 4.
            f"A spreadsheet has put a thousands mark in ids of the list, such as {dotted[0]}.",
            "Export it again with that column formatted as text. Nobody was withdrawn.",
        )
    by_ungrouped = defaultdict[str, list[str]](list)
    for patient, ungrouped in zip(exact, _ungrouped(exact), strict=True):
        by_ungrouped[ungrouped].append(patient)
    found, absent, spellings = set[str](), dict[str, None](), set[str]()
    for patient, ungrouped in zip(normalise_patient_ids(given), _ungrouped(given), strict=True):
        alike = [patient] if patient in exact else by_ungrouped.get(ungrouped, [])
        if len(alike) > 1:
            raise WardsumError(
                f"{patient!r} could be any of {len(alike)} patients.",
                "Spell it exactly as the dataset does. Nobody was withdrawn.",
            )
        found.update(alike)
        # A later version may group the id in another way, or hold a patient who is absent now.
        spellings.update([patient, *alike])
        if len(by_ungrouped.get(ungrouped, [])) < 2:
            spellings.add(ungrouped)
        if not alike:
            absent[patient] = None
    named = len(found) + len(absent)
    if absent and not allow_absent:
        raise WardsumError(
            f"The dataset lacks {len(absent):,} of the list's {counted(named, 'id')}, "
            f"such as {next(iter(absent))!r}. Nobody was withdrawn.",
            "Correct them. If the list rightly names other patients too, give --allow-absent.",
        )
    return Matches(spellings, named, len(found))


def _candidates(held: pa.ChunkedArray, given: list[str]) -> set[str]:
    """The few of the dataset's ids that the list may mean."""
    wanted = pa.array([*normalise_patient_ids(given), *_ungrouped(given)], held.type)
    found = set[str]()
    for ids in text_batches(held):
        alike = pc.or_(pc.is_in(ids, wanted), pc.is_in(_without_grouping(ids), wanted))
        found.update(ids.filter(alike).to_pylist())
    return found


def _ungrouped(ids: Iterable[str]) -> list[str]:
    return list(_without_grouping(pa.array(map(tidy, ids), pa.string())).to_pylist())


def _without_grouping(ids: pa.Array) -> pa.Array:
    return normalised_ids(pc.replace_substring_regex(ids, _GROUPING, ""))
