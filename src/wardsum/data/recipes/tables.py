"""Finding and reading the tables of an export's folder."""

import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from wardsum.data.schema import listed
from wardsum.errors import WardsumError
from wardsum.text import visible

_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet")
_BATCH_ROWS = 200_000

Filter = Callable[[pd.DataFrame], "pd.Series[bool]"]


def table_file(folder: Path, name: str) -> Path | None:
    names = [name + suffix for suffix in _SUFFIXES]
    return next((path for path in sorted(folder.glob("*")) if path.name.lower() in names), None)


def read_table(
    folder: Path,
    name: str,
    columns: Sequence[str],
    *,
    optional: Sequence[str] = (),
    needed: bool = True,
    where: Filter | None = None,
) -> pd.DataFrame:
    """Text columns under lower-case names. A table that is absent and not needed is empty."""
    path, wanted = table_file(folder, name), [*columns, *optional]
    parts = [pd.DataFrame(columns=wanted, dtype="str")]
    try:
        if not path and needed:
            raise ValueError("there is no such file")
        for batch in _batches(path, wanted) if path else ():
            batch = batch.rename(columns=str.lower)
            if absent := [column for column in columns if column not in batch]:
                raise ValueError(f"it has no column {listed(absent)}")
            parts.append(batch[where(batch)] if where else batch)
    except (OSError, ValueError, EOFError, pa.ArrowException) as error:
        shown = visible(path.name) if path else f"{name}.csv"
        raise WardsumError(
            f"Cannot read {shown} in {visible(str(folder))}: {visible(str(error))}.",
            "Give the folder as it was exported.",
        ) from None
    return pd.concat(parts, ignore_index=True).astype("str")


def _batches(path: Path, wanted: Sequence[str]) -> Iterator[pd.DataFrame]:
    """In parts, since a cohort needs few of a large table's rows."""
    if path.suffix.lower() == ".parquet":
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as file:
            names = [name for name in file.schema_arrow.names if name.lower() in wanted]
            as_text = pa.schema(dict.fromkeys(names, pa.large_string()))
            for batch in file.iter_batches(_BATCH_ROWS, columns=names):
                yield batch.cast(as_text).to_pandas()
        return
    # OHDSI's vocabulary comes as .csv files that hold tabs and unpaired quotation marks.
    header = pd.read_csv(path, sep="\t", nrows=0, quoting=csv.QUOTE_NONE).columns
    tabs = len(header) > 1
    quoted = not tabs or header[0].startswith('"')
    with pd.read_csv(
        path,
        sep="\t" if tabs else ",",
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        dtype="str",
        usecols=lambda name: str(name).lower() in wanted,
        chunksize=_BATCH_ROWS,
    ) as batches:
        yield from batches
