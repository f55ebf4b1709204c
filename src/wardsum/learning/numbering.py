"""Telling equal values apart from the rest, in less memory and time than `np.unique` takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.tensors import Flags, Integers


def firsts(ordered: NDArray[Any]) -> Flags:
    """Where each run of equal values starts."""
    starts = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


def count_distinct(values: NDArray[Any]) -> int:
    return int(np.count_nonzero(firsts(np.sort(values))))


def numbered(values: NDArray[Any]) -> Integers:
    """Each value's place among the distinct ones, in rising order."""
    order = np.argsort(values)
    places = firsts(values[order]).astype(np.int64)
    places[:1] = 0
    numbers = np.empty(len(values), np.int64)
    numbers[order] = np.cumsum(places, out=places)
    return numbers
