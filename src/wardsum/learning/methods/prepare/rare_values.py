"""Keeping a model from learning a level, or a number, that only a few patients have."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.data.schema import Column, listed
from wardsum.learning.findings import Findings
from wardsum.learning.methods.groups import Groups, Partition, Variation
from wardsum.learning.methods.method import Safeguard, State
from wardsum.learning.methods.prepare.inputs import Inputs
from wardsum.learning.task import input_width
from wardsum.learning.tensors import Flags, Floats

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class RareValues(Safeguard):
    """It sets to 0 the inputs that screening flags."""

    kind: Literal["rare-values"] = "rare-values"
    name: str = "rare-values"

    def groups(self) -> dict[str, Groups]:
        groups, start = dict[str, Groups](), 0
        for place, column in enumerate(self.task.features):
            # As encoded, since values that differ only beyond the bounds are equal to a model.
            number = Variation(column, partial(_input, start))
            groups[str(place)] = Partition.by_level(column) if column.levels else number
            if self._has_two_forms(column):
                groups[f"{place}-within"] = Variation(column, partial(_input_within, start))
            start += input_width(column)
        return groups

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

    def _has_two_forms(self, column: Column) -> bool:
        """Scaling and imputation sum numbers within their bounds, whatever the model reads."""
        return self.task.beyond_bounds and bool(column.bounds)

    def _absent(self, state: State) -> Iterator[tuple[Column, Flags]]:
        """A flag for each input. Two levels share one input, so either takes it away."""
        for place, column in enumerate(self.task.features):
            small = state[f"small/{place}"].astype(bool)
            if self._has_two_forms(column):
                small |= state[f"small/{place}-within"].astype(bool)
            yield column, small if input_width(column) > 1 else np.array([small.any()])


def _input(place: int, rows: "Rows") -> Floats:
    return rows.x[:, place].astype(np.float64)


def _input_within(place: int, rows: "Rows") -> Floats:
    return _input(place, rows).clip(-1, 1)
