"""An outcome that is the time to an event, which follow-up may have ended without."""

from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column
from wardsum.data.schema.condition import Comparison
from wardsum.learning.findings import with_unit
from wardsum.learning.methods.groups import Groups, Partition
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.outcomes.concordance import Concordance, RoughConcordance, SurvivalMetrics
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.tensors import Flags, Floats, Integers
from wardsum.text import visible

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

# Cox's loss is the same if every score moves alike. This weak pull keeps them around 0.
_CENTRING = 0.01


class TimeUntil(Outcome):
    """`y` has the time, and 1 for an event or 0 for none. The model gives a log hazard ratio."""

    metrics_type = SurvivalMetrics
    scoring_bytes = 160  # Its pairs cannot be counted batch by batch.

    kind: Literal["time-to-event"] = "time-to-event"
    event: Classes

    @classmethod
    def of(cls, column: Column, comparison: Comparison | None) -> None:
        return None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.column.bounds and self.column.bounds[1] > 0):
            raise ValueError(f"the time {self.column.name!r} must be a number that can be positive")
        if not self.event.comparison or self.event.column.name == self.column.name:
            raise ValueError("the event is a comparison, of another column than the time")
        return self

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.column, self.event.column

    @property
    def longest(self) -> float:
        assert self.column.bounds
        return self.column.bounds[1]

    def describe(self) -> str:
        time = visible(with_unit(self.column.name, self.column.unit))
        return f"the time until {self.event.comparison}, with follow-up in {time}"

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, frame: "pd.DataFrame") -> Floats:
        return np.column_stack([numbers(self.column, frame), self.event.encode(frame)])

    def known(self, frame: "pd.DataFrame") -> Flags:
        return np.isfinite(numbers(self.column, frame)) & self.event.known(frame)

    def within_bounds(self, y: Floats) -> Floats:
        assert self.column.bounds
        return np.column_stack([y[:, 0].clip(*self.column.bounds), y[:, 1]])

    def follow_up(self, y: Floats, weights: Integers) -> Integers:
        """The total time, as a share of the longest, and the number of events."""
        shares = (y / [self.longest, 1]).clip(0, 1)
        return np.asarray((shares * weights[:, None]).astype(np.int64).sum(axis=0))

    def groups(self) -> Groups:
        return Partition(1, lambda rows: rows.y[:, 1].astype(np.int64) - 1)

    def scarcity(self, small: Flags) -> str:
        return "had the event"

    def example(self, rows: int) -> Floats:
        return np.column_stack([np.linspace(0.5, 2, rows), np.arange(rows) % 2])

    def loss(self, outputs: "Tensor", y: "Tensor", class_weights: "Tensor") -> "Tensor":
        """Cox's partial likelihood within the batch, with Breslow's ties."""
        import torch

        earliness, order = (-y[:, 0]).sort()
        scores, events = outputs[order, 0], y[order, 1]
        at_risk = scores.logcumsumexp(0)[torch.searchsorted(earliness, earliness, right=True) - 1]
        return (events * (at_risk - scores)).mean() + _CENTRING * scores.mean() ** 2

    def row_loss(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        """Cox's loss compares patients. This one takes the hazard to be constant in time."""
        scores = outputs[:, 0].clamp(max=20)
        return (scores.exp() * y[:, 0].clamp(min=0) - y[:, 1] * scores).mean() / 2

    def scorer(self, bins: int) -> Concordance:
        return Concordance(self.longest)

    def noised_scorer(self, bins: int) -> RoughConcordance:
        return RoughConcordance(self.longest)

    def predictions(self, outputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {"risk_score": outputs[:, 0].astype(np.float64)}
