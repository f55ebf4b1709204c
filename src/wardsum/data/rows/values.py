"""One column of a site's rows, read as a study defines it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.schema import Column
from wardsum.data.schema.condition import ORDERINGS, Comparison, Junction

if TYPE_CHECKING:
    import pandas as pd


def numbers(column: Column, frame: "pd.DataFrame") -> NDArray[np.float64]:
    """NaN where missing."""
    return frame[column.name].to_numpy(dtype=np.float64, na_value=np.nan)


def level_places(column: Column, frame: "pd.DataFrame") -> NDArray[np.int64]:
    """-1 where missing. By name, since a site may list fewer levels, or in another order."""
    places = {level: place for place, level in enumerate(column.levels)}
    found = _by_level(frame[column.name], lambda level: places.get(level, -1), -1)
    return np.asarray(found, dtype=np.int64)


def holds(condition: Comparison | Junction, frame: "pd.DataFrame") -> NDArray[np.bool_]:
    if isinstance(condition, Junction):
        combine = np.logical_and if condition.operator == "and" else np.logical_or
        return np.asarray(combine.reduce([holds(part, frame) for part in condition.parts]))
    values, sign = frame[condition.column], condition.operator
    if values.dtype == "category":
        return np.asarray(_by_level(values, condition.accepts_level, sign == "is missing"))
    found = values.to_numpy(dtype=np.float64, na_value=np.nan)
    if sign in ORDERINGS:
        return np.asarray(ORDERINGS[sign](found, condition.values[0]))
    if sign == "is missing":
        return np.isnan(found)
    named = np.isin(found, np.array(condition.values, dtype=np.float64))
    return named if sign in ("==", "in") else ~named & ~np.isnan(found)


def _by_level(values: "pd.Series[Any]", of_level: Callable[[str], Any], missing: Any) -> Any:
    return np.array([*map(of_level, values.cat.categories), missing])[values.cat.codes.to_numpy()]
