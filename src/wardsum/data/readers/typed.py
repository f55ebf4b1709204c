"""Sources whose columns have types: Parquet files and pandas DataFrames."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from wardsum.data.readers.cells import tidy
from wardsum.data.readers.sheet import (
    Heading,
    Sheet,
    build_sheet,
    check_length,
    check_width,
    text_of,
    trimmed,
)
from wardsum.data.rows.texts import TEXT_BYTES, joined
from wardsum.data.schema import Mapping, listed
from wardsum.data.scratch import batches
from wardsum.errors import WardsumError
from wardsum.text import visible


def read_parquet(path: Path, mapping: Mapping, every_row: bool) -> Sheet:
    from pyarrow.parquet import ParquetFile

    origin = visible(path.name)

    def pieces(name: str, place: int) -> Iterator[pa.Array]:
        """Columns are chosen by name, and several may have one."""
        unread = parquet.metadata.num_rows
        with _readable(origin):
            for batch in parquet.iter_batches(columns=[name], use_threads=False):
                batch.validate(full=True)
                unread -= len(batch)
                yield batch[batch.schema.get_all_field_indices(name)[place]]
            if unread:
                raise pa.ArrowInvalid("Its columns differ in length.")

    with path.open("rb") as file:
        with _readable(origin):
            parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema = parquet.schema_arrow
            names = schema.names
        check_width(len(names), origin)
        check_length(parquet.metadata.num_rows, origin)
        places = [schema.get_all_field_indices(n).index(at) for at, n in enumerate(names)]
        return _from_pieces(origin, names, map(pieces, names, places), mapping, None, every_row)


@contextmanager
def _readable(origin: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeError) as error:
        raise WardsumError(
            f"{origin} is not a readable Parquet file: {visible(str(error))}", "Export it again."
        ) from None


def read_frame(
    frame: pd.DataFrame, mapping: Mapping, every_row: bool = False, origin: str = "The DataFrame"
) -> Sheet:
    """The index stands for the lines. A named index is a column as well."""
    check_width(frame.shape[1], origin)
    check_length(len(frame), origin)
    columns: list[tuple[Any, Any]] = [
        (name, frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    numbered = not columns and frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    columns += frame.items()
    names = None if numbered else [str(name) for name, _ in columns]
    arrays = (_array(values) for _, values in columns)
    pieces = ([array[rows] for rows in batches(len(array), TEXT_BYTES)] for array in arrays)
    return _from_pieces(origin, names, pieces, mapping, frame.index.to_numpy(), every_row)


def _array(values: "pd.Series[Any]") -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # numbers beside text
        gaps = np.asarray(values.isna())
        return pa.array([text_of(value) for value in values], pa.large_string(), mask=gaps)


def _from_pieces(
    origin: str,
    names: Sequence[str] | None,
    columns: Iterable[Iterable[pa.Array]],
    mapping: Mapping,
    lines: Any,
    every_row: bool,
) -> Sheet:
    texts, kept, notes, fractional = [], [], [], []
    for place, pieces in enumerate(columns):
        name = tidy(names[place]) if names else f"column_{place + 1}"
        chunks, kind = [], pa.null()
        try:
            for piece in pieces:
                kind = piece.type.value_type if pa.types.is_dictionary(piece.type) else piece.type
                chunks.append(trimmed(_as_text(piece if kind == piece.type else piece.cast(kind))))
        except pa.ArrowException:
            notes.append(f"Dropped {listed([name])}: it holds nested or binary values.")
            continue
        texts.append(joined(chunks))
        kept.append(name)
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            fractional.append(
                mapping.header[place] if not names and mapping.header[place:] else name
            )
    heading = Heading(kept if names else None, 0, notes, typed=True)
    sheet = build_sheet(origin, heading, texts, mapping, lines=lines, every_row=every_row)
    for name in sheet.columns.keys() & fractional:
        sheet.columns[name].decimal = "."
    return sheet


def _as_text(array: pa.Array) -> pa.Array:
    if pa.types.is_duration(array.type):  # Arrow would count its ticks, of a unit nobody chose
        array = pa.array(array.to_pandas() / pd.Timedelta(days=1), from_pandas=True)
    texts = array.cast(pa.large_string())
    if not pa.types.is_floating(array.type):
        return texts
    # Arrow writes a long whole number, such as an id, with an exponent.
    exact = 2.0**53 if pa.types.is_float64(array.type) else 2.0**24
    values = array.cast(pa.float64())
    whole = pc.and_(pc.equal(values, pc.floor(values)), pc.less(pc.abs(values), exact))
    digits = pc.if_else(whole, values, None).cast(pa.int64()).cast(pa.large_string())
    return pc.coalesce(digits, pc.if_else(pc.is_nan(values), None, texts))
