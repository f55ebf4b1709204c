"""Rounds of a training function."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.releases import Total, Update
from wardsum.learning.methods.train.local import LocalTraining
from wardsum.learning.methods.train.strategies import (
    SCAFFOLD_WITH_NOISE,
    FedAvg,
    Scaffold,
    Strategy,
)
from wardsum.learning.tensors import Flags, Floats, Tensors, prefixed, under
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# Scaffold's mean gradients: the cohort's in the state, and a site's own in its memory.
_CONTROL = "/control"


class Training(LocalTraining):
    kind: Literal["training"] = "training"
    name: str = "train"
    strategy: Strategy = FedAvg()
    labelled: float = Field(default=1, gt=0, le=1)

    def problems(self) -> list[str]:
        if self.setup.noised and self.labelled < 1:
            return ["a study with noise uses every label"]
        if self.setup.noised and isinstance(self.strategy, Scaffold):
            return [SCAFFOLD_WITH_NOISE]
        return super().problems()

    def describe(self) -> str:
        return "changes to the model's weights" + (", and mean gradients" if self._controls else "")

    @property
    def _controls(self) -> dict[str, tuple[int, ...]]:
        specs = {name: self.setup.tensors[name] for name in self.tensors}
        if not isinstance(self.strategy, Scaffold):
            return {}
        return prefixed(_CONTROL, {name: s.shape for name, s in specs.items() if not s.buffer})

    def release(self) -> Update:
        return replace(self._changes, shapes={**self._changes.shapes, **self._controls})

    def start(self) -> Tensors:
        return {name: np.zeros(shape, np.float32) for name, shape in self._controls.items()}

    def share_used(self) -> float:
        return self.labelled

    def uses(self, rows: "Rows") -> Flags:
        return rows.labelled(self.labelled)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Floats:
        rows = rows.take(self.uses(rows))
        if not (len(rows) or self.setup.noised):
            return np.zeros(self.release().size)
        if self._controls:
            return self._corrected(rows, state, runner)
        return self.change(runner.train(rows, self.tensors, proximal=self.strategy.proximal), state)

    def absorb(self, total: Total, state: State) -> Tensors:
        updates = self.release().unflatten(total.values)
        controls = {name: updates.pop(name).astype(np.float32) for name in self._controls}
        return self.strategy.moved(updates, state, self.setup) | controls

    def sentence(self) -> str:
        return (
            f"A model of {counted(self._changes.size, 'parameter')} was trained for "
            f"{counted(self.rounds, 'round')} with {type(self.strategy).__name__}."
        )

    def _corrected(self, rows: "Rows", state: State, runner: Runner) -> Floats:
        drift = {
            name: np.asarray(state[name] - runner.memory.get(name, 0)) for name in self._controls
        }
        trained, gradients = runner.train_corrected(rows, self.tensors, under(_CONTROL, drift))
        runner.memory |= prefixed(_CONTROL, gradients)
        own = [runner.memory[name].ravel() for name in self._controls]
        return np.concatenate([self.change(trained, state), *own])
