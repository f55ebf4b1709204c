"""Text with separators, as spreadsheets, databases and statistics packages write it."""

import codecs
import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from wardsum.data.readers.cells import DOUBTFUL, matches
from wardsum.data.readers.packed import check_packing, unpacked
from wardsum.data.readers.sheet import (
    HEAD_ROWS,
    Heading,
    Ragged,
    Sheet,
    build_sheet,
    columns_of,
    find_heading,
    gathered_columns,
)
from wardsum.data.schema import Mapping, name_key
from wardsum.data.schema.identifiers import identifying_name
from wardsum.errors import WardsumError
from wardsum.text import visible

_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it is also a decimal mark
_BLOCK_CHARACTERS = 16 << 20
_SPACED_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # as R's write.table writes by default


def read_csv(path: Path, mapping: Mapping, expected: Collection[str], every_row: bool) -> Sheet:
    origin, encoding = visible(path.name), mapping.encoding
    check_packing(path)
    texts, lines, ragged = None, None, None
    try:
        with unpacked(path) as content:
            if content.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                encoding = "utf-16"
            content.seek(0)
            file = io.TextIOWrapper(content, encoding, newline="")
            first_lines = list(islice(file, HEAD_ROWS))
            separator = _separator(first_lines, expected)
            file.seek(0)
            head = [row for _, row in islice(_records(file, separator, origin), HEAD_ROWS)]
            heading = find_heading(head, expected, origin, mapping)
            quoted = all(line.startswith('"') for line in first_lines)
            heading, width = _with_width(heading, head[heading.start :], quoted)
            if width and not any("\n" in cell for row in head[: heading.start] for cell in row):
                file.seek(0)
                with suppress(pa.ArrowInvalid, UnicodeError):
                    blocks = _regular_blocks(file, separator, heading.start, width)
                    texts = gathered_columns(blocks, origin)
            if texts is None:
                file.seek(0)
                records = islice(_records(file, separator, origin), heading.start, None)
                texts, lines, ragged = _read_irregular(records, width, origin)
    except (UnicodeError, LookupError):
        raise WardsumError(
            f"{origin} is not text in the encoding {encoding.removesuffix('-sig')}.",
            'Save it as "CSV UTF-8", or name its encoding in a mapping file: encoding = "cp1252".',
        ) from None
    if separator == ";":  # the custom where 1.234 is a thousand and more
        heading = heading._replace(decimal=DOUBTFUL)
    return build_sheet(
        origin, heading, texts, mapping, lines=lines, ragged=ragged, every_row=every_row
    )


def _with_width(heading: Heading, rows: list[list[str]], quoted: bool) -> tuple[Heading, int]:
    """How many fields a row of data has, where a trailing separator may add one."""
    lengths = Counter(len(row) for row in rows if "".join(row).strip())
    usual = max(lengths, key=lengths.__getitem__, default=0)
    if not (names := heading.names):
        return heading, usual
    overflowing = any("".join(row[len(names) :]).strip() for row in rows)
    if overflowing and set(lengths) == {len(names) + 1} and _are_row_names(rows, names, quoted):
        return heading._replace(names=["", *names]), usual
    return heading, len(names) if overflowing or any(names[usual:]) else usual


def _are_row_names(rows: list[list[str]], names: list[str], quoted: bool) -> bool:
    """R's write.table numbers the rows in a column that its header leaves out.

    A subset skips numbers, and a sorted one shuffles them. But rising ids before an unquoted
    decimal comma look the same, so under an id's name the second column must be the id.
    """
    rows = [row for row in rows if "".join(row).strip()]
    if not all(re.fullmatch(r"[0-9]{1,15}", row[0]) for row in rows):
        return False
    firsts = [int(row[0]) for row in rows]
    if quoted:
        return len(set(firsts)) == len(rows)
    if identifying_name(names[0]) and len({row[1] for row in rows}) < len(rows):
        return False
    counts = firsts == list(range(1, len(rows) + 1))
    return counts or (len(rows) >= 10 and all(a < b for a, b in pairwise(firsts)))


def _separator(lines: list[str], expected: Collection[str]) -> str:
    """The one that shows the most expected names, or else makes the most rows of one width."""
    if lines and _SPACED_HEADER.fullmatch(lines[0]):
        return " "
    keys = set(map(name_key, expected))

    def fit(separator: str) -> tuple[int, int, bool]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        widths = Counter(map(len, rows))
        known, header = max(
            ((len(keys.intersection(map(name_key, row))), len(row)) for row in rows if keys),
            default=(0, 0),
        )
        if known and header == 1:
            return known, widths[1], False
        regular = ((count, width > 2) for width, count in widths.items() if width > 1)
        return known, *max(regular, default=(0, False))

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    return best if any(fits[best]) else ","


def _records(lines: Iterable[str], separator: str, origin: str) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the line that it starts on."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            fence = len(record) == 1 and record[0].startswith("```")
            yield line, [] if fence else record
            line = reader.line_num + 1
    except csv.Error as error:
        raise WardsumError(
            f"{origin}, line {line}, is not valid CSV: {error}.",
            "Look for a quotation mark that is never closed, or export the table again.",
        ) from None


def _regular_blocks(
    file: IO[str], separator: str, start: int, width: int
) -> Iterator[list[pa.ChunkedArray]]:
    """Arrow reads a regular file many times faster; `csv` reads the rest, and explains faults.

    Arrow's own streaming reader would hold 32 blocks ahead.
    """
    names = [str(place) for place in range(width)]
    for _ in range(start):
        file.readline()
    while block := file.read(_BLOCK_CHARACTERS) + file.readline():
        columns = pyarrow.csv.read_csv(
            pa.BufferReader(block.encode()),
            pyarrow.csv.ReadOptions(
                column_names=names, block_size=4 * _BLOCK_CHARACTERS, use_threads=False
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        ).columns
        if '"' in block and any(matches(column, r'[\r\n]|^ +"').any() for column in columns):
            raise pa.ArrowInvalid("A cell has several lines, or a space before its quote.")
        yield columns


def _read_irregular(
    records: Iterable[tuple[int, list[str]]], width: int, origin: str
) -> tuple[list[pa.ChunkedArray], Sequence[int], Ragged]:
    """The columns, each row's line, and the rows that have too few or too many fields."""
    lines, places, fields = array("q"), array("i"), array("i")

    def rows() -> Iterator[list[str]]:
        for line, row in records:
            if len(row) != width and "".join(row[width:] if len(row) > width else row).strip():
                places.append(len(lines))
                fields.append(len(row))
            lines.append(line)
            yield row[:width]

    texts = columns_of(rows(), width, origin)
    return texts, lines, Ragged(np.asarray(places), np.asarray(fields), width)
