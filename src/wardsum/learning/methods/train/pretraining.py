"""Rounds of one step of a model's own `pretrain`, which sees no outcome."""

from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.releases import Total
from wardsum.learning.methods.train.local import LocalTraining
from wardsum.learning.methods.train.strategies import FedAvg
from wardsum.learning.tensors import Floats, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class Pretraining(LocalTraining):
    budget_share = 0.1
    is_preliminary = True

    kind: Literal["pretraining"] = "pretraining"
    step: int = Field(ge=0)

    def describe(self) -> str:
        return "changes to the model's weights, learned without the outcome"

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Floats:
        if not (len(rows) or self.setup.noised):
            return np.zeros(self.release().size)
        trained = runner.train(rows, self.tensors, action="pretrain", layer=self.step)
        return self.change(trained, state)

    def absorb(self, total: Total, state: State) -> Tensors:
        return FedAvg().moved(self.release().unflatten(total.values), state, self.setup)

    def sentence(self) -> str:
        return "The model was first trained without the outcome."
