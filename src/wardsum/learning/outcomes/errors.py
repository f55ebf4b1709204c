"""How far a predicted number is from the true one, as sums that sites can add up."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics, figure
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.methods.wide_sums import DIGITS, from_digits, to_digits
from wardsum.learning.outcomes.knots import ERRORS, VALUES
from wardsum.learning.outcomes.scorer import (
    ROUNDING,
    Scorer,
    in_batches,
    three_digits,
    weighty_share,
    weighty_share_of_spread,
)
from wardsum.learning.tensors import Floats, Integers

# In widths of the bounds. The fourth powers of anything larger could not be summed.
_FARTHEST = 2.0**50
_FINEST = 2.0**-230  # More than sites drop of a sum.
# With noise, there are no figures for fewer patients than this many times the noise on a sum.
_NOISE_MARGIN = 3


class NumberMetrics(Metrics):
    titles = {"r2": "R²", "rmse": "RMSE", "mae": "MAE"}

    kind: Literal["number"] = "number"
    r2: float | None = None
    rmse: float | None = None
    mae: float | None = None

    def text(self, name: str) -> str:
        if name == "r2" or (value := getattr(self, name)) is None:
            return super().text(name)
        return f"{'≈ ' if name in self.rough else ''}{figure(value)}"


@dataclass(frozen=True)
class Errors(Scorer):
    """Exact sums of the first, second and fourth powers of errors, and of the outcome's first four.

    The fourth powers tell when one patient makes up most of a sum of squares.
    """

    low: float
    high: float

    @property
    def size(self) -> int:
        return 1 + 7 * DIGITS

    def sensitivity(self, norm: int) -> float:
        return math.inf

    @in_batches
    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        true, predicted = self._scaled(y), self._scaled(outputs[:, 0])
        errors = np.abs(predicted - true)
        terms = np.stack([errors, errors**2, errors**4, true, true**2, true**3, true**4])
        return np.append(weights.sum(), to_digits((terms * (weights / EXACT_UNIT)).sum(axis=1)))

    def _scaled(self, values: NDArray[Any]) -> Floats:
        """From the allowed value nearest to zero, so that wide bounds cost no digits."""
        origin = min(max(self.low, 0), self.high)
        with np.errstate(over="ignore"):
            scaled = (values.astype(np.float64) - origin) / (self.high - self.low)
        return np.asarray(np.nan_to_num(scaled, nan=_FARTHEST).clip(-_FARTHEST, _FARTHEST))

    def metrics(self, sums: Floats) -> NumberMetrics:
        if not (rows := sums[0]):
            return NumberMetrics(rows=0, sums=tuple(sums.tolist()))
        absolute, squared, _, mean, second, *_ = from_digits(sums[1:]) / rows
        variance, width = second - mean * mean, self.high - self.low
        return NumberMetrics(
            rows=rows,
            sums=tuple(sums.tolist()),
            r2=1 - squared / variance if variance > ROUNDING * second else None,
            rmse=math.sqrt(max(squared, 0)) * width,
            mae=absolute * width,
        )

    def disclose(self, sums: Floats, patients: Floats, least: int) -> NumberMetrics:
        """A figure is withheld if one patient makes up most of it, and has one digit if few do."""
        whole = self.metrics(sums)
        figures: dict[str, Any] = {k: three_digits(v) for k, v in whole.figures().items()}
        weighty = {k: share * patients[0] for k, share in self._weighty_shares(sums).items()}
        rough = tuple(name for name, count in weighty.items() if count < least)
        for name in rough:
            shown = figures[name] is not None and weighty[name] >= 2
            figures[name] = float(f"{figures[name]:.1g}") if shown else None
        return NumberMetrics(rows=whole.rows, rough=rough, **figures)

    def _weighty_shares(self, sums: Floats) -> dict[str, float]:
        absolute, squared, fourth, *outcome = from_digits(sums[1:]) / max(sums[0], 1)
        errors = weighty_share(squared, fourth + _FINEST)
        return {
            "r2": min(errors, weighty_share_of_spread(np.array(outcome), _FINEST)),
            "rmse": errors,
            "mae": weighty_share(absolute, squared + _FINEST),
        }


@dataclass(frozen=True)
class BoundedErrors(Scorer):
    """For noise: histograms of the error's size and of the outcome, within the bounds."""

    low: float
    high: float

    @property
    def size(self) -> int:
        return ERRORS.size + VALUES.size

    def sensitivity(self, norm: int) -> float:
        return float(2 ** (1 / norm))

    @in_batches
    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        true, predicted = self._scaled(y), self._scaled(outputs[:, 0])
        errors = ERRORS.count(np.abs(predicted - true), weights)
        return np.append(errors, VALUES.count(true, weights))

    def _scaled(self, values: NDArray[Any]) -> Floats:
        within = np.nan_to_num(values.astype(np.float64), nan=self.high).clip(self.low, self.high)
        return np.asarray((within - self.low) / (self.high - self.low))

    def metrics(self, sums: Floats) -> NumberMetrics:
        return self.estimate(sums, 0)

    def estimate(self, sums: Floats, noise: float) -> NumberMetrics:
        rows, absolute, squared = ERRORS.powers(sums[: ERRORS.size], noise)
        count, first, second = VALUES.powers(sums[ERRORS.size :], noise)
        if min(rows, count) <= _NOISE_MARGIN * noise:
            return NumberMetrics(rows=rows)
        variance, width = (second - first * first / count) / count, self.high - self.low
        return NumberMetrics(
            rows=rows,
            r2=1 - squared / rows / variance if variance > 0 else None,
            rmse=math.sqrt(squared / rows) * width,
            mae=absolute / rows * width,
        )
