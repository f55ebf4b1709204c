"""The mean and spread of values from 0 to 1, from sums that get noise.

Most of a declared range is often empty. A sum of squares over all of it would drown in its noise,
while a histogram's empty bins can be left out. A row is shared between its two nearest knots.
"""

import math
from dataclasses import dataclass

import numpy as np

from wardsum.learning.tensors import Floats, Integers

# A knot counts as occupied where it holds this many times its noise.
_MARGIN = 2


@dataclass(frozen=True)
class Knots:
    """They are closer together near zero, as errors, costs and stays are."""

    size: int
    power: int

    @property
    def _places(self) -> Floats:
        return np.asarray(np.arange(self.size) ** self.power / (self.size - 1) ** self.power)

    def count(self, values: Floats, weights: Integers) -> Integers:
        """A row adds its weight in all."""
        places = self._places
        below = np.searchsorted(places[1:-1], values)
        upper = ((values - places[below]) / np.diff(places)[below] * weights).astype(np.int64)
        sums = np.zeros(self.size, np.int64)
        np.add.at(sums, np.append(below, below + 1), np.append(weights - upper, upper))
        return sums

    def powers(self, counts: Floats, noise: float) -> Floats:
        """The sums of the values' powers 0, 1 and 2."""
        places, gaps = self._places, np.pad(np.diff(self._places), 1)
        # Sharing a value between two knots adds a sixth of their distance squared, on average.
        added = (gaps[:-1] * gaps[:-1] + gaps[1:] * gaps[1:]) / 12
        terms = np.stack([np.ones(self.size), places, places * places - added])
        return np.asarray((terms * _occupied(counts, noise)).cumsum(axis=1)[:, -1].clip(0))

    def moments(self, counts: Floats, noise: float) -> tuple[float, float]:
        """The mean, and a spread that is never much narrower than the knots can tell."""
        rows, first, second = self.powers(counts, noise)
        mean, square = min(first / max(rows, 1), 1), second / max(rows, 1)
        return mean, math.sqrt(min(max(square - mean * mean, mean / self.size**2), 0.25) or 0.25)


ERRORS, VALUES = Knots(21, 3), Knots(25, 2)


def _occupied(counts: Floats, noise: float) -> Floats:
    """Only the run of knots that stand out from the noise, and one more on each side."""
    fullest, excess = int(counts.argmax()), counts - _MARGIN * noise
    first = max(fullest - int(excess[fullest::-1].cumsum().argmax()) - 1, 0)
    last = min(fullest + int(excess[fullest:].cumsum().argmax()) + 1, len(counts) - 1)
    return np.pad(counts[first : last + 1], (first, len(counts) - last - 1))
