"""Choosing the reader for a file that holds one table."""

from collections.abc import Collection
from pathlib import Path

from wardsum.data.readers.delimited import read_csv
from wardsum.data.readers.packages import PACKAGES, read_package
from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.typed import read_parquet
from wardsum.data.readers.workbooks import WORKBOOKS, read_workbook
from wardsum.data.schema import Mapping


def read_file(
    path: Path, mapping: Mapping, expected: Collection[str] = (), *, every_row: bool = False
) -> Sheet:
    """`expected` names help to find the header. `every_row` keeps empty and ragged rows."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        return read_workbook(path, mapping, expected, every_row)
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, mapping, every_row)
    if suffix in PACKAGES:
        return read_package(path, mapping, every_row)
    return read_csv(path, mapping, expected, every_row)
