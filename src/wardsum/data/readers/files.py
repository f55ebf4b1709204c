"""Choosing the reader for a file that holds one table."""

from collections.abc import Collection
from pathlib import Path

from wardsum.data.readers.delimited import read_csv
from wardsum.data.readers.packages import PACKAGES, read_package
from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.typed import read_parquet
from wardsum.data.readers.workbooks import WORKBOOKS, read_workbook
from wardsum.data.schema import Mapping
from wardsum.errors import WardsumError
from wardsum.text import visible

# Their libraries hold all of a file's cells at once.
MAX_WORKBOOK_BYTES, MAX_PACKAGE_BYTES = 200 << 20, 2000 << 20


def read_file(
    path: Path, mapping: Mapping, expected: Collection[str] = (), *, every_row: bool = False
) -> Sheet:
    """`expected` names help to find the header. `every_row` keeps empty and ragged rows."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        _check_size(path, MAX_WORKBOOK_BYTES)
        return read_workbook(path, mapping, expected, every_row)
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, mapping, every_row)
    if suffix in PACKAGES:
        _check_size(path, MAX_PACKAGE_BYTES)
        return read_package(path, mapping, every_row)
    return read_csv(path, mapping, expected, every_row)


def _check_size(path: Path, most: int) -> None:
    if path.stat().st_size > most:
        raise WardsumError(
            f"{visible(path.name)} has over {most >> 20:,} MB, and its format is read whole.",
            "Export it as CSV or Parquet, which are read in batches.",
        )
