"""Sets of numbers as sorted arrays. `np.unique` and `np.isin` take several times their memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.scratch import by_batch, chosen_rows


def firsts(ordered: NDArray[Any]) -> NDArray[np.bool_]:
    """Where each run of equal values starts."""
    starts = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


def count_distinct(values: NDArray[Any]) -> int:
    return int(np.count_nonzero(firsts(np.sort(values))))


def distinct(*arrays: NDArray[Any]) -> NDArray[Any]:
    """All their values once, in rising order."""
    ordered = np.concatenate(arrays)
    ordered.sort()
    return chosen_rows(ordered, firsts(ordered))


def is_among(values: NDArray[Any], ordered: NDArray[Any]) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return by_batch(
        lambda part: ordered.take(ordered.searchsorted(part), mode="clip") == part, values
    )


def numbered(values: NDArray[Any]) -> NDArray[np.int64]:
    """Each value's place among the distinct ones, in rising order."""
    order = np.argsort(values)
    places = firsts(values[order]).astype(np.int64)
    places[:1] = 0
    numbers = np.empty(len(values), np.int64)
    numbers[order] = np.cumsum(places, out=places)
    return numbers
