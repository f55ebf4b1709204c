"""An outcome of several findings, each of which a patient may have or not."""

from dataclasses import dataclass
from itertools import chain, combinations, compress, product
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from wardsum.data.schema import Column, listed, repeated
from wardsum.data.schema.condition import Comparison
from wardsum.learning.findings import TextTable, text_table
from wardsum.learning.methods.groups import Groups, Partition
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.outcomes.label import MAX_LABELS
from wardsum.learning.outcomes.label_scores import EachLabel, LabelMetrics
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.tensors import Flags, Floats, Integers

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from wardsum.learning.rows import Rows


class Labels(Outcome):
    """`y` has a 0 or a 1 for each label, and the model gives each one's log odds."""

    metrics_type = LabelMetrics

    kind: Literal["labels"] = "labels"
    labels: tuple[Classes, ...] = Field(min_length=1, max_length=MAX_LABELS)

    @classmethod
    def of(cls, column: Column, comparison: Comparison | None) -> None:
        return None

    @model_validator(mode="after")
    def _are_comparisons(self) -> Self:
        if self.labels[0].column != self.column or not all(own.comparison for own in self.labels):
            raise ValueError("each label is a comparison, and the first one's is the column")
        if twice := repeated(self.names):
            raise ValueError(f"{listed(twice)} is a label twice")
        return self

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(dict.fromkeys(label.column for label in self.labels))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(str(label.comparison) for label in self.labels)

    def describe(self) -> str:
        return "; ".join(label.describe() for label in self.labels)

    @property
    def outputs(self) -> int:
        return len(self.labels)

    def encode(self, frame: "pd.DataFrame") -> Floats:
        return np.column_stack([label.encode(frame) for label in self.labels]).astype(np.float64)

    def known(self, frame: "pd.DataFrame") -> Flags:
        return np.asarray((self.encode(frame) >= 0).all(axis=1))

    def groups(self) -> Groups:
        return _Answers(len(self.labels))

    def scarcity(self, small: Flags) -> str:
        answers = [answer for label in self.labels for answer in label.classes]
        if rare := list(compress(answers, small)):
            return f"have {listed(rare)}"
        pairs = product(combinations(self.names, 2), ("both or neither", "just one"))
        pair, how_many = next(compress(pairs, small[len(answers) :]))
        return f"have {how_many} of {listed(pair)}"

    def example(self, rows: int) -> Floats:
        return np.asarray((np.arange(rows)[:, None] + np.arange(self.outputs)) % 2, np.float64)

    def loss(self, outputs: "Tensor", y: "Tensor", class_weights: "Tensor") -> "Tensor":
        """Summed over the labels, so that each is fitted as it would be alone."""
        from torch.nn.functional import logsigmoid

        return -(y * logsigmoid(outputs) + (1 - y) * logsigmoid(-outputs)).sum(1).mean()

    def scorer(self, bins: int) -> EachLabel:
        return EachLabel(tuple(label.scorer(bins) for label in self.labels))

    def noised_scorer(self, bins: int) -> EachLabel:
        return EachLabel(tuple(label.noised_scorer(bins) for label in self.labels))

    def tables(self, metrics: dict[str, Any], noise: float) -> list[TextTable]:
        everyone, *_ = metrics.values()
        titles, tables = LabelMetrics.all_titles(), super().tables(metrics, noise)
        each = zip(self.names, everyone.each(), strict=False)
        rows = [[name, *map(own.text, titles)] for name, own in each]
        return [*tables, text_table("Each label", ["", *titles.values()], rows)] if rows else tables

    def predictions(self, outputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        risks = 1 / (1 + np.exp(-np.nan_to_num(outputs.astype(np.float64)).clip(-700, 700)))
        return {f"P({name})": risks[:, place] for place, name in enumerate(self.names)}


@dataclass(frozen=True)
class _Answers:
    """The patients without each label and with it; then those on whom two agree, and differ.

    Two labels' gradients differ by the features of just the patients on whom they differ.
    """

    labels: int

    @property
    def size(self) -> int:
        return self.labels * (self.labels + 1)

    def count(self, rows: "Rows") -> Integers:
        def counted(answers: Flags) -> Integers:
            return Partition(2, lambda _: answers.astype(np.int64)).count(rows)

        each = (rows.y > 0).T
        differing = (first != second for first, second in combinations(each, 2))
        return np.concatenate([counted(answers) for answers in chain(each, differing)])

    def small(self, counts: Integers, least: int) -> Flags:
        return counts < least
