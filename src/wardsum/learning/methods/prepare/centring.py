"""Centring a public network's features, most of whose length is the same in every image."""

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from wardsum.learning.methods.arithmetic import coarsened
from wardsum.learning.methods.limits import blocks
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.prepare.inputs import Inputs, within
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.tensors import Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# What a patient adds to the count. One count can bear more noise than hundreds of features.
_COUNTED = 0.25
# Of a centred row. Beside it, the bias takes little of a clipped gradient.
_LENGTH = 10


class Centring(Method):
    """Each feature's sum, and a count. Rows less their mean are then given one length."""

    budget_share = 0.1
    protects_one_site = True

    kind: Literal["centring"] = "centring"
    name: str = "centring"
    rounds: Literal[1] = 1

    @property
    def _width(self) -> int:
        return self.task.input_shape[0]

    def problems(self) -> list[str]:
        return [] if self.task.encoder else ["centring is for a public network's features"]

    def describe(self) -> str:
        return f"the {'' if self.setup.noised else 'rounded '}mean of the images' features"

    def release(self) -> RowSums:
        def sensitivity(norm: int) -> float:
            return math.sqrt(self._width) + _COUNTED if norm == 1 else math.hypot(1, _COUNTED)

        return RowSums(self._width + 1, sensitivity)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        total = np.zeros(self._width + 1, np.int64)
        for block in blocks(len(rows), len(total)):
            values = _unit(within(rows.by_batch("x")[block].astype(np.float64)))
            cells = np.column_stack([values, np.full(len(values), _COUNTED)])
            # The cast truncates toward zero, so rounding adds nothing to the sensitivity.
            total += (cells * rows.patient_weights[block, None]).astype(np.int64).sum(axis=0)
        return total

    def start(self) -> Tensors:
        return {"centre": np.zeros(self._width, "f4")}

    def absorb(self, total: Total, state: State) -> Tensors:
        """A noised mean is shrunk by the share of its square that the noise explains."""
        patients = max(total.values[-1] / _COUNTED, total.noise, 1)
        mean = total.values[:-1] / patients
        if total.noise:
            error = self._width * (total.noise / patients) ** 2
            mean = mean * (1 - error / max(math.fsum(mean * mean), error))
        if least := self.setup.rules.min_cell:
            # A feature spans about 2/√width. Its mean is rounded past a small group's effect.
            effect = 2 * least / math.sqrt(self._width) / max(patients, least)
            mean = coarsened(mean, np.full(self._width, effect))
        return {"centre": mean.clip(-1, 1).astype("f4")}

    def disclose(self, state: State) -> Tensors:
        return {"centre": state["centre"]}

    def inputs(self, x: Inputs, state: State) -> Inputs:
        centred: Inputs = _LENGTH * _unit(x - within(state["centre"]).astype(np.float32))
        return centred

    def sentence(self) -> str:
        return "The features were centred on their mean, and each image's were given one length."


def _unit(rows: Any) -> Any:
    """Just under length 1. It takes a traced array too."""
    return rows / (np.sqrt((rows * rows).sum(1, keepdims=True)) + 1e-6)
