"""Gradient descent on the cohort's loss, which does not depend on how patients lie among sites.

Each site gives the gradient of its summed loss, and Adam steps where the sum is opened. No site
takes steps of its own, so none drifts toward its own patients.
"""

import math
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.releases import Total
from wardsum.learning.methods.train.local import LocalTraining
from wardsum.learning.methods.train.pace import annealed
from wardsum.learning.tensors import Flags, Floats, Tensors
from wardsum.record import Positive
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# Short memories suit a few dozen steps on almost exact gradients.
_DECAYS = np.array([0.6, 0.9])
# Some steps of the grid on which updates are summed, so that rounding moves no weight.
_NEGLIGIBLE = 1e-6


class CohortDescent(LocalTraining):
    """A weight moves by about `rate` over the root of its layer's inputs, a bias by `bias_rate`.

    `penalty` is the precision of a normal prior on each weight, so it fades as patients grow.
    """

    kind: Literal["cohort-descent"] = "cohort-descent"
    name: str = "train"
    rate: Positive
    bias_rate: Positive
    penalty: float = Field(default=0, ge=0, le=1e9)
    labelled: float = Field(default=1, gt=0, le=1)

    def problems(self) -> list[str]:
        if self.setup.noised:
            return ["descent on the cohort's gradient takes no noise, which DP-SGD does"]
        if problems := super().problems():
            return problems
        if any(self.setup.tensors[name].buffer for name in self.tensors):
            return ["descent on the cohort's gradient cannot train buffers"]
        return []

    def describe(self) -> str:
        return "the gradient of the model's loss"

    def share_used(self) -> float:
        return self.labelled

    def uses(self, rows: "Rows") -> Flags:
        return rows.labelled(self.labelled)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Floats:
        """The gate weighs it by declared rows. Dividing by them lets each true row count alike."""
        rows = rows.take(self.uses(rows))
        if not len(rows):
            return np.zeros(self.release().size)
        gradient = runner.train(rows, self.tensors, action="differentiate")
        flat = np.concatenate([gradient[name].ravel() for name in self.tensors], dtype=float)
        return flat / self.setup.declared_rows[runner.site]

    def absorb(self, total: Total, state: State) -> Tensors:
        done, faded = int(state.get("steps", 0)), state.get("faded", 1) * _DECAYS
        changes: Tensors = {"steps": np.array(done + 1), "faded": faded}
        decay = self.penalty / sum(self.setup.declared_rows.values())
        for name, gradient in self.release().unflatten(total.values).items():
            before, rate = state[f"{MODEL}/{name}"], self.bias_rate
            if before.ndim > 1:
                gradient, rate = gradient + decay * before, self.rate / math.sqrt(before[0].size)
            first, second = state.get(f"moments/{name}", (0, 0))
            first = _DECAYS[0] * first + (1 - _DECAYS[0]) * gradient
            second = _DECAYS[1] * second + (1 - _DECAYS[1]) * gradient * gradient
            direction = first / (1 - faded[0]) / (np.sqrt(second / (1 - faded[1])) + _NEGLIGIBLE)
            after = before - rate * annealed(done, self.rounds) * direction
            changes[f"{MODEL}/{name}"] = np.asarray(after, np.float32)
            changes[f"moments/{name}"] = np.stack([first, second]).astype(np.float32)
        return changes

    def sentence(self) -> str:
        return (
            f"A model of {counted(self.release().size, 'parameter')} was trained for "
            f"{counted(self.rounds, 'round')} with Adam on the sites' summed gradient, under a "
            "ridge penalty."
        )
