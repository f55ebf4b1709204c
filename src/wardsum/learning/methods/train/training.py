"""Rounds of a training function."""

from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.releases import Total
from wardsum.learning.methods.train.local import LocalTraining
from wardsum.learning.methods.train.strategies import FedAvg, Strategy
from wardsum.learning.tensors import Flags, Floats, Tensors
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class Training(LocalTraining):
    kind: Literal["training"] = "training"
    name: str = "train"
    strategy: Strategy = FedAvg()
    labelled: float = Field(default=1, gt=0, le=1)

    def problems(self) -> list[str]:
        if self.setup.noised and self.labelled < 1:
            return ["a study with noise uses every label"]
        return super().problems()

    def describe(self) -> str:
        return "changes to the model's weights"

    def uses(self, rows: "Rows") -> Flags:
        return rows.labelled(self.labelled)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Floats:
        rows = rows.take(self.uses(rows))
        if not (len(rows) or self.setup.noised):
            return np.zeros(self.release().size)
        return self.change(runner.train(rows, self.tensors, proximal=self.strategy.proximal), state)

    def absorb(self, total: Total, state: State) -> Tensors:
        return self.strategy.moved(self.release().unflatten(total.values), state, self.setup)

    def sentence(self) -> str:
        return (
            f"A model of {counted(self.release().size, 'parameter')} was trained for "
            f"{counted(self.rounds, 'round')} with {type(self.strategy).__name__}."
        )
