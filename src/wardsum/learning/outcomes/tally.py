"""Evaluation as counts that can be summed across sites, and the figures that follow from them."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics
from wardsum.learning.tensors import Floats, Integers


class ClassMetrics(Metrics):
    titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC"}

    kind: Literal["classes"] = "classes"
    accuracy: float | None
    balanced_accuracy: float | None
    auc: float | None
    confusion: list[list[float]]
    # For each scored class, the other rows and then its own, by bin of predicted probability.
    histograms: list[list[list[float]]]


def probabilities(logits: NDArray[np.floating]) -> Floats:
    """Softmax that accepts any value, row by row."""
    finite = np.nan_to_num(logits.astype(np.float64), posinf=1e30, neginf=-1e30)
    odds: Floats = np.exp(finite - finite.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return odds


@dataclass(frozen=True)
class Tally:
    """Right and wrong, the confusion matrix, and one-against-the-rest score histograms.

    Right and wrong repeat the matrix, but under noise two cells are far more exact than its trace.
    """

    classes: int
    bins: int

    @property
    def _scored(self) -> range:
        return range(self.classes) if self.classes > 2 else range(1, 2)

    @property
    def size(self) -> int:
        return 2 + self.classes**2 + len(self._scored) * 2 * self.bins

    @property
    def edges(self) -> Floats:
        """The probabilities between bins, evenly spaced in log odds."""
        reach = min(8, self.bins / 2)
        return np.asarray(1 / (1 + np.exp(-np.linspace(-reach, reach, self.bins + 1)[1:-1])))

    def sensitivity(self, norm: int) -> float:
        """The most that rows of total weight 1 add."""
        return 3 if norm == 1 else math.sqrt(2 + 1 / len(self._scored))

    def count(self, logits: NDArray[np.floating], labels: Integers, weights: Integers) -> Integers:
        scores = probabilities(logits)
        predicted = scores.argmax(axis=1)
        counts = np.zeros(self.size, np.int64)
        np.add.at(counts, (predicted != labels).astype(np.int64), weights)
        np.add.at(counts, 2 + labels * self.classes + predicted, weights)
        histograms = counts[2 + self.classes**2 :].reshape(-1, 2 * self.bins)
        for histogram, scored in zip(histograms, self._scored, strict=True):
            cells = (labels == scored) * self.bins + np.searchsorted(self.edges, scores[:, scored])
            np.add.at(histogram, cells, weights // len(self._scored))
        return counts

    def metrics(self, counts: Floats) -> ClassMetrics:
        (right, wrong), cells = np.split(counts.clip(0), [2])
        confusion = cells[: self.classes**2].reshape(self.classes, -1)
        histograms = cells[self.classes**2 :].reshape(-1, 2, self.bins) * len(self._scored)
        recalls = [row[own] / row.sum() for own, row in enumerate(confusion) if row.any()]
        areas = [area(rest, own) for rest, own in histograms if rest.any() and own.any()]
        return ClassMetrics(
            sums=tuple(counts.tolist()),
            rows=right + wrong,
            accuracy=right / (right + wrong) if right + wrong else None,
            balanced_accuracy=float(np.mean(recalls)) if recalls else None,
            auc=float(np.mean(areas)) if areas else None,
            confusion=confusion.round(2).tolist(),
            histograms=histograms.round(2).tolist(),
        )


def area(rest: Floats, own: Floats) -> Floats:
    """The chance that a row of the class outscores another; a shared bin counts as half."""
    below = rest.cumsum(axis=-1) - rest / 2
    return np.asarray((own * below).sum(axis=-1) / (own.sum(axis=-1) * rest.sum(axis=-1)))
