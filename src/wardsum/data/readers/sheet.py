"""A source's rows as named columns of text, and finding the table among titles and totals."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from wardsum.data.readers.cells import NO_NUMBER, Cells, decimal_marks, tidy
from wardsum.data.rows.texts import joined, kept_texts, texts_by_batch
from wardsum.data.schema import (
    MAX_COLUMNS,
    MAX_NAME,
    Column,
    Imaging,
    Mapping,
    find_name,
    listed,
    name_key,
    repeated,
)
from wardsum.data.scratch import kept
from wardsum.errors import WardsumError
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.data.readers.image_rows import Scans

HEAD_ROWS = 60
# SQLite holds a billion bytes in a cell, and a study's footprint takes 24 for each row.
MAX_ROWS = 40_000_000
_BATCH_CELLS, _LEAST_BATCH_ROWS = 200_000, 200
_MAX_FOOTNOTES = 10
_TALLY = re.compile(r"\(\d+ rows?( affected)?\)|Completion time: .*")  # of SQL Server and psql
_NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?")
_SUMMARY = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|mean|average):?")


class Ragged(NamedTuple):
    """The rows that have too few or too many fields, in order."""

    rows: NDArray[Any]
    fields: NDArray[Any]
    width: int

    def complaint(self, fields: int) -> str:
        return f"has {counted(fields, 'field')} where the table has {self.width}"


@dataclass
class Sheet:
    origin: str
    columns: dict[str, Cells]
    length: int
    notes: list[str] = field(default_factory=list)
    named: bool = True  # False if the file has no header and nothing gave one
    scans: "Scans | None" = None  # images that are not decoded yet
    imaging: Imaging | None = None
    images: NDArray[Any] | None = None
    masks: NDArray[np.uint8] | None = None
    depths: NDArray[np.int32] | None = None
    geometries: NDArray[np.object_] | None = None
    image_digests: NDArray[np.uint64] | None = None
    unusable: dict[int, str] = field(default_factory=dict)  # why, by row, where every row is wanted
    held_out: NDArray[np.bool_] | None = None
    row_names: list[str] | None = None
    patient_id: str | None = None  # the column that a recipe knows to be the patient
    declared: dict[str, Column] = field(default_factory=dict)  # by a recipe, for the draft
    bookkeeping: frozenset[str] = frozenset()  # REDCap's own columns, which a draft leaves out
    ragged: Ragged | None = None  # by line, where every row is wanted

    @property
    def lines(self) -> NDArray[Any] | None:
        return next((cells.rows for cells in self.columns.values()), None)

    def column(self, name: str, purpose: str) -> Cells:
        if found := find_name(name, self.columns):
            return self.columns[found]
        raise WardsumError(
            f"{self.origin} has no column {listed([name])} {purpose}.",
            f"Its columns are {listed(self.columns, 60)}.",
        )


class Heading(NamedTuple):
    """What stands above a table's first row of data."""

    names: list[str] | None
    start: int  # the first row of data, from 0
    notes: list[str]
    decimal: str | None = None  # unless the cells prove a mark
    typed: bool = False  # a row without values is then a row, not a blank line


def text_of(value: object) -> str:
    """A typed cell of a workbook or database, as text that reads back the same."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, float | Decimal):
        text = str(value)  # a fourth decimal tells 1.234 from a thousand and more
        return text + "0" if text[-4:-3] == "." and text[-3:].isdigit() else text
    if isinstance(value, date | time):
        return value.isoformat()
    return "" if value is None else str(value)


def trimmed(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A batch of a column's cells, as `build_sheet` takes them."""
    bare = pc.utf8_trim_whitespace(texts.cast(pa.large_string()).fill_null(""))
    return kept_texts(joined([bare]).combine_chunks())


def gathered_columns(batches: Iterable[Sequence[pa.Array]], origin: str) -> list[pa.ChunkedArray]:
    """Each batch has every column's texts for some rows."""
    chunks, length = [], 0
    for batch in batches:
        check_length(length := length + (len(batch[0]) if batch else 0), origin)
        chunks.append(list(map(trimmed, batch)))
    return [joined(column) for column in zip(*chunks, strict=True)]


