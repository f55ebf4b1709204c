"""The lines of Table 1: what each reads of a site's rows, and what may be shown of its sums."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column
from wardsum.learning.methods.statistics.columns import levels_of, places
from wardsum.learning.outcomes.scorer import (
    ROUNDING,
    about_the_mean,
    rounded,
    weighty_share_of_spread,
)
from wardsum.learning.task import Task
from wardsum.learning.tensors import Floats, Integers

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# The sum and squares of so short an integer would give away how many patients have each value.
_MOST_INTEGER_LEVELS = 6
_MOST_DECIMALS = 6
NOISE_MARGIN = 3
POWERS = 10
_FINEST_SUM = 2.0**-110


@dataclass(frozen=True)
class Levels:
    """Its cells: the patients at each level, then those missing. An outcome is never missing."""

    column: Column
    levels: tuple[str, ...]
    is_outcome: bool = False

    @property
    def width(self) -> int:
        return len(self.levels) + (0 if self.is_outcome else 1)

    def cells(self, rows: "Rows") -> Integers:
        return rows.y if self.is_outcome else places(self.column, self.levels, rows.frame)


@dataclass(frozen=True)
class Quantity:
    """Its cells: the patients known, then those missing. Sums are of `(value - centre) / scale`."""

    column: Column
    noised: bool
    # Derived, and without noise. Its bounds may then be far wider than its values.
    crafted: bool = False
    levels = ()
    width = 2

    @property
    def centre(self) -> float:
        """Without noise it is whole, so that it adds no decimals to the values."""
        assert self.column.bounds
        middle = sum(self.column.bounds) / 2
        return middle if self.noised else 0 if self.crafted else math.trunc(middle)

    @property
    def scale(self) -> float:
        assert self.column.bounds
        radius = max(self.column.bounds[1] - self.column.bounds[0], math.ulp(1)) / 2
        return radius if self.noised else 1 if self.crafted else 2.0 ** math.frexp(radius)[1]

    def cells(self, rows: "Rows") -> Integers:
        return np.isnan(numbers(self.column, rows.frame)).astype(np.int64)

    def read(self, rows: "Rows") -> Floats:
        """Noise needs a limit on each patient's part, so only then are the bounds applied."""
        values = (numbers(self.column, rows.frame) - self.centre) / self.scale
        return values.clip(-1, 1) if self.noised else values

    def powers(self, values: Floats, weights: Floats) -> Floats:
        """The sums of powers 0 to 4 of what it has read, about its centre and then about zero."""
        known = ~np.isnan(values)
        origins = values[known], values[known] + self.centre / self.scale
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array([(weights[known] * own**n).sum() for own in origins for n in range(5)])

    def is_dominated(self, powers: Floats) -> bool:
        """Whether one patient makes up most of the spread.

        Rounding leaves it open for values far from an origin. That counts only against a crafted
        number, whose offset the researcher chose.
        """
        patients, origins = powers[0], powers.reshape(2, -1)[:, 1:] / powers[0]
        if self.crafted:
            return bool(patients * weighty_share_of_spread(origins[0], _FINEST_SUM) < 2)
        variances, tails = np.transpose([about_the_mean(own) for own in origins])
        return bool((patients * variances**2 < 2 * (tails - ROUNDING * origins[:, 3])).any())

    def padded(self, moments: Floats, patients: float) -> Floats:
        """The count, sum and squares, as if a few more `patients` were known, with the same spread.

        A mean of whole numbers gives away how many it is of. So the new sums are rounded to the
        decimals of the true ones, and look the same whether a few values were missing or none.
        """
        known, first, second = moments * [1, self.scale, self.scale**2]
        if abs(patients - known) < 0.5:
            return moments
        variance = max(second - first**2 / known, 0) / max(known - 1, 1)
        padded, step = first * patients / known, 0.0
        for size in 10.0 ** -np.arange(_MOST_DECIMALS + 1):
            if size**2 <= 9 * variance and abs(first / size - round(first / size)) < 1e-5:
                padded, step = round(padded / size) * size, size
                break
        squares = variance * (patients - 1) + padded**2 / patients
        squares = round(squares / step**2) * step**2 if step else squares
        return np.array([patients, padded / self.scale, squares / self.scale**2])

    def mean_and_sd(self, moments: Floats, noise: float = 0) -> tuple[float, float]:
        """NaN where there are too few patients, or the noise would swamp it."""
        known, first, second = moments
        if known <= max(0.5, NOISE_MARGIN * noise):
            return math.nan, math.nan
        mean, variance = first / known, max(second / known - (first / known) ** 2, 0)
        if noise:
            mean, variance = min(max(mean, -1), 1), min(variance, 1)
        has_spread = known > 1.5 and (not noise or variance > NOISE_MARGIN * noise / known)
        spread = math.sqrt(variance * known / (known - 1)) if has_spread else math.nan
        return self.centre + self.scale * mean, self.scale * spread


def blurred(figures: Floats, patients: float) -> Floats:
    """A mean, SD and quartiles, to steps of the mean's standard error, which no patient outdoes."""
    error = figures[1] / math.sqrt(max(patients, 1))
    return np.array(
        [rounded(f, error) if error > 0 and np.isfinite(f) else np.nan for f in figures]
    )


def variables_of(task: Task, noised: bool) -> list[Levels | Quantity]:
    columns = [*task.features, *(() if task.classes else task.outcome.columns)]
    variables: list[Levels | Quantity] = [
        Levels(column, levels)
        if (levels := levels_of(column, _MOST_INTEGER_LEVELS))
        else Quantity(column, noised, column.name in task.formulas and not noised)
        for column in columns
    ]
    outcome = [Levels(task.outcome.column, task.classes, is_outcome=True)] if task.classes else []
    return [*variables, *outcome]
