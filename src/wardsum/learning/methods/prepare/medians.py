"""Filling in a missing number with the cohort's median."""

import math
from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.learning.methods.limits import blocks, too_large
from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.prepare.inputs import ROUNDING, Inputs, Preparation, within
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_BINS = 16
_NOISE_MARGIN = 3


class Medians(Preparation):
    """Each round counts an input's values in bins across the bin that held its median before.

    Two more bins take the values below and above.
    """

    budget_share = 0.15

    kind: Literal["medians"] = "medians"
    name: str = "imputation"
    rounds: Literal[3] = 3

    def problems(self) -> list[str]:
        remedy = 'Use impute="mean", or fewer features.'
        return super().problems() or too_large("Median imputation", self.release().size, remedy)

    def describe(self) -> str:
        return "each column's median, for filling in missing values"

    def release(self) -> RowSums:
        return RowSums(self.width * (_BINS + 2), in_cells(self.width))

    def start(self) -> Tensors:
        low = np.full(self.width, -1.0)
        return {"low": low, "step": np.array([2 / _BINS]), "median": np.zeros(self.width)}

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        low, step = within(state["low"]), within(state["step"]).clip(1e-9)
        firsts = np.arange(self.width) * (_BINS + 2)
        total = np.zeros(self.release().size, np.int64)
        for block in blocks(len(rows), self.width):
            x = rows.x[block].astype(np.float64)
            # The upper bound belongs to the last bin.
            bins = np.floor((np.nan_to_num(x).clip(-1, 1 - 1e-9) - low) / step).clip(-1, _BINS) + 1
            weights = ~np.isnan(x) * rows.patient_weights[block, None]
            np.add.at(total, (firsts + bins.astype(np.int64)).ravel(), weights.ravel())
        return total

    def absorb(self, total: Total, state: State) -> Tensors:
        sums, noise = total.values, total.noise
        below = sums.reshape(self.width, -1).cumsum(axis=1)
        half = below[:, -1] / 2
        # Noise can put the median outside the bins; it then stays at their edge.
        found = (below >= half[:, None]).argmax(axis=1).clip(1, _BINS)
        start, end = (below[np.arange(self.width), found - back] for back in (1, 0))
        fraction = ((half - start) / (end - start).clip(1e-12)).clip(0, 1)
        low = state["low"] + (found - 1) * state["step"]
        seen = 2 * half > _NOISE_MARGIN * noise * math.sqrt(_BINS + 2)
        median = np.where(seen, low + fraction * state["step"], state["median"])
        if self.setup.rules.min_cell:
            median = self._among_enough(sums.reshape(self.width, -1)[:, 1:-1], found - 1, state)
        # An input that noise hid in one round is searched for around its last estimate.
        low = np.where(seen, low, median - state["step"] / 2)
        return {"low": low, "step": state["step"] / _BINS, "median": median}

    def _among_enough(self, bins: Floats, found: Integers, state: State) -> Floats:
        """The middle of the shortest aligned run of bins that holds the median and enough patients.

        The median itself is one patient's value. Without such a run, the last estimate stands.
        """
        median, inputs = state["median"], np.arange(self.width)
        for length in (16, 8, 4, 2, 1):
            run = found // length
            held = bins.reshape(self.width, -1, length).sum(axis=2)[inputs, run]
            middle = state["low"] + (run + 0.5) * length * state["step"]
            median = np.where(held + ROUNDING >= self.setup.rules.min_cell, middle, median)
        return median

    def disclose(self, state: State) -> Tensors:
        return {"median": state["median"]}

    def inputs(self, x: Inputs, state: State) -> Inputs:
        return np.where(np.isnan(x), within(state["median"]).astype(np.float32), x)

    def sentence(self) -> str:
        return "Missing numbers were imputed by their median."
