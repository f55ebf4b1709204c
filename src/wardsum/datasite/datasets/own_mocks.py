"""An owner's own mock files: reading them, and refusing any that hold private records."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from wardsum.data import schema
from wardsum.data.readers.files import read_file
from wardsum.data.readers.packages import PACKAGES
from wardsum.data.readers.packed import PACKINGS
from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.typed import read_frame
from wardsum.data.readers.workbooks import WORKBOOKS
from wardsum.data.rows.digests import cell_digests
from wardsum.data.schema.identifiers import counts_rows, is_left_out_of_digests
from wardsum.data.table import Table
from wardsum.errors import WardsumError, refuse_all
from wardsum.files import read_folder
from wardsum.record import explained
from wardsum.study.messages import OwnMock
from wardsum.text import counted

MAX_MOCK_BYTES = 4 << 20

_TABLES = {".csv", ".tsv", ".parquet", ".pq", *WORKBOOKS, *PACKAGES}
_STRUCTURE = re.compile(r"[\W_]*|.*[\[{:]|</?[^<>]*>")
_NUMBER = re.compile(r"\b\d")
_REMEDY = "Mock files are public. Make their records up, so that none is a patient's."


def is_table(path: Path | str) -> bool:
    return PurePosixPath(path).suffix.lower() in _TABLES


def read_own_mock(
    source: Path, readme: Path | None, tags: Sequence[str], location: str | None
) -> OwnMock:
    files = read_folder(source, MAX_MOCK_BYTES)
    if readme and (readme.suffix.lower() != ".md" or readme.name in files):
        raise WardsumError(f"{readme} cannot be the README.", "Give a .md file of its own name.")
    files |= read_folder(readme, MAX_MOCK_BYTES) if readme else {}
    with explained(f"The mock {source}", "Use letters, digits, spaces and .()+- in file names."):
        return OwnMock(
            files=files, readme=readme.name if readme else None, tags=tuple(tags), location=location
        )


def check_beside_files(mock: OwnMock, private: Mapping[str, bytes]) -> None:
    sheets = _sheets(private)
    _refuse_copies(mock, private, list(sheets.values()), sheets.keys())


def check_beside_table(mock: OwnMock, source: Path, mapping: schema.Mapping, table: Table) -> None:
    """A mock may spell the rows as the source does, or as the site keeps them."""
    sheets = [
        read_file(source, mapping, table.schema.names),
        read_frame(table.frame, schema.Mapping()),
    ]
    _refuse_copies(mock, {source.name: source.read_bytes()}, sheets, [source.name])
    given = [name for sheet in _sheets(mock.data).values() for name in sheet.columns]
    if absent := [name for name in table.schema.names if not schema.find_name(name, given)]:
        raise WardsumError(
            f"The mock lacks the dataset's {schema.listed(absent)}.",
            "Give it every column that scripts will find, or let the site make mock rows.",
        )


def _refuse_copies(
    mock: OwnMock, private: Mapping[str, bytes], sheets: list[Sheet], tables: Collection[str]
) -> None:
    problems, mock_sheets = [], _sheets(mock.files)
    for name, content in mock.files.items():
        if content.strip() and content in private.values():
            problems.append(f"{name} is a copy of a private file")
            continue
        own = mock_sheets.get(name)
        rows = {row for sheet in sheets for row in _shared_rows(own, sheet)} if own else set()
        texts = [text for path, text in private.items() if not (own and path in tables)]
        lines = {line for text in texts for line in _shared_lines(content, text)}
        for noun, places in [("row", rows), ("line", lines)]:
            if places:
                found = counted(len(places), f"private {noun}")
                problems.append(f"{name} holds {found}, the first as its {noun} {min(places) + 1}")
    refuse_all("The mock cannot be published:", problems, _REMEDY)


def _sheets(files: Mapping[str, bytes]) -> dict[str, Sheet]:
    """Of the files that can be read as tables. The others are compared as text."""
    sheets = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in (n for n in files if is_table(n) or n.lower().endswith(PACKINGS)):
            copy = Path(scratch, f"table{PurePosixPath(name).suffix}")
            copy.write_bytes(files[name])
            with suppress(WardsumError):
                sheets[name] = read_file(copy, schema.Mapping())
    return sheets


def _shared_rows(mock: Sheet, private: Sheet) -> list[int]:
    """Ids are ignored, since a record with a new id is still the patient's."""
    pairs = [
        (mock.columns[found], cells)
        for name, cells in private.columns.items()
        if (found := schema.find_name(name, mock.columns))
    ]
    if 2 * len(pairs) < min(len(mock.columns), len(private.columns)):
        return []  # another table altogether
    mock_rows, private_rows = np.zeros(mock.length, np.uint64), np.zeros(private.length, np.uint64)
    for own, cells in pairs:
        if not is_left_out_of_digests(cells.name) and not counts_rows(cells):
            mock_rows += cell_digests(own)
            private_rows += cell_digests(cells)
    return list(map(int, np.flatnonzero(np.isin(mock_rows, private_rows) & (mock_rows != 0))))


def _shared_lines(mock: bytes, private: bytes) -> Iterator[int]:
    """A line that repeats in the private file is its structure, as is a heading with no number."""
    own, theirs = _lines(mock), _lines(private)
    counts = Counter(theirs)
    for place, line in enumerate(own):
        is_heading = (
            place == 0 and len(own) > 1 and theirs[:1] == [line] and not _NUMBER.search(line)
        )
        if counts[line] == 1 and not (is_heading or _STRUCTURE.fullmatch(line)):
            yield place


def _lines(content: bytes) -> list[str]:
    """None of a binary file."""
    text = "" if b"\0" in content else content.decode("utf-8-sig", "replace")
    return [line.strip().rstrip(",") for line in text.splitlines()]
