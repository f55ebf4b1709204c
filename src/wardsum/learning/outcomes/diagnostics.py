"""Curves and intervals from an evaluation's counts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.outcomes.tally import ClassMetrics, Tally, area

Floats = NDArray[np.float64]
Curve = tuple[list[float], list[float]]

_DRAWS = 4000
_CALIBRATION_GROUPS = 10


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return (
            "-" if np.isnan(self.value) else f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"
        )


@dataclass(frozen=True)
class Diagnosis:
    """One class against the rest. `noise` is the standard deviation on each count."""

    metrics: ClassMetrics
    outcome: int
    noise: float = 0

    def estimates(self) -> dict[str, Estimate]:
        """95% intervals, from draws of the counts under a Jeffreys prior, with the noise added."""
        confusion, own = np.array(self.metrics.confusion), self.outcome
        hits, actual, predicted = confusion[own, own], confusion[own].sum(), confusion[:, own].sum()
        cells = np.array(
            [hits, actual - hits, predicted - hits, confusion.sum() - actual - predicted + hits]
        )
        others = len(confusion) - 1
        drawn = _redrawn(cells, self.noise * np.sqrt([1, others, others, others**2]), 0.5)
        histograms, scored = self._histograms, len(self.metrics.histograms)
        redrawn = _redrawn(histograms, self.noise * scored, 0.5 / histograms.shape[1])
        with np.errstate(invalid="ignore", divide="ignore"):
            values = _rates(cells) | {"AUC": area(*histograms)}
            draws = _rates(drawn.T) | {"AUC": area(redrawn[:, 0], redrawn[:, 1])}
        return {name: _estimate(float(values[name]), draws[name]) for name in values}

    def roc(self) -> Curve:
        alarms, hits = self._above
        return (alarms / max(alarms[-1], 1e-9)).tolist(), (hits / max(hits[-1], 1e-9)).tolist()

    def precision_recall(self) -> Curve:
        alarms, hits = self._above[:, self._above.sum(axis=0) > 0]
        return (hits / hits.max(initial=1e-9)).tolist(), (hits / (hits + alarms)).tolist()

    def calibration(self) -> Curve:
        """The mean predicted probability, from the bins' midpoints, and the observed share."""
        rest, own = self._histograms
        edges = np.concatenate([[0], Tally(2, len(own)).edges, [1]])
        middles, rows = (edges[1:] + edges[:-1]) / 2, rest + own
        groups = (middles * _CALIBRATION_GROUPS).astype(int)
        total, predicted, observed = (np.bincount(groups, w) for w in (rows, rows * middles, own))
        filled = total >= 1
        return (predicted[filled] / total[filled]).tolist(), (
            observed[filled] / total[filled]
        ).tolist()

    @property
    def _histograms(self) -> Floats:
        return np.array(
            self.metrics.histograms[min(self.outcome, len(self.metrics.histograms) - 1)]
        )

    @property
    def _above(self) -> Floats:
        """The other rows and the class's own that score above each threshold, the highest first."""
        return np.pad(self._histograms[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))


def accuracy(metrics: ClassMetrics, noise: float) -> Estimate:
    share = np.nan if metrics.accuracy is None else metrics.accuracy
    drawn = _redrawn(metrics.rows * np.nan_to_num([share, 1 - share]), noise, 0.5)
    return _estimate(share, drawn[:, 0] / drawn.sum(axis=1))


def _rates(cells: Floats) -> dict[str, Floats]:
    hits, misses, alarms, rejections = cells
    return {
        "Sensitivity": hits / (hits + misses),
        "Specificity": rejections / (rejections + alarms),
        "F1": 2 * hits / (2 * hits + misses + alarms),
    }


def _redrawn(counts: Floats, noise: Floats | float, prior: float) -> Floats:
    random, shape = np.random.default_rng(0), (_DRAWS, *counts.shape)
    noised = counts + noise * random.standard_normal(shape)
    return np.asarray(random.gamma(noised.clip(0) + prior))


def _estimate(value: float, draws: Floats) -> Estimate:
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return Estimate(value, min(low, value), max(high, value))
