"""An evaluation of classes under noise: one set of sums, from which every figure is estimated.

Noise on each bin of a plain histogram adds up in every figure. So a patient adds to overlapping
sums, as in the matrix mechanism (Li and others, 2010): near scores add nearly the same vector. A
smooth function of the score, and a count on one side of the threshold, then carry little noise.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import listed_figures
from wardsum.learning.outcomes import histograms as scores
from wardsum.learning.outcomes.histograms import expit, merged, merging
from wardsum.learning.outcomes.scorer import in_batches
from wardsum.learning.outcomes.tally import CURVE_BINS, ClassMetrics, ClassScorer, rates
from wardsum.learning.tensors import Floats, Integers

_REACH, _BEND = 6, 2
# Two scores this far apart in log odds add vectors whose inner product has fallen to 1 / e.
_NEARNESS = 2
# The share of a vector's squared length that only says which side of the threshold it is on.
_SIDE_SHARE = 0.4
# How many times the noise on a count there must be: in a bin of a curve, in a class that has an
# AUC, and in both classes for a calibration slope, which noise flattens.
_CURVE_MARGIN, _CLASS_MARGIN, _SLOPE_MARGIN = 5, 2, 25


@dataclass(frozen=True)
class Sketch(ClassScorer):
    """With more than two classes it also counts right, wrong and the confusion matrix."""

    @cached_property
    def _edges(self) -> Floats:
        return self.edges_within(_REACH, _BEND)

    @cached_property
    def _middles(self) -> Floats:
        return (self._edges[1:] + self._edges[:-1]) / 2

    @cached_property
    def _above(self) -> Floats:
        return (np.arange(2 * self.half) >= self.half).astype(float)

    @cached_property
    def _vectors(self) -> Floats:
        """A column for each bin. Over all scored classes, a patient's vector has length 1."""
        near = np.exp(-np.abs(self._middles[:, None] - self._middles) / _NEARNESS)
        sides = _SIDE_SHARE if self.classes == 2 else 0
        products = (1 - sides) * near + sides * (self._above[:, None] == self._above)
        # Rounded toward zero, so that processors agree and no vector grows.
        vectors: Floats = np.linalg.cholesky(products / len(self.scored)).T
        return np.trunc(vectors * 2**16) / 2**16

    @property
    def _counts(self) -> int:
        return 2 + self.classes**2 if self.classes > 2 else 0

    @property
    def size(self) -> int:
        return self._counts + len(self.scored) * 4 * self.half

    def sensitivity(self, norm: int) -> float:
        own = len(self.scored) * (np.abs(self._vectors) ** norm).sum(axis=0).max()
        return float((own + (2 if self._counts else 0)) ** (1 / norm))

    @in_batches
    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        parts, bins = [], 2 * self.half
        if self._counts:
            matrix = self.confusion(outputs, y, weights)
            right = matrix[:: self.classes + 1].sum()
            parts += [np.array([right, matrix.sum() - right]), matrix]
        for scored, log_odds in zip(self.scored, self.log_odds(outputs), strict=True):
            cells = (y == scored) * bins + np.searchsorted(self._edges[1:-1], log_odds)
            # Each row is truncated toward zero by itself, so that it cannot move another's part.
            sizes, places = np.unique(weights, return_inverse=True)
            rows = np.bincount(places * 2 * bins + cells, minlength=len(sizes) * 2 * bins)
            each = (sizes[:, None, None] * self._vectors.T).astype(np.int64)
            parts.append(np.einsum("wcb,wbv->cv", rows.reshape(-1, 2, bins), each).ravel())
        return np.concatenate(parts)

    def metrics(self, sums: Floats) -> ClassMetrics:
        return self.estimate(sums, 0)

    def estimate(self, sums: Floats, noise: float) -> ClassMetrics:
        inverse = np.linalg.inv(self._vectors)
        histograms = sums[self._counts :].reshape(len(self.scored), 2, -1) @ inverse.T
        covariance = noise**2 * inverse @ inverse.T
        if self._counts:
            confusion, noises = self._matrix(sums), [noise, noise]
        else:
            confusion = merged(histograms[0], np.array([0, self.half]))
            # The two sides' noises pull against each other, which a share of them feels in full.
            cell = math.sqrt(self._above @ covariance @ (2 * self._above - 1))
            noises = [cell * math.sqrt(2), cell]
        confusion = _possible(confusion)
        figures, rows = rates(confusion), confusion.sum()
        areas = np.array([_area(histogram, covariance) for histogram in histograms])
        known = areas[~np.isnan(areas[:, 0]), 0]
        if len(known) == len(areas):
            each = [scores.risk_figures(histogram, self._middles) for histogram in histograms]
            briers = sum(own["brier"] or 0 for own in each)
            figures |= each[0] if self.classes == 2 else {"brier": min(briers, 2)}
        if confusion.sum(axis=1).min() < _SLOPE_MARGIN * noises[1]:
            figures |= {"calibration_slope": None, "calibration_intercept": None}
        if not self._counts:
            sides = zip(np.hsplit(histograms[0], 2), confusion.T, strict=True)
            histograms = np.hstack([list(map(_spread, *side)) for side in sides])[None]
        else:
            sizes = confusion.sum(axis=1)
            pairs = zip(histograms, np.column_stack([rows - sizes, sizes]), strict=True)
            histograms = np.array([list(map(_spread, *pair)) for pair in pairs])
        return ClassMetrics(
            rows=rows,
            auc=float(np.clip(known.mean(), 0, 1)) if len(known) else None,
            confusion=confusion.tolist(),
            class_rows=confusion.sum(axis=1).tolist(),
            areas=listed_figures(areas.clip(0, 1)),
            noises=noises,
            **self.curves([self._curve(own, noises[1]) for own in histograms]),
            **figures,
        )

    def _matrix(self, sums: Floats) -> Floats:
        """Least squares, since right and wrong are counted both apart and cell by cell."""
        matrix = sums[2 : self._counts].reshape(self.classes, -1).copy()
        diagonal = np.eye(self.classes, dtype=bool)
        for cells, total in (diagonal, sums[0]), (~diagonal, sums[1]):
            matrix[cells] += (total - matrix[cells].sum()) / (cells.sum() + 1)
        return matrix

    def _curve(self, histogram: Floats, noise: float) -> tuple[Floats, Floats]:
        rows = histogram.sum(axis=0)
        least = max(_CURVE_MARGIN * noise, rows.sum() / (CURVE_BINS - 2), 1)
        starts = merging(rows[None], least, self.half)[:CURVE_BINS]
        risks = merged(rows * expit(self._middles), starts) / merged(rows, starts).clip(1e-9)
        return merged(histogram, starts), risks


