"""Turning each column of a table into bin numbers, which is all that trees look at."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field

from wardsum.data.schema import Column
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.prepare.class_balance import ClassBalance
from wardsum.learning.methods.prepare.inputs import ROUNDING, Inputs, Preparation
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.methods.trees.grid import MISSING, digits, grid, whole_values
from wardsum.learning.task import input_width
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_MOST_POINTS, _SCALES = 200_000, 4
_NOISED_STEPS, _NOISED_SCALES = 32, 2


class Binning(Preparation):
    """Each level has a bin. A number's `edges` are the points of its grid that share patients out.

    A column with fewer edges than it may have repeats them, which leaves some bins empty.
    """

    budget_share = 0.04

    kind: Literal["binning"] = "binning"
    name: str = "binning"
    rounds: Literal[1] = 1
    bins: int = Field(default=32, ge=2, le=256)

    def problems(self) -> list[str]:
        if self.task.image or not self.setup.built_in:
            return ["only trees on a table take binned columns"]
        return []

    def makes_trees(self, plan: Sequence[Method]) -> bool:
        steps = [m for m in plan if not (m.judges or isinstance(m, ClassBalance))]
        return len(steps) == 2 and steps[0] is self and steps[1].predicts

    def describe(self) -> str:
        if self.setup.noised:
            return "a histogram of each numeric column, on a public grid"
        return "round numbers that divide each numeric column's patients into groups of like size"

    def release(self) -> RowSums:
        size = sum(len(points) + 1 for points in self._grids.values())
        return RowSums(max(size, 1), in_cells(max(len(self._grids), 1)))

    @cached_property
    def _grids(self) -> dict[int, Floats]:
        """By the column's place, of those that have more values than bins."""
        columns = enumerate(self.task.features)
        wide = {n: c for n, c in columns if c.bounds and not whole_values(c, self.bins)}
        steps, scales = _NOISED_STEPS, _NOISED_SCALES
        if not self.setup.noised:
            steps, scales = min(max(_MOST_POINTS // (_SCALES * len(wide) + 1), 8), 200), _SCALES
        return {place: grid(column, steps, scales) for place, column in wide.items()}

    def _columns(self, x: Inputs) -> Iterator[tuple[Column, Inputs]]:
        start = 0
        for column in self.task.features:
            yield column, x[:, start : (start := start + input_width(column))]

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        total, start = np.zeros(self.release().size, np.int64), 0
        for place, (column, x) in enumerate(self._columns(rows.x)):
            if place in self._grids:
                points, known = self._grids[place], ~np.isnan(x[:, 0])
                cells = start + _reached(_encoded(column, points), x)
                np.add.at(total, cells, rows.patient_weights * known)
                start += len(points) + 1
        return total

    def start(self) -> Tensors:
        return {"edges": np.zeros((len(self._grids), self.bins - 1))}

    def absorb(self, total: Total, state: State) -> Tensors:
        edges, start = self.start()["edges"], 0
        least = max(self.setup.rules.min_cell - ROUNDING, total.noise, ROUNDING)
        for own, points in zip(edges, self._grids.values(), strict=True):
            counts = total.values[start : (start := start + len(points) + 1)]
            chosen = _even_edges(points, (counts - total.noise).clip(0), self.bins, least)
            own[:] = chosen[(2 * np.arange(len(own)) + 1) * len(chosen) // (2 * len(own))]
        return {"edges": edges}

    def disclose(self, state: State) -> Tensors:
        return {"edges": state["edges"]}

    def edges(self, state: State) -> dict[int, Floats]:
        """For each numeric column's place: the lowest value of each bin after its first."""
        columns = enumerate(self.task.features)
        every = {n: np.array(whole_values(c, self.bins)[1:], float) for n, c in columns if c.bounds}
        return every | dict(zip(self._grids, state["edges"], strict=True))

    def inputs(self, x: Inputs, state: State) -> Inputs:
        """One bin number for each column."""
        return self._binned(x, state, _reached)

    def exported_inputs(self, x: Any, state: State) -> Any:
        return self._binned(x, state, lambda marks, own: (own >= marks).sum(1))

    def _binned(self, x: Inputs, state: State, reached: Callable[[Inputs, Inputs], Any]) -> Inputs:
        binned, edges = [], self.edges(state)
        for place, (column, own) in enumerate(self._columns(x)):
            if column.bounds:
                above = reached(_encoded(column, edges[place]), own)
                bins = np.where(np.isnan(own[:, 0]), MISSING, 1 + above)
            elif len(column.levels) == 2:
                bins = (own[:, 0] < 0) + 2 * (own[:, 0] > 0)
            else:
                bins = own @ np.arange(1, own.shape[1] + 1, dtype=np.float32)
            binned.append(bins.astype(np.float32))
        return np.column_stack(binned)


def _encoded(column: Column, points: Floats) -> Inputs:
    """Just as a row's values are, so that equals stay equal."""
    assert column.bounds
    low, high = column.bounds
    with np.errstate(all="ignore"):
        return ((points - low) / (high - low) * 2 - 1).astype(np.float32)


def _reached(marks: Inputs, values: Inputs) -> Integers:
    """A search starts from where the last row's ended, which matters if a state is unsorted."""
    return np.searchsorted(np.sort(marks), values[:, 0], side="right")


def _even_edges(points: Floats, counts: Floats, bins: int, least: float) -> Floats:
    """Each is the roundest of the points that would do, so that it marks no patient's value."""
    below, roundness = counts.cumsum(), digits(points)
    below, everyone, taken, chosen = below[:-1], below[-1], 0.0, list[int]()
    for remaining in range(bins, 1, -1):
        share = max((everyone - taken) / remaining, least)
        allowed = np.flatnonzero((below - taken >= share) & (everyone - below >= least))
        if not len(allowed):
            break
        near = allowed[below[allowed] <= below[allowed[0]] + max(share / 4, least)]
        chosen.append(near[roundness[near].argmin()])
        taken = below[chosen[-1]]
    return points[chosen or [int(roundness.argmin())]]
