"""Keeping a model from learning a level, or a number, that only a few patients have."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.data.schema import Column, listed
from wardsum.learning.findings import Findings
from wardsum.learning.methods.groups import Groups, column_groups
from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.prepare.inputs import Inputs, Preparation
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.task import input_width
from wardsum.learning.tensors import Flags, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class RareValues(Preparation):
    """It releases nothing of its own: screening has found the inputs that it sets to 0."""

    protects_one_site = True

    kind: Literal["rare-values"] = "rare-values"
    name: str = "rare-values"
    rounds: Literal[0] = 0

    def describe(self) -> str:
        return "nothing"

    def release(self) -> RowSums:
        return RowSums(0)

    def groups(self) -> dict[str, Groups]:
        return {str(place): column_groups(c) for place, c in enumerate(self.task.features)}

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        return np.zeros(0, np.int64)

    def absorb(self, total: Total, state: State) -> Tensors:
        return {}

    def inputs(self, x: Inputs, state: State) -> Inputs:
        absent = np.concatenate([flags for _, flags in self._absent(state)])
        return np.where(absent, np.float32(0), x) if absent.any() else x

    def result(self, state: State) -> Findings | None:
        names = [
            f"{column.name}={column.levels[place]}" if len(flags) > 1 else column.name
            for column, flags in self._absent(state)
            for place in np.flatnonzero(flags)
        ]
        if not names:
            return None
        note = (
            f"The model treats these as absent, because fewer than {self.setup.rules.min_cell} "
            f"training patients have the level, or differ from the rest: {listed(names, 40)}."
        )
        return Findings(notes=(note,))

    def _absent(self, state: State) -> Iterator[tuple[Column, Flags]]:
        """A flag for each input. Two levels share one input, so either takes it away."""
        for place, column in enumerate(self.task.features):
            small = state[f"small/{place}"].astype(bool)
            yield column, small if input_width(column) > 1 else np.array([small.any()])
