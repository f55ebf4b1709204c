"""An evaluation of several labels: each as two classes, under the rules for those."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics
from wardsum.learning.outcomes.scorer import Scorer
from wardsum.learning.tensors import Floats, Integers


class LabelMetrics(Metrics):
    """Each figure is the mean over the labels, and is withheld if any label's is."""

    titles = {"auc": "AUC", "accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
    further_titles = {"brier": "Brier score"}

    kind: Literal["labels"] = "labels"
    auc: float | None = None
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    brier: float | None = None
    by_label: list[list[float | None]] = []  # the same figures, in the same order

    @classmethod
    def of(cls, each: Sequence[Metrics], sums: tuple[float, ...] = ()) -> Self:
        names = cls.all_titles()
        lines = [[own.figures()[name] for name in names] for own in each]
        means = dict(zip(names, np.array(lines, float).mean(axis=0), strict=True))
        return cls(
            rows=sum(own.rows for own in each) / len(each),
            sums=sums,
            rough=tuple(name for name in names if any(name in own.rough for own in each)),
            by_label=lines,
            **{name: mean for name, mean in means.items() if not math.isnan(mean)},
        )

    def each(self) -> list[Self]:
        lines = (dict(zip(self.all_titles(), line, strict=True)) for line in self.by_label)
        return [self.changed(**line, by_label=[]) for line in lines]


@dataclass(frozen=True)
class EachLabel(Scorer):
    scorers: tuple[Scorer, ...]  # all of one size

    @property
    def size(self) -> int:
        return sum(scorer.size for scorer in self.scorers)

    @property
    def details(self) -> Mapping[str, tuple[int, ...]]:
        return {"by_label": (len(self.scorers), len(LabelMetrics.all_titles()))}

    def sensitivity(self, norm: int) -> float:
        return math.pow(sum(scorer.sensitivity(norm) ** norm for scorer in self.scorers), 1 / norm)

    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        logits = np.stack([np.zeros_like(outputs.T), outputs.T], axis=-1)
        each = zip(self.scorers, logits, y.astype(np.int64).T, strict=True)
        return np.concatenate([scorer.count(own, true, weights) for scorer, own, true in each])

    def _parts(self, *sums: Floats) -> list[tuple[Any, ...]]:
        lines = (own.reshape(len(self.scorers), -1) for own in sums)
        return list(zip(self.scorers, *lines, strict=True))

    def metrics(self, sums: Floats) -> LabelMetrics:
        each = [scorer.metrics(own) for scorer, own in self._parts(sums)]
        return LabelMetrics.of(each, tuple(sums.tolist()))

    def disclose(self, sums: Floats, patients: Floats, least: int) -> LabelMetrics:
        parts = self._parts(sums, patients)
        return LabelMetrics.of([scorer.disclose(own, held, least) for scorer, own, held in parts])

    def estimate(self, sums: Floats, noise: float) -> LabelMetrics:
        return LabelMetrics.of([scorer.estimate(own, noise) for scorer, own in self._parts(sums)])
