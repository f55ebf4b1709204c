"""A frame as plain arrays: nothing is pickled, and reading starts no thread."""

import json
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


def json_array(content: object) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(content).encode(), dtype=np.uint8)


def frame_to_arrays(frame: pd.DataFrame) -> Arrays:
    """Values only: the index, which would tell each row's place in the dataset, stays behind."""
    arrays: Arrays = {}
    layout: list[tuple[str, str | list[str]]] = []
    for place, (name, column) in enumerate(frame.items()):
        if isinstance(column.array, pd.Categorical):
            layout.append((str(name), column.array.categories.tolist()))
            values = column.array.codes
        else:
            layout.append((str(name), "integer" if column.dtype.kind == "i" else "number"))
            values = column.to_numpy(dtype=np.float64, na_value=np.nan)
        arrays[str(place)] = np.ascontiguousarray(values)
    return arrays | {"layout": json_array([len(frame), layout])}


def frame_from_arrays(arrays: Arrays) -> pd.DataFrame:
    rows, layout = json.loads(arrays["layout"].tobytes())
    columns = {name: typed(kind, arrays[str(place)]) for place, (name, kind) in enumerate(layout)}
    return pd.DataFrame(columns, index=pd.RangeIndex(rows))


def typed(kind: str | list[str] | tuple[str, ...], values: NDArray[Any]) -> Any:
    """A column from numbers (NaN for missing) or, if `kind` lists levels, their places (-1)."""
    if not isinstance(kind, str):
        return pd.Categorical.from_codes(values, pd.Index(kind))
    if kind == "integer":
        gaps = np.isnan(values)
        return pd.arrays.IntegerArray(np.where(gaps, 0, values).astype(np.int64), gaps)
    return values


def frame_to_bytes(frame: pd.DataFrame) -> bytes:
    return safetensors.numpy.save(frame_to_arrays(frame))


def frame_from_bytes(buffer: bytes | bytearray | memoryview) -> pd.DataFrame:
    return frame_from_arrays(safetensors.numpy.load(bytes(buffer)))
