"""An evaluation's figures as a line of numbers: the rows, then each figure, NaN where withheld."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from wardsum.learning.findings import Metrics
from wardsum.learning.outcomes.scorer import rounded
from wardsum.learning.tensors import Floats


def line_of(metrics: Metrics, exact_only: bool = False) -> Floats:
    figures = metrics.figures() | dict.fromkeys(metrics.rough if exact_only else ())
    return np.array([metrics.rows, *figures.values()], float)


def headline_only(line: Floats, headline: int, least: int) -> Floats:
    """For a point of the learning curve. Finer points would differ by single patients."""
    point = np.full_like(line, np.nan)
    point[0], finest = line[0], max(0.01, max(least - 1, 0) / max(line[0], 1))
    for place, value in enumerate(line[1 : 1 + headline], 1):
        if not np.isnan(value):
            size = 1 if 0.1 <= abs(value) <= 1 or not value else _power_above(abs(value))
            point[place] = rounded(value, min(finest, 1) * size, down=True)
    return point


def _power_above(value: float) -> float:
    return float(10 ** math.ceil(math.log10(value)))


def protected_parts(
    sizes: Sequence[float], showable: int, line: Callable[[frozenset[int]], Floats]
) -> Floats:
    """A line for each of the first `showable` parts of a whole whose own figures are known.

    `line` gives what may be shown of some parts together. Whatever is not shown follows by
    subtraction, so it must be fit to show too: if it is not, the smallest part joins it.
    """
    line = cache(line)
    lines = np.array([line(frozenset([part])) for part in range(showable)])
    for place, figure in enumerate(lines.T):
        figure[np.isnan(lines[:, 0])] = np.nan
        while shown := np.flatnonzero(~np.isnan(figure)).tolist():
            rest = frozenset(range(len(sizes))) - {*shown}
            if not rest or not np.isnan(line(rest)[place]):
                break
            figure[min(shown, key=sizes.__getitem__)] = np.nan
    return lines
