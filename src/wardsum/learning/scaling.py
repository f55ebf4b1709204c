"""Federated scaling: sums that sites release, and the centre and scale that follow from them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_ROWS_AT_ONCE = 1 << 14
_LARGEST_SCORE = 10


@dataclass(frozen=True)
class Moments:
    """For inputs in [-1, 1]: their sums, and if `full` also squares, counts and class counts.

    Under heavy noise only the sums are worth their cost.
    """

    inputs: int
    classes: int
    full: bool

    @property
    def size(self) -> int:
        return 3 * self.inputs + self.classes if self.full else self.inputs

    def sensitivity(self, norm: int) -> float:
        """The most that rows of total weight 1 add."""
        cells = 3 * self.inputs + 1 if self.full else self.inputs
        return cells if norm == 1 else math.sqrt(cells)

    def count(self, x: NDArray[np.float32], labels: Integers, weights: Integers) -> Integers:
        total = np.zeros(self.size, np.int64)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            cells = values = np.nan_to_num(x[rows].astype(np.float64)).clip(-1, 1)
            if self.full:
                classes = labels[rows, None] == np.arange(self.classes)
                cells = np.hstack([values, values**2, ~np.isnan(x[rows]), classes])
            # The cast truncates toward zero, so rounding adds nothing to the sensitivity.
            total += (cells * weights[rows, None]).astype(np.int64).sum(axis=0)
        return total

    def centre_and_scale(
        self, sums: Floats, declared: float, noise: float, usual_scale: Floats
    ) -> tuple[Floats, Floats]:
        """`noise` is the standard deviation on each sum; what it hides comes from `usual_scale`."""
        if not self.full:
            mean = sums / declared
            signal = max(float(np.mean(mean**2)) - (noise / declared) ** 2, 0)
            trust = signal / (signal + (noise / declared) ** 2) if noise else 1
            return (trust * mean).clip(-1, 1), usual_scale
        first, second, counts = sums[: 3 * self.inputs].reshape(3, -1)
        counts = counts.clip(max(1, noise))
        mean = (first / counts).clip(-1, 1)
        variance = (second / counts - mean**2).clip(3 * noise / counts, 1)
        return mean, np.where(variance > 1e-7, np.sqrt(variance), 1)

    def balanced_weights(self, sums: Floats) -> Floats:
        counts = sums[3 * self.inputs :].clip(1)
        weights: Floats = counts.mean() / counts
        return weights


def standardise(
    x: NDArray[np.float32], centre: NDArray[np.float32], scale: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Row by row. A missing value becomes the centre, and a far outlier is pulled in."""
    with np.errstate(all="ignore"):
        scores: NDArray[np.float32] = np.nan_to_num((x - centre) / scale, copy=False)
    return scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE, out=scores)
