"""An example outcome: a count of visits, predicted by its logarithm."""

from typing import Literal

import numpy as np

from wardsum.data.rows.values import numbers
from wardsum.learning.findings import Metrics
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.outcomes.scorer import Scorer

_LARGEST_MISS = 10


class VisitMetrics(Metrics):
    titles = {"miss": "Mean miss in visits"}

    kind: Literal["visits"] = "visits"
    miss: float


class Misses(Scorer):
    """The rows' weight, and their errors as a share of the largest that counts."""

    size = 2

    def sensitivity(self, norm):
        return 2 ** (1 / norm)

    def count(self, outputs, y, weights):
        misses = np.abs(_expected(outputs) - y).clip(max=_LARGEST_MISS) / _LARGEST_MISS
        return np.array([weights.sum(), (misses * weights).astype(np.int64).sum()])

    def metrics(self, sums):
        return VisitMetrics(rows=sums[0], sums=sums, miss=_LARGEST_MISS * sums[1] / max(sums[0], 1))


class Visits(Outcome):
    metrics_type = VisitMetrics

    kind: Literal["visits"] = "visits"

    @classmethod
    def of(cls, column, comparison):
        return cls(column=column) if column.unit == "visits" and not comparison else None

    def describe(self):
        return f"how many visits, from {self.column.name}"

    @property
    def outputs(self):
        return 1

    def encode(self, frame):
        return numbers(self.column, frame).astype(np.float32)

    def known(self, frame):
        return ~np.isnan(self.encode(frame))

    def loss(self, outputs, y, class_weights):
        return (outputs[:, 0].exp() - y * outputs[:, 0]).mean()

    def scorer(self, bins):
        return Misses()

    def predictions(self, outputs):
        return {"visits": _expected(outputs)}


def _expected(outputs):
    return np.exp(np.nan_to_num(outputs[:, 0]).clip(-10, 10))
