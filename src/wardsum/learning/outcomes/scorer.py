"""An evaluation as sums that sites can add up, and what may be shown of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics
from wardsum.learning.methods.limits import blocks
from wardsum.learning.tensors import Flags, Floats, Integers

# Of a sum of powers, the share that rounding may leave when the mean's part is taken off.
ROUNDING = 1e-13
_STEPS = (1, 2, 2.5, 5, 10)

S = TypeVar("S")
Count = Callable[[S, NDArray[Any], NDArray[Any], Integers], Integers]


def in_batches(count: Count[S]) -> Count[S]:
    """For a `count` to which each row adds alone, so that its memory does not follow the rows."""

    @wraps(count)
    def summed(self: S, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        each = blocks(len(y) or 1, math.prod(outputs.shape[1:]))
        return np.asarray(sum(count(self, outputs[rows], y[rows], weights[rows]) for rows in each))

    return summed


class Scorer(ABC):
    """Sums over rows, to each of which a row adds at most its weight."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def sensitivity(self, norm: int) -> float:
        """The most that rows of total weight 1 add."""

    @abstractmethod
    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        """`outputs` come from submitted code, so they may hold anything."""

    @abstractmethod
    def metrics(self, sums: Floats) -> Metrics:
        """All that exact sums tell, for whoever holds the rows."""

    @property
    def details(self) -> Mapping[str, tuple[int, ...]]:
        """Fields of its metrics that leave with the figures, such as a curve, and their shapes.

        Each is a nested list of that shape, in which None is withheld, or else is empty. Every
        other field that is no figure needs a default.
        """
        return {}

    def disclose(self, sums: Floats, patients: Floats, least: int) -> Metrics:
        """What may leave without noise: nothing in it rests on fewer than `least` patients.

        `patients` are the same sums, with each patient's rows together weighing 1. The caller has
        checked that the rows as a whole are enough. The default suits means over all of them.
        """
        whole = self.metrics(sums)
        figures = {name: three_digits(value) for name, value in whole.figures().items()}
        return type(whole)(kind=whole.kind, rows=whole.rows, **figures)  # type: ignore[arg-type]

    def estimate(self, sums: Floats, noise: float) -> Metrics:
        """From sums that each carry noise of this standard deviation."""
        return self.metrics(sums)


def enough(patients: Floats, least: Floats | float) -> Flags:
    """Shares of patients that add up to more than `least` - 1 belong to at least `least`."""
    return patients > least - 0.5


def weighty_share(squares: float, fourths: float) -> float:
    """The share of its terms that matter in a mean of squares: n equal ones give (Σx)² = n Σx²."""
    return squares * squares / fourths if squares > 0 else math.inf


def weighty_share_of_spread(powers: Floats, finest: float) -> float:
    """The same of a variance, from the means of four powers, which were cut to steps of `finest`.

    What rounding leaves open counts against it, so no offset or scale can hide an outlier.
    """
    variance, tails = about_the_mean(powers)
    return float(variance**2 / (tails + ROUNDING * powers[3] + finest))


def about_the_mean(powers: Floats) -> tuple[float, float]:
    """The second and the fourth moment, from the means of four powers."""
    mean, second, third, fourth = powers
    tails = fourth - mean * (4 * third - mean * (6 * second - 3 * mean * mean))
    return max(second - mean * mean, 0), tails


def three_digits(value: float | None) -> float | None:
    """Many digits of one sum can spell out each of its terms."""
    return None if value is None else float(f"{value:.3g}")


def rounded(value: float, finest: float, down: bool = False) -> float:
    """To a round step of at least `finest`."""
    power = 10.0 ** math.floor(math.log10(finest))
    step = next(step * power for step in _STEPS if step * power >= finest * (1 - 1e-9))
    steps = math.floor(value / step + 1e-9) if down else round(value / step)
    return float(f"{steps * step:.12g}")
