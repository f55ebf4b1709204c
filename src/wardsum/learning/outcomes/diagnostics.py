"""Curves and intervals from an evaluation's counts."""

from dataclasses import dataclass

import numpy as np

from wardsum.learning.outcomes.histograms import area, merged, merging
from wardsum.learning.outcomes.tally import ClassMetrics
from wardsum.learning.tensors import Floats

Curve = tuple[list[float], list[float]]

_DRAWS, _NORMAL = 4000, 1.959964
_CALIBRATION_GROUPS, _SMOOTH_POINTS = 10, 60
# The share of the rows that each point of the smooth calibration curve leans on, as in loess.
_SPAN = 0.75
_THRESHOLDS = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float = np.nan
    high: float = np.nan

    def __str__(self) -> str:
        if np.isnan(self.value):
            return "-"
        interval = "" if np.isnan(self.low) else f" ({self.low:.3f} to {self.high:.3f})"
        return f"{self.value:.3f}{interval}"


@dataclass(frozen=True)
class Diagnosis:
    """One class against the rest. `noise` is the standard deviation on each count."""

    metrics: ClassMetrics
    outcome: int
    noise: float = 0

    def estimates(self) -> dict[str, Estimate]:
        """95% intervals, from draws of the counts under a Jeffreys prior, with the noise added."""
        confusion, own = np.array(self.metrics.confusion, float), self.outcome
        hits, predicted = confusion[own, own], confusion[:, own].sum()
        sizes = np.array(self.metrics.class_rows, float)
        actual, rows = sizes[own], np.nan_to_num(sizes.sum(), nan=self.metrics.rows)
        cells = np.array([hits, actual - hits, predicted - hits, rows - actual - predicted + hits])
        others, noise = len(confusion) - 1, (self.metrics.noises or [self.noise])[-1]
        drawn = _redrawn(np.nan_to_num(cells), noise * np.sqrt([1, others, others, others**2]), 0.5)
        with np.errstate(invalid="ignore", divide="ignore"):
            values, draws = _rates(cells.clip(0)), _rates(drawn.T)
            rates = {name: _estimate(float(values[name]), draws[name]) for name in values}
            return rates | {"AUC": self.area()}

    def area(self) -> Estimate:
        if not self.metrics.areas:
            histograms, scored = self._histograms, len(self.metrics.histograms)
            drawn = _redrawn(histograms, self.noise * scored, 0.5 / histograms.shape[1])
            return _estimate(float(area(*histograms)), area(drawn[:, 0], drawn[:, 1]))
        auc, error = np.array(self.metrics.areas[self._place], float)
        return Estimate(auc, *np.clip([auc - _NORMAL * error, auc + _NORMAL * error], 0, 1))

    @property
    def has_curves(self) -> bool:
        return bool(self.metrics.histograms) and self._bins[0].shape[1] > 1

    def roc(self) -> Curve:
        alarms, hits = self._above
        return (alarms / max(alarms[-1], 1e-9)).tolist(), (hits / max(hits[-1], 1e-9)).tolist()

    def precision_recall(self) -> Curve:
        alarms, hits = self._above[:, 1:]
        return (hits / hits.max(initial=1e-9)).tolist(), (hits / (hits + alarms)).tolist()

    def calibration(self) -> Curve:
        """The mean predicted probability and the observed share, in about ten equal groups."""
        histogram, risks = self._bins
        rows = histogram.sum(axis=0)
        starts = merging(rows[None], 0.9 * rows.sum() / _CALIBRATION_GROUPS)
        predicted, observed = merged(np.stack([rows * risks, histogram[1]]), starts)
        sizes = merged(rows, starts)
        return (predicted / sizes).tolist(), (observed / sizes).tolist()

    def smooth_calibration(self) -> Curve:
        """A local straight line through the bins, with tricube weights."""
        histogram, risks = self._bins
        rows = histogram.sum(axis=0)
        ends = np.interp([0.01, 0.99], (rows.cumsum() - rows / 2) / rows.sum(), risks)
        points, observed = np.linspace(ends[0], ends[1], _SMOOTH_POINTS), []
        for point in points:
            distances = np.abs(risks - point)
            order = np.argsort(distances)
            within = np.interp(_SPAN * rows.sum(), rows[order].cumsum(), distances[order])
            reach = max(within, 1.5 * distances[order[min(2, len(order) - 1)]], 1e-9)
            weights = np.sqrt(rows * (1 - (distances / reach).clip(max=1) ** 3) ** 3)
            line = np.column_stack([weights, weights * (risks - point)])
            observed.append(np.linalg.lstsq(line, weights * histogram[1] / rows)[0][0])
        return points.tolist(), np.clip(observed, 0, 1).tolist()

    def decision_curves(self) -> dict[str, Curve]:
        """Net benefit (Vickers and Elkin, 2006). A bin is treated if its risk is high enough."""
        (rest, own), risks = self._bins
        odds, treated = _THRESHOLDS / (1 - _THRESHOLDS), risks >= _THRESHOLDS[:, None]
        benefits = {
            "The model": treated @ own - odds * (treated @ rest),
            "Treat all": own.sum() - odds * rest.sum(),
            "Treat none": 0 * odds,
        }
        rows = rest.sum() + own.sum()
        return {k: (_THRESHOLDS.tolist(), (v / rows).tolist()) for k, v in benefits.items()}

    @property
    def _place(self) -> int:
        return self.outcome if len(self.metrics.confusion) > 2 else 0

    @property
    def _histograms(self) -> Floats:
        return np.array(self.metrics.histograms[self._place])

    @property
    def _bins(self) -> tuple[Floats, Floats]:
        """The histogram and the risks of the bins that hold any rows."""
        filled = self._histograms.any(axis=0)
        return self._histograms[:, filled], np.array(self.metrics.risks[self._place])[filled]

    @property
    def _above(self) -> Floats:
        """The other rows and the class's own that score above each threshold, the highest first."""
        return np.pad(self._bins[0][:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))


def accuracy(metrics: ClassMetrics, noise: float) -> Estimate:
    """`noise` is the standard deviation on the number right, and on the number wrong."""
    share = np.nan if metrics.accuracy is None else metrics.accuracy
    counts = metrics.rows * np.nan_to_num([share, 1 - share])
    drawn = _redrawn(counts, noise, 0.5)
    return _estimate(share, drawn[:, 0] / drawn.sum(axis=1))


def _rates(cells: Floats) -> dict[str, Floats]:
    hits, misses, alarms, rejections = cells
    return {
        "Sensitivity": hits / (hits + misses),
        "Specificity": rejections / (rejections + alarms),
        "F1": 2 * hits / (2 * hits + misses + alarms),
        "Positive predictive value": hits / (hits + alarms),
        "Negative predictive value": rejections / (rejections + misses),
    }


def _redrawn(counts: Floats, noise: Floats | float, prior: float) -> Floats:
    random, shape = np.random.default_rng(0), (_DRAWS, *counts.shape)
    noised = counts + noise * random.standard_normal(shape)
    return np.asarray(random.gamma(noised.clip(0) + prior))


def _estimate(value: float, draws: Floats) -> Estimate:
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return Estimate(value, min(low, value), max(high, value))
