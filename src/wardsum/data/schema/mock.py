"""Rows that fit a schema and derive from nothing else."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from wardsum.data.rows.frames import typed
from wardsum.data.schema import Imaging, Schema
from wardsum.data.table import Table

MOCK_ROWS = 100  # in a dataset's public half

_FRESH_VALUES = 1 << 24
_MISSING_SHARE = 0.02  # so that code tried on mock data meets gaps before it meets patients


def mock_table(schema: Schema, rows: int, seed: int = 0) -> Table:
    random = np.random.default_rng(seed)
    columns = {}
    for column in schema.columns:
        if column.bounds is None:  # in turn, so that every level occurs
            places = random.permutation(np.arange(rows) % len(column.levels))
            columns[column.name] = typed(column.levels, places)
            continue
        low, high = column.bounds
        if column.values:
            values = random.choice(np.array(column.values, float), rows)
        elif column.kind == "integer":
            low, high = np.clip([np.ceil(low), np.floor(high)], -(2.0**53), 2.0**53)
            values = np.floor(random.uniform(low, high + 1, rows))
        else:
            digits = 3 - int(np.floor(np.log10(high - low)))
            values = random.uniform(low, high, rows).round(min(digits, 30))
        values = np.where(random.random(rows) < _MISSING_SHARE, np.nan, values.clip(low, high))
        columns[column.name] = typed(column.kind, values)
    return Table(
        frame=pd.DataFrame(columns, index=pd.RangeIndex(rows)),
        schema=schema,
        row_digests=random.integers(2**64, size=rows, dtype=np.uint64),
        **_mock_scans(schema.imaging, rows, random) if schema.imaging else {},
    )


def mock_columns(schema: Schema, rows: int, seed: int = 0) -> Table:
    """The same rows without their scans, which may be large."""
    return mock_table(schema.changed(image=None, pixels=None, mask=None), rows, seed)


def _mock_scans(imaging: Imaging, rows: int, random: np.random.Generator) -> dict[str, Any]:
    """Noise, brighter under a mask. Large rows overlap in one buffer, which bounds the memory."""
    shape, pixels, mask = imaging
    size, grid = math.prod(shape), shape[1:]
    step = min(size, _FRESH_VALUES // max(rows, 1)) + bool(mask)  # so that the masks differ

    def in_rows(buffer: NDArray[Any], sides: tuple[int, ...]) -> NDArray[Any]:
        strides = [buffer.itemsize * math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
        return as_strided(
            buffer, (rows, *sides), (step * buffer.itemsize, *strides), writeable=False
        )

    noise = random.integers(256, size=size + step * max(rows - 1, 0), dtype=np.uint8)
    arrays: dict[str, Any] = {}
    if mask:
        marks = np.zeros(grid, np.uint8)
        middle = marks[tuple(slice(side // 4, side - side // 4) for side in grid)]
        bands = np.arange(middle.size) * (len(mask.levels) - 1) // middle.size + 1
        middle[:] = bands.reshape(middle.shape)
        marks = np.resize(marks, len(noise))
        noise = noise // 2 + (marks > 0) * np.uint8(128)
        arrays["masks"] = in_rows(marks, grid)
    if len(grid) == 3:
        arrays["depths"] = np.full(rows, grid[0], np.int32)
    if pixels:
        noise = np.linspace(*pixels.range, 256).clip(*pixels.limits).astype(pixels.type)[noise]
    return arrays | {"images": in_rows(noise, shape)}


def mock_files(schema: Schema) -> dict[str, bytes]:
    """The public half of a table's Syft dataset."""
    from wardsum.data.public import csv_of

    rows = csv_of(mock_columns(schema, MOCK_ROWS))
    return {"mock.csv": rows, "schema.toml": schema.to_toml().encode()}


def published_mock(schema: Schema, rows: int = MOCK_ROWS) -> pd.DataFrame:
    """What owners and researchers are shown. However many they ask for, the rows start alike."""
    frame = mock_columns(schema, MOCK_ROWS).frame
    if rows <= MOCK_ROWS:
        return frame.head(rows)
    further = mock_columns(schema, rows - MOCK_ROWS, seed=1).frame
    return pd.concat([frame, further], ignore_index=True)