def columns_of(rows: Iterator[Sequence[str]], width: int, origin: str) -> list[pa.ChunkedArray]:
    def batches() -> Iterator[list[pa.Array]]:
        while batch := list(islice(rows, max(_BATCH_CELLS // (width or 1), _LEAST_BATCH_ROWS))):
            columns = zip_longest([""] * width, *batch, fillvalue="")
            yield [pa.array(column[1:], pa.large_string()) for column in columns]

    return gathered_columns(batches(), origin)


def from_rows(
    origin: str, names: Sequence[str], rows: Iterable[Sequence[object]], mapping: Mapping
) -> Sheet:
    texts = columns_of(([text_of(value) for value in row] for row in rows), len(names), origin)
    return build_sheet(origin, Heading([tidy(name) for name in names], 0, []), texts, mapping)


def check_width(columns: int, origin: str) -> None:
    if columns > MAX_COLUMNS:
        raise WardsumError(f"{origin} has over {MAX_COLUMNS:,} columns.", "Export fewer.")


def check_length(rows: int, origin: str) -> None:
    if rows > MAX_ROWS:
        raise WardsumError(f"{origin} has over {MAX_ROWS:,} rows.", "Export fewer.")


def find_heading(
    head: list[list[str]], expected: Collection[str], origin: str, mapping: Mapping
) -> Heading:
    """Find the header among the first rows, by the names expected or else by its looks."""
    check_width(max(map(len, head), default=0), origin)
    rows = {i: [tidy(cell) for cell in row] for i, row in enumerate(head) if "".join(row).strip()}
    if not rows:
        raise WardsumError(f"{origin} is empty.", "Export the table again.")
    keys = {name_key(name) for name in expected if not _NUMERIC.fullmatch(name)}
    filled = {
        i: sum(map(bool, row)) + _lacks_one_name(row, rows.get(i + 1)) for i, row in rows.items()
    }
    known = {
        i: len(keys.intersection(map(name_key, row))) if keys else 0 for i, row in rows.items()
    }
    full = [i for i in rows if filled[i] >= 0.75 * max(filled.values())]

    def below(index: int) -> list[list[str]]:
        return [row for i, row in rows.items() if i > index]

    def names_numbers(index: int) -> bool:
        return bool(_text_over_numbers(rows[index], below(index)))

    top = max(rows, key=known.__getitem__)
    if known[top] < 2 and not (known[top] and top == full[0]):
        top = full[0]
        grouped = repeated(filter(None, rows[top])) and top + 1 in full and names_numbers(top + 1)
        if grouped and not mapping.header:
            top += 1  # the row above names groups of columns
        elif mapping.header or not _is_header(rows[top], below(top)):
            start = next((i for i in rows if filled[i] > 1), top)
            return Heading(None, start, _skipped(rows, start))
    return Heading(rows[top], top + 1, _skipped(rows, top))


def _lacks_one_name(row: list[str], below: list[str] | None) -> bool:
    """Over the row numbers, pandas leaves an empty cell and R none at all."""
    if not row[0]:
        return all(row[1:])
    if not below or len(below) != len(row) + 1 or not below[0].isdigit():
        return False
    return len(row) > 1 and all(cell and not _NUMERIC.fullmatch(cell) for cell in row)


def _skipped(rows: Iterable[int], top: int) -> list[str]:
    above = sum(index < top for index in rows)
    return [f"Skipped {counted(above, 'row')} above the table."] if above else []


def _text_over_numbers(row: list[str], body: list[list[str]]) -> bool | None:
    """Whether the columns of numbers start with words; None if there is no such column."""
    tops = []
    for top, *cells in zip_longest(row, *body, fillvalue=""):
        values = [cell for cell in cells if cell.lower() not in NO_NUMBER]
        if values and sum(bool(_NUMERIC.fullmatch(cell)) for cell in values) >= 0.8 * len(values):
            tops.append(top)
    words = [top for top in tops if top.lower() not in NO_NUMBER and not _NUMERIC.fullmatch(top)]
    return 3 * len(words) >= len(tops) if tops else None


def _is_header(row: list[str], body: list[list[str]]) -> bool:
    numbers = [cell for cell in row if _NUMERIC.fullmatch(cell)]
    if len(numbers) > 4 and numbers == [str(place) for place in range(len(numbers))]:
        return True  # pandas numbers unnamed columns
    if (verdict := _text_over_numbers(row, body)) is not None:
        return verdict
    columns = zip_longest(row, *body, fillvalue="")
    recurring = sum(bool(top) and top in cells for top, *cells in columns)
    return 2 * (recurring + len(numbers)) < len(row)


def build_sheet(
    origin: str,
    heading: Heading,
    texts: list[pa.ChunkedArray],
    mapping: Mapping,
    *,
    lines: ArrayLike | None = None,
    ragged: Ragged | None = None,
    every_row: bool = False,
) -> Sheet:
    """Name the columns, and leave out unnamed empty columns and rows that hold no record.

    The `texts` are `trimmed`. `ragged` gives its rows by their places.
    `every_row` keeps those, and the empty rows between records.
    """
    check_width(len(texts), origin)
    notes = list(heading.notes)
    fills = np.zeros(len(texts[0]) if texts else 0, dtype=np.int32)  # each row's filled cells
    columns = []
    for name, text in zip_longest(heading.names or (), texts):
        text = joined([trimmed(pa.repeat("", len(fills)))]) if text is None else text
        filled = pc.not_equal(text, "").to_numpy()
        fills += filled
        columns.append((name or "", text, bool(filled.any())))
    if heading.names is None:  # places matter, so only a trailing separator's column goes
        while len(columns) > len(mapping.header) and not columns[-1][2]:
            columns.pop()
    else:
        columns = [column for column in columns if column[0] or column[2]]
    numbers = np.arange(len(fills)) + heading.start + 1 if lines is None else np.asarray(lines)
    used = fills > 0
    if ragged:
        used[ragged.rows] = True
    if every_row and heading.typed:
        used[:] = True
    else:
        trimmings = dict(_trimmings([text for _, text, _ in columns], fills))
        used[list(trimmings)] = False
        notes += [f"Skipped row {numbers[row]}, which {why}." for row, why in trimmings.items()]
        if every_row and used.any():
            used[: used.nonzero()[0][-1]] = True
            used[list(trimmings)] = False
    if ragged and (left := used[ragged.rows]).any():
        ragged = ragged._replace(rows=numbers[ragged.rows[left]], fields=ragged.fields[left])
    else:
        ragged = None
    if ragged and not every_row:
        raise WardsumError(
            f"{origin}, row {ragged.rows[0]}, {ragged.complaint(ragged.fields[0])}.",
            "Put quotes around a value that holds the separator, and remove notes or cut-off rows.",
        )
    if not used.any():
        raise WardsumError(f"{origin} has no rows of data.", "Export the table again.")

    names = _names(origin, [name for name, _, _ in columns], heading.names is not None, mapping)
    texts = [_used_rows(text, used) for _, text, _ in columns]
    marks = decimal_marks(joined(text[: 1 + 50_000 // len(texts)] for text in texts))
    decimal = mapping.decimal or (marks.pop() if len(marks) == 1 else heading.decimal)
    rows = kept(numbers[used])
    cells = {n: Cells(n, text, rows, origin, decimal) for n, text in zip(names, texts, strict=True)}
    named = bool(heading.names or mapping.header)
    return Sheet(origin, cells, len(rows), notes, named=named, ragged=ragged)


def _used_rows(text: pa.ChunkedArray, used: NDArray[np.bool_]) -> pa.ChunkedArray:
    """Most files lose at most some rows at their end, which takes no copy."""
    count = np.count_nonzero(used)
    return text[:count] if used[:count].all() else texts_by_batch(pc.filter, text, used)


def _trimmings(texts: list[pa.Array], fills: NDArray[np.int32]) -> Iterator[tuple[int, str]]:
    """Rows that people put around a table's records."""
    rows = fills.nonzero()[0]
    if len(rows) < 2:
        return
    if not any(text[rows[0]].as_py().strip("-") for text in texts):
        yield rows[0], "holds only dashes"
    while len(rows) > 1 and fills[rows[-1]] == 1 and _TALLY.fullmatch(texts[0][rows[-1]].as_py()):
        yield rows[-1], "is a note below the table"
        rows = rows[:-1]
    last = rows[-1]
    if len(records := (fills > 1).nonzero()[0]) > len(rows) / 2:
        footnotes = rows[rows > records[-1]]
        if 0 < len(footnotes) <= _MAX_FOOTNOTES and footnotes[0] > records[-1] + 1:
            yield from ((row, "is a note below the table") for row in footnotes)
            last = records[-1]
    if _is_summary(texts, last):
        yield last, "sums up the others"


def _is_summary(texts: list[pa.Array], row: int) -> bool:
    for text in texts:
        word = text[row].as_py()
        if word and not _NUMERIC.fullmatch(word):
            once = pc.index(text, text[row]).as_py() == row
            return row > 1 and once and bool(_SUMMARY.fullmatch(word))
    return False


def _names(origin: str, found: list[str], has_header: bool, mapping: Mapping) -> list[str]:
    if mapping.header and not has_header:
        if len(mapping.header) != len(found):
            raise WardsumError(
                f"{origin} has {counted(len(found), 'column')}, "
                f"but the mapping's header names {len(mapping.header)}.",
                "List every column of the file in `header`, in order.",
            )
        found = list(mapping.header)
    blank = "unnamed" if has_header else "column"
    names = [name[:MAX_NAME] or f"{blank}_{place}" for place, name in enumerate(found, 1)]
    if twice := repeated(names):
        raise WardsumError(
            f"{origin} has several columns named {listed(twice)}.",
            "Give each column its own name, in one header row.",
        )
    return names
