"""Putting a numeric outcome on a scale that training can reach, and predictions back on its own."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.arithmetic import coarsened, power_of_two
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.methods.wide_sums import DIGITS, from_digits, to_digits
from wardsum.learning.outcomes.knots import VALUES
from wardsum.learning.outcomes.number import Number
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class OutcomeScaling(Method):
    """The scale is only a convenience, so it is rough, and takes values within their bounds."""

    budget_share = 0.03
    protects_one_site = True

    kind: Literal["outcome-scaling"] = "outcome-scaling"
    name: str = "outcome-scaling"
    rounds: Literal[1] = 1

    def problems(self) -> list[str]:
        return [] if isinstance(self.task.outcome, Number) else ["only a number can be scaled"]

    def describe(self) -> str:
        return "the outcome's rough mean and spread, for scaling"

    def release(self) -> RowSums:
        return RowSums(VALUES.size, in_cells(1)) if self.setup.noised else RowSums(3 * DIGITS)

    @property
    def _bounds(self) -> tuple[float, float]:
        assert self.task.outcome.column.bounds
        return self.task.outcome.column.bounds

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        low, high = self._bounds
        values = (rows.y.clip(low, high) - low) / (high - low)
        if self.setup.noised:
            return VALUES.count(values, rows.patient_weights)
        terms = values ** np.arange(3)[:, None] * rows.patient_weights
        return to_digits(terms.sum(axis=1) / rows.unit)

    def start(self) -> Tensors:
        return {"centre": np.zeros(1), "scale": np.ones(1)}

    def absorb(self, total: Total, state: State) -> Tensors:
        if self.setup.noised:
            mean, spread = VALUES.moments(total.values, total.noise)
        else:
            mean, spread = self._moments(from_digits(total.values))
        low, high = self._bounds
        centre, scale = low + mean * (high - low), spread * (high - low)
        return {"centre": np.array([centre]), "scale": np.array([scale])}

    def _moments(self, sums: Floats) -> tuple[float, float]:
        patients, least = max(sums[0], 1), self.setup.rules.min_cell
        mean, square = sums[1:] / patients
        spread = np.sqrt(max(square - mean * mean, 1e-12 * square) or 0.25)
        if least:
            spread = power_of_two(spread * 0.7)
            mean = coarsened(mean, spread * max(least / patients, 1 / 8))
        return float(mean), float(spread)

    def disclose(self, state: State) -> Tensors:
        return {"centre": state["centre"], "scale": state["scale"]}

    def targets(self, y: NDArray[Any], state: State) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray((y - state["centre"]) / state["scale"])

    def outputs(self, outputs: NDArray[Any], state: State) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(outputs * state["scale"] + state["centre"])

    def sentence(self) -> str:
        return "The outcome was standardised for training, and predictions are in its own units."
