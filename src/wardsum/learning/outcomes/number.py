"""An outcome that is a quantity, such as a length of stay."""

from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column
from wardsum.data.schema.condition import Comparison
from wardsum.learning.findings import with_unit
from wardsum.learning.methods.groups import Groups, Variation
from wardsum.learning.outcomes.errors import BoundedErrors, Errors, NumberMetrics
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.tensors import Flags, Floats
from wardsum.text import visible

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor


class Number(Outcome):
    """`y` is the column's own value, even beyond its bounds."""

    metrics_type = NumberMetrics

    kind: Literal["number"] = "number"

    @classmethod
    def of(cls, column: Column, comparison: Comparison | None) -> Self | None:
        return cls(column=column) if column.bounds and not comparison else None

    @model_validator(mode="after")
    def _is_a_quantity(self) -> Self:
        if not self.column.bounds:
            raise ValueError(f"{self.column.name!r} is a category, not a number")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        assert self.column.bounds
        return self.column.bounds

    def describe(self) -> str:
        return f"{visible(with_unit(self.column.name, self.column.unit))}, a number"

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, frame: "pd.DataFrame") -> Floats:
        return numbers(self.column, frame)

    def known(self, frame: "pd.DataFrame") -> Flags:
        return np.isfinite(self.encode(frame))

    def within_bounds(self, y: Floats) -> Floats:
        return y.clip(*self.bounds)

    def groups(self) -> Groups:
        return Variation(self.column)

    def example(self, rows: int) -> Floats:
        return np.linspace(-1, 1, rows)

    def loss(self, outputs: "Tensor", y: "Tensor", class_weights: "Tensor") -> "Tensor":
        return ((outputs[:, 0] - y) ** 2).mean() / 2

    def row_loss(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        """As curved as a logistic loss at most, for which DP-SGD's steps are sized."""
        return super().row_loss(outputs, y) / 4

    def scorer(self, bins: int) -> Errors:
        return Errors(*self.bounds)

    def noised_scorer(self, bins: int) -> BoundedErrors:
        return BoundedErrors(*self.bounds)

    def predictions(self, outputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {"prediction": outputs[:, 0].astype(np.float64)}
