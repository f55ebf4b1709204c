"""Rows as model inputs. Each row's encoding depends on that row and the public task alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.readers.assembly import Assembly, expected_names
from wardsum.data.readers.cells import Floats, Mask
from wardsum.data.readers.sources import read_source
from wardsum.data.rows.frames import frame_from_bytes, frame_to_bytes
from wardsum.data.schema import Column, Mapping, Schema
from wardsum.data.schema.condition import ORDERINGS, Comparison, Junction
from wardsum.data.table import Table, assembled
from wardsum.learning.task import Task, input_width

__all__ = [
    "encode_features",
    "encode_labels",
    "frame_from_bytes",
    "frame_to_bytes",
    "load_for_prediction",
    "passes_filter",
    "select_rows",
]


def passes_filter(task: Task, table: Table) -> Mask:
    return _holds(task.where, table.frame) if task.where else np.ones(len(table), dtype=bool)


def select_rows(task: Task, table: Table) -> Mask:
    """The rows that pass the filter and whose outcome is known."""
    return passes_filter(task, table) & (encode_labels(task, table) >= 0)


def encode_labels(task: Task, table: Table) -> NDArray[np.int64]:
    """Each row's place in `task.classes`; -1 for an unknown outcome, which is never selected."""
    column, comparison = task.outcome.column, task.outcome.comparison
    if comparison:
        true, false = _holds(comparison, table.frame), _holds(comparison.negated(), table.frame)
        return np.where(true, 1, np.where(false, 0, -1)).astype(np.int64)
    if column.levels:
        return _places(column, table.frame)
    places = _numbers(table.frame[column.name]) - int(task.classes[0])
    known = (places >= 0) & (places < len(task.classes)) & (places == places.round())
    return np.where(known, places, -1).astype(np.int64)


def encode_features(task: Task, table: Table) -> NDArray[np.float32]:
    """Numbers and pixels run from -1 to 1 over their bounds, and a missing number is NaN.

    Two levels are -1 and 1, more are one-hot, and a missing level is all zeros.
    """
    if task.image:
        assert table.images is not None, "Task.mismatches refuses a table without images"
        return np.linspace(-1, 1, 256, dtype=np.float32)[table.images]
    inputs = np.zeros((*task.input_shape, len(table)), dtype=np.float32)
    start = 0
    for column in task.features:
        if column.bounds:
            low, high = column.bounds
            values = _numbers(table.frame[column.name]).clip(low, high)
            inputs[start] = (values - low) / (high - low) * 2 - 1
        elif len(column.levels) == 2:
            inputs[start] = np.array([-1, 1, 0])[_places(column, table.frame)]
        else:
            places = _places(column, table.frame)
            known = np.flatnonzero(places >= 0)
            inputs[start + places[known], known] = 1
        start += input_width(column)
    return np.ascontiguousarray(inputs.T)


def load_for_prediction(task: Task, source: Path | str, mapping: Mapping | None = None) -> Table:
    """Every row of the source, in order. The outcome is missing wherever it cannot be read."""
    mapping = mapping or Mapping()
    columns = [
        column.model_copy(update={"kind": "number"}) if column.bounds else column
        for column in task.definitions
    ]
    schema = Schema(columns=tuple(columns), image=task.image)
    sheet = read_source(source, mapping, expected_names(schema, mapping), image=task.image)
    outcome = task.outcome.column.name
    # A file without a header may end before its label.
    by_place = Schema(columns=schema.columns[:-1] or schema.columns)
    if task.where_columns or len(sheet.columns) != len(by_place.columns):
        by_place = schema
    assembly = Assembly(sheet, by_place, mapping)
    if sheet.named or not assembly.cells(outcome):  # else a misfit shows another column order
        assembly.optional = [outcome]
    return assembled(assembly, schema, declared=True)


def _numbers(values: "pd.Series[Any]") -> Floats:
    return values.to_numpy(dtype=np.float64, na_value=np.nan)


def _by_level(values: "pd.Series[Any]", of_level: Callable[[str], Any], missing: Any) -> Any:
    levels = values.array
    assert isinstance(levels, pd.Categorical)
    return np.array([*map(of_level, levels.categories), missing])[levels.codes]


def _places(column: Column, frame: pd.DataFrame) -> NDArray[np.int64]:
    """By name, since a site may list fewer levels than the task, or in another order."""
    places = {level: place for place, level in enumerate(column.levels)}
    found = _by_level(frame[column.name], lambda level: places.get(level, -1), -1)
    return np.asarray(found, dtype=np.int64)


def _holds(condition: Comparison | Junction, frame: pd.DataFrame) -> Mask:
    if isinstance(condition, Junction):
        combine = np.logical_and if condition.operator == "and" else np.logical_or
        return np.asarray(combine.reduce([_holds(part, frame) for part in condition.parts]))
    values, sign = frame[condition.column], condition.operator
    if isinstance(values.dtype, pd.CategoricalDtype):
        return np.asarray(_by_level(values, condition.accepts_level, sign == "is missing"))
    numbers = _numbers(values)
    if sign in ORDERINGS:
        return np.asarray(ORDERINGS[sign](numbers, condition.values[0]))
    if sign == "is missing":
        return np.isnan(numbers)
    named = np.isin(numbers, np.array(condition.values, dtype=np.float64))
    return named if sign in ("==", "in") else ~named & ~np.isnan(numbers)
