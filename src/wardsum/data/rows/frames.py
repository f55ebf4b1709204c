"""A frame as plain arrays: nothing is pickled, and reading starts no thread."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray
from pandas.arrays import IntegerArray

from wardsum.data.rows.array_files import viewed_arrays

Arrays = dict[str, NDArray[Any]]
LAYOUT, _GAPS = "layout", "/gaps"


def json_array(content: object) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(content).encode(), dtype=np.uint8)


def frame_to_arrays(
    frame: pd.DataFrame, keep: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray
) -> Arrays:
    """Values only: the index, which would tell each row's place in the dataset, stays behind.

    `keep` is given each array that had to be made, and may put it out of memory.
    """
    arrays: Arrays = {}
    for place, (_, column) in enumerate(frame.items()):
        if isinstance(column.array, pd.Categorical):
            values = column.array.codes
        elif column.dtype.kind == "i":
            values = keep(column.to_numpy(dtype=np.int64, na_value=0))
            arrays[f"{place}{_GAPS}"] = keep(column.isna().to_numpy())
        else:
            values = column.to_numpy(dtype=np.float64, na_value=np.nan)
        arrays[str(place)] = np.ascontiguousarray(values)
    return arrays | {LAYOUT: layout_of(frame, len(frame))}


def layout_of(frame: pd.DataFrame, rows: int) -> NDArray[np.uint8]:
    """Of a frame with these columns and so many rows."""

    def kind(dtype: Any) -> str | list[str]:
        if isinstance(dtype, pd.CategoricalDtype):
            return list(dtype.categories.tolist())
        return "integer" if dtype.kind == "i" else "number"

    return json_array([rows, [(str(name), kind(dtype)) for name, dtype in frame.dtypes.items()]])


def frame_from_arrays(arrays: Arrays) -> pd.DataFrame:
    """It shares the arrays' memory."""
    rows, layout = json.loads(arrays[LAYOUT].tobytes())
    columns = {}
    for place, (name, kind) in enumerate(layout):
        values, gaps = arrays[str(place)], arrays.get(f"{place}{_GAPS}")
        # The first version of the dataset file has integers as floats, without gaps beside them.
        columns[name] = typed(kind, values) if gaps is None else IntegerArray(values, gaps)
    return pd.DataFrame(columns, index=pd.RangeIndex(rows), copy=False)


def typed(kind: str | list[str] | tuple[str, ...], values: NDArray[Any]) -> Any:
    """A column from numbers (NaN for missing) or, if `kind` lists levels, their places (-1)."""
    if not isinstance(kind, str):
        return pd.Categorical.from_codes(values, pd.Index(kind))
    if kind == "integer":
        gaps = np.isnan(values)
        return IntegerArray(np.where(gaps, 0, values).astype(np.int64), gaps)
    return values


def remade(values: Any, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Any:
    """A frame's column with `change` applied to each array that it is made of."""
    if isinstance(values, pd.Categorical):
        return pd.Categorical.from_codes(change(values.codes), dtype=values.dtype)
    if isinstance(values, IntegerArray):
        return IntegerArray(change(values.to_numpy(np.int64, na_value=0)), change(values.isna()))
    return change(np.asarray(values))


def frame_to_bytes(frame: pd.DataFrame) -> bytes:
    return safetensors.numpy.save(frame_to_arrays(frame))


def frame_from_bytes(buffer: bytes | bytearray | memoryview) -> pd.DataFrame:
    """It shares the memory of a buffer that can be written to."""
    view = memoryview(buffer)
    return frame_from_arrays(viewed_arrays(memoryview(bytearray(view)) if view.readonly else view))