def _area(histogram: Floats, covariance: Floats) -> tuple[float, float]:
    """The AUC and its standard error, from unbiased counts that may be negative.

    The two lines have independent noise, so their product is unbiased. Dividing by their noisy
    sizes is not, which the delta method corrects. Richardson's extrapolation from bins twice as
    wide gives back what the ties within a bin lose. What the limits of 0 and 1 will cut off is
    added beforehand.
    """
    sizes, bins = histogram.sum(axis=1), histogram.shape[1]
    size_noise = math.sqrt(covariance.sum())
    if sizes.min() <= max(_CLASS_MARGIN * size_noise, 0.5):
        return math.nan, math.nan
    places = np.arange(bins)
    fine, wide = (np.sign(p - p[:, None]) / 2 + 0.5 for p in (places, places // 2))
    wins = fine + (fine - wide) / 3  # by the bin of another row, and of the class's own
    rest, own = histogram / sizes[:, None]
    auc = float(rest @ wins @ own)
    slopes = np.array([wins @ own - auc, rest @ wins - auc]) / sizes[:, None]
    auc += float((slopes @ covariance.sum(axis=1) / (sizes + size_noise**2 / sizes)).sum())
    noise = np.einsum("cb,bd,cd->", slopes, covariance, slopes)
    sampling = scores.area_error(min(max(auc, 0), 1), *sizes)
    error = math.sqrt(noise + sampling**2)
    return auc + _cut_off(1 - auc, noise) - _cut_off(auc, noise), error


def _cut_off(room: float, variance: float) -> float:
    """How much of a normal estimate is lost, on average, by keeping it within `room` of itself."""
    if not variance:
        return 0
    normal = NormalDist(0, math.sqrt(variance))
    return variance * normal.pdf(room) - room * normal.cdf(-room)


def _possible(confusion: Floats) -> Floats:
    """With no negative cell, and as nearly the same numbers right and wrong as can be."""
    diagonal, rows = np.eye(len(confusion), dtype=bool), max(confusion.sum(), 0)
    right = min(max(confusion.trace(), 0), rows)
    possible = np.zeros_like(confusion)
    for cells, total in (diagonal, right), (~diagonal, rows - right):
        descending = np.sort(confusion[cells])[::-1]
        shift = ((descending.cumsum() - total) / np.arange(1, cells.sum() + 1)).max()
        possible[cells] = (confusion[cells] - shift).clip(0)
    return possible


def _spread(counts: Floats, total: float) -> Floats:
    """Counts that are not negative and add up to `total`, with nearly the same running sum."""
    running = counts.cumsum()
    rising = (np.maximum.accumulate(running) + np.minimum.accumulate(running[::-1])[::-1]) / 2
    return np.asarray(np.diff(rising[:-1].clip(0, total), prepend=0, append=total))
