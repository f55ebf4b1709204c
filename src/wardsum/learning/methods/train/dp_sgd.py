"""DP-SGD on a traced graph, by the site's own trainer."""

import math
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import Field

from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import Gradients, Total
from wardsum.learning.methods.train.pace import annealed
from wardsum.learning.methods.train.strategies import (
    SCAFFOLD_WITH_NOISE,
    FedAvg,
    Scaffold,
    Strategy,
)
from wardsum.learning.tensors import Integers, Tensors
from wardsum.record import Positive
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# The step is the distance over √(steps × (gradient² + noise²)), as for convex losses.
_GRADIENT = 0.25
# Momentum carries the weights further, which pays until the noise is a third of the gradient.
_MOST_MOMENTUM, _NOISE_LIMIT = 0.8, _GRADIENT / 3


class PrivateTraining(Method):
    kind: Literal["dp-sgd"] = "dp-sgd"
    name: str = "train"
    strategy: Strategy = FedAvg()
    clip: Positive = 1
    sampling_rate: float = Field(default=1, gt=0, le=1)
    local_steps: int = Field(default=1, ge=1, le=1000)
    learning_rate: Positive | None = None  # until `tuned` has chosen one
    distance: Positive = 3.5
    anneal: bool = False
    momentum: float = Field(default=0, ge=0, lt=1)  # With `anneal`, `tuned` chooses it.

    def problems(self) -> list[str]:
        if self.setup.traced is None or not self.setup.noised:
            return ["DP-SGD needs a traced model and noise"]
        return [SCAFFOLD_WITH_NOISE] if isinstance(self.strategy, Scaffold) else []

    def describe(self) -> str:
        return "changes to the model's weights"

    def release(self) -> Gradients:
        return Gradients(
            {name: self.setup.tensors[name].shape for name in self.setup.traced or ()},
            self.clip,
            sampling_rate=self.sampling_rate,
            steps=self.local_steps,
            learning_rate=self.learning_rate or 1,
        )

    def tuned(self, noise: float, patients: float) -> Self:
        """The more noise there is, the shorter the way that is worth travelling."""
        on_a_mean = noise / (self.clip * self.sampling_rate * patients)
        norm = on_a_mean * math.sqrt(self.release().size / self.local_steps)
        spread = math.sqrt(self.rounds * self.local_steps * (_GRADIENT**2 + norm**2))
        rate = self.learning_rate or self.distance / (spread * self.clip)
        momentum = min(max(1 - norm / _NOISE_LIMIT, 0), _MOST_MOMENTUM) if self.anneal else 0
        return self.changed(learning_rate=rate, momentum=momentum)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        return runner.gradients(rows)

    def absorb(self, total: Total, state: State) -> Tensors:
        release = self.release()
        step, notes = release.descent(total.values, total.patients), Tensors()
        if self.anneal:
            done, velocity = (
                int(state.get("steps", 0)),
                step + self.momentum * state.get("velocity", 0),
            )
            step = velocity * annealed(done, self.rounds)
            notes = {"steps": np.array(done + 1), "velocity": velocity}
        return self.strategy.moved(release.unflatten(step), state, self.setup) | notes

    def sentence(self) -> str:
        return (
            f"A model of {counted(self.release().size, 'parameter')} was trained for "
            f"{counted(self.rounds, 'round')} with DP-SGD."
        )
