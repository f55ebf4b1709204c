"""Class weights that make each class count alike in the loss."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.learning.methods.arithmetic import coarsened
from wardsum.learning.methods.chain import CLASS_WEIGHTS
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.tensors import Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class ClassBalance(Method):
    budget_share = 0.02
    protects_one_site = True

    kind: Literal["class-balance"] = "class-balance"
    name: str = "class-balance"
    rounds: Literal[1] = 1

    def problems(self) -> list[str]:
        return [] if self.task.classes else ["only an outcome with classes can be balanced"]

    def describe(self) -> str:
        return "roughly how common each outcome is, for weighting them"

    def release(self) -> RowSums:
        return RowSums(len(self.task.classes), in_cells(1))

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        counts = np.zeros(len(self.task.classes), np.int64)
        np.add.at(counts, rows.y, rows.weights)
        return counts

    def start(self) -> Tensors:
        return {CLASS_WEIGHTS: np.ones(len(self.task.classes), np.float32)}

    def absorb(self, total: Total, state: State) -> Tensors:
        counts = total.values.clip(1)
        if least := self.setup.rules.min_cell:
            counts = coarsened(counts, np.full(len(counts), float(least))).clip(least)
        return {CLASS_WEIGHTS: (counts.mean() / counts).astype(np.float32)}

    def disclose(self, state: State) -> Tensors:
        return {CLASS_WEIGHTS: state[CLASS_WEIGHTS]}

    def sentence(self) -> str:
        return "Classes were weighted inversely to their frequency."
