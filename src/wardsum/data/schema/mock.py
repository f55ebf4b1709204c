"""Rows that fit a schema and derive from nothing else."""

import numpy as np
import pandas as pd

from wardsum.data.rows.frames import typed
from wardsum.data.schema import Schema
from wardsum.data.table import Table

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
        images=random.integers(256, size=(rows, *schema.image), dtype=np.uint8)
        if schema.image
        else None,
    )


def mock_files(schema: Schema, rows: int) -> dict[str, bytes]:
    """The public half of a table's Syft dataset."""
    from wardsum.data.public import csv_of

    return {"mock.csv": csv_of(mock_table(schema, rows)), "schema.toml": schema.to_toml().encode()}
