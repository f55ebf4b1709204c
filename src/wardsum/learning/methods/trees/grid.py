"""Where a column may be split. All of it follows from the public schema."""

import math
from decimal import Decimal

import numpy as np

from wardsum.data.schema import Column
from wardsum.learning.tensors import Floats

# Bin 0 of every column holds its missing values.
MISSING = 0


def whole_values(column: Column, most: int) -> range:
    """An integer column's values, if there are so few that each can have its own bin."""
    if column.kind != "integer" or not column.bounds:
        return range(0)
    low, high = math.ceil(column.bounds[0]), math.floor(column.bounds[1])
    return range(low, high + 1) if high - low < most else range(0)


def width(column: Column, bins: int) -> int:
    """How many bins it has, the missing one included."""
    return 1 + (len(column.levels) or len(whole_values(column, bins)) or bins)


def grid(column: Column, steps: int, scales: int) -> Floats:
    """Round numbers: up to `steps` across the bounds, and as many again ever nearer to zero.

    A value that equals one of them lies above it.
    """
    assert column.bounds
    low, high = (Decimal(repr(bound)) for bound in column.bounds)
    origin, points = min(max(low, Decimal(0)), high), set[float]()
    for scale in range(scales):
        first, last = (origin + (bound - origin) / 10**scale for bound in (low, high))
        step = _round_step(max((last - first) / steps, Decimal(column.kind == "integer")))
        places = range(math.ceil(first / step), math.floor(last / step) + 1)
        points |= {float(place * step) for place in places if place * step > low}
    return np.array(sorted(points))


def digits(points: Floats) -> Floats:
    """How many significant digits each has. A last 5 counts as half."""
    texts = [f"{point:.12e}".partition("e")[0].strip("-0.").replace(".", "") for point in points]
    return np.array([len(text) - text.endswith("5") / 2 for text in texts])


def _round_step(least: Decimal) -> Decimal:
    power = Decimal(10) ** least.adjusted()
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
