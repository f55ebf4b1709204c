"""Measuring follow-up in mean times between events, so that the cohort's own hazard is 1."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.outcomes.survival import TimeUntil
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class TimeScaling(Method):
    """Only DP-SGD's loss needs it. Cox's goes by the order of the times."""

    budget_share = 0.03

    kind: Literal["time-scaling"] = "time-scaling"
    name: str = "time-scaling"
    rounds: Literal[1] = 1

    def problems(self) -> list[str]:
        if isinstance(self.task.outcome, TimeUntil) and self.setup.noised:
            return []
        return ["only the time to an event is scaled, and only with noise"]

    def describe(self) -> str:
        return "the number of events and the total time of follow-up, for scaling"

    def release(self) -> RowSums:
        return RowSums(2, in_cells(2))

    @property
    def _outcome(self) -> TimeUntil:
        assert isinstance(self.task.outcome, TimeUntil)
        return self.task.outcome

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        return self._outcome.follow_up(rows.y, rows.weights)

    def start(self) -> Tensors:
        return {"unit": np.ones(1)}

    def absorb(self, total: Total, state: State) -> Tensors:
        time, events = total.values.clip(max(total.noise, 1e-9))
        return {"unit": np.array([self._outcome.longest * time / events])}

    def disclose(self, state: State) -> Tensors:
        return {"unit": state["unit"]}

    def targets(self, y: NDArray[Any], state: State) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(y / np.append(state["unit"], 1))
