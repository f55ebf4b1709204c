"""Filling in a missing number from the row's other inputs."""

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from wardsum.learning.methods.arithmetic import coarsened, power_of_two
from wardsum.learning.methods.limits import blocks, too_large
from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.prepare.inputs import ROUNDING, Inputs, Preparation, within
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.task import input_width
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_NOISE_MARGIN = 3
_SWEEPS = 10
_VALUE_STEPS, _SLOPE_STEPS, _STEEPEST = 2**15, 2**16, 2**10
_CONSTANT = 1e-6  # a variance that the rounding of values would distort
_USUAL_CORRELATION = 0.3
_SMALLEST_EIGENVALUE = 0.02


class ChainedEquations(Preparation):
    """Linear chained equations, all fitted from the moments of each pair of inputs.

    Sites release the upper triangle of VᵀV, where a row of V is its values (0 if missing) and
    then which of them are known.
    """

    budget_share = 0.15

    kind: Literal["chained-equations"] = "chained-equations"
    name: str = "imputation"
    rounds: Literal[1] = 1

    def problems(self) -> list[str]:
        remedy = 'Use impute="median", or fewer features.'
        return super().problems() or too_large("Model imputation", self.release().size, remedy)

    def describe(self) -> str:
        return "how each column follows from the others, for filling in missing values"

    def release(self) -> RowSums:
        size = self.width * (2 * self.width + 1)
        return RowSums(size, in_cells(size))

    def start(self) -> Tensors:
        slopes = np.zeros((self.width, self.width))
        return {"mean": np.zeros(self.width), "slopes": slopes}

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        width = 2 * self.width
        total = np.zeros((width, width), np.int64)
        for block in blocks(len(rows), width):
            x = rows.x[block].astype(np.float64)
            # Each row becomes integers up to the root of its weight. No product then exceeds the
            # weight, and a block's sums stay below 2^53, where floats are exact.
            roots = np.floor(np.sqrt(rows.patient_weights[block, None]))
            factors = np.rint(np.hstack([within(x), ~np.isnan(x)]) * roots)
            total += (factors.T @ factors).astype(np.int64)
        return total[np.triu_indices(width)]

    def absorb(self, total: Total, state: State) -> Tensors:
        sums, noise = total.values, total.noise
        inputs = self.width
        moments = np.zeros((2 * inputs, 2 * inputs))
        upper = np.triu_indices(2 * inputs)
        moments[upper] = moments.T[upper] = sums
        rows = moments[inputs:, inputs:].clip(max(1e-9, _NOISE_MARGIN * noise))
        means = (moments[:inputs, inputs:] / rows).clip(-1, 1)  # of one input, where both are known
        covariance = moments[:inputs, :inputs] / rows - means * means.T
        if self.setup.rules.min_cell:
            rows, means, covariance = self._coarse(rows, means, covariance)
        error = math.sqrt(3) * noise / rows
        variance = np.maximum(covariance.diagonal(), error.diagonal()).clip(_CONSTANT, 1)
        scale = np.sqrt(np.outer(variance, variance))

        # Shrink each correlation by its uncertainty, so that few rows or much noise give the mean.
        doubt = (error / scale) ** 2 + 1 / rows
        correlation = (covariance / scale).clip(-1, 1) / (1 + doubt / _USUAL_CORRELATION**2)
        correlation *= np.outer(variance > _CONSTANT, variance > _CONSTANT)
        np.fill_diagonal(correlation, 1)
        # Pairs come from different rows and can contradict one another. The most negative
        # eigenvalue shows by how much.
        values, vectors = np.linalg.eigh(correlation)
        values = values.clip(max(_SMALLEST_EIGENVALUE, -2 * values[0]))
        precision = (vectors / values) @ vectors.T / scale
        slopes = np.eye(inputs) - precision / precision.diagonal()[:, None]
        return {"mean": means.diagonal().copy(), "slopes": slopes}

    def _coarse(
        self, patients: Floats, means: Floats, covariance: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Exact moments would give back how many patients have each pair of levels."""
        least = self.setup.rules.min_cell
        enough, counted = patients + ROUNDING >= least, patients.clip(least)
        reach = self.reach(np.sqrt(covariance.diagonal().clip(_CONSTANT)))
        means = coarsened(means, least * reach[:, None] / counted).clip(-1, 1)
        covariance = coarsened(covariance, least * np.outer(reach, reach) / counted)
        return power_of_two(counted) / 2, means * enough, covariance * enough

    def disclose(self, state: State) -> Tensors:
        return {"mean": state["mean"], "slopes": state["slopes"]}

    def inputs(self, x: Inputs, state: State) -> Inputs:
        """Start from the means, then predict each missing input in turn, several times over.

        The arithmetic is on integers, and exact. In floats a row's rounding would depend on its
        place in the batch, and hostile slopes could magnify that into a trace of other patients.
        """
        mean, slopes, intercepts = _equations(state)
        filled = x.copy()
        for rows in blocks(len(x), self.width):
            missing = np.isnan(x[rows])
            values = np.where(missing, mean, np.rint(x[rows].clip(-1, 1) * _VALUE_STEPS))
            gaps = [(i, np.flatnonzero(missing[:, i])) for i in np.flatnonzero(missing.any(axis=0))]
            for place, lacking in gaps * _SWEEPS:
                predicted = (values[lacking] @ slopes[place] + intercepts[place]) / _SLOPE_STEPS
                values[lacking, place] = np.rint(predicted).clip(-_VALUE_STEPS, _VALUE_STEPS)
            filled[rows][missing] = values[missing] / _VALUE_STEPS
        return filled

    def exported_inputs(self, x: Any, state: State) -> Any:
        mean, slopes, intercepts = _equations(state)
        missing = np.isnan(x)
        values = np.where(missing, mean, np.rint(x.clip(-1, 1) * _VALUE_STEPS))
        is_number = [c.bounds for c in self.task.features for _ in range(input_width(c))]
        places = [place for place, bounds in enumerate(is_number) if bounds]
        gaps = [(place, missing & (np.arange(self.width) == place)) for place in places]
        for place, lacking in gaps * _SWEEPS:
            predicted = (values @ slopes[place][:, None] + intercepts[place]) / _SLOPE_STEPS
            values = np.where(lacking, np.rint(predicted).clip(-_VALUE_STEPS, _VALUE_STEPS), values)
        return np.where(missing, values / _VALUE_STEPS, x).astype(np.float32)

    def sentence(self) -> str:
        return "Missing numbers were imputed by linear chained equations."


def _equations(state: State) -> tuple[Floats, Floats, Floats]:
    """The means, slopes and intercepts, as whole steps."""
    mean = np.rint(within(state["mean"]) * _VALUE_STEPS)
    slopes = np.rint(within(state["slopes"], _STEEPEST) * _SLOPE_STEPS)
    return mean, slopes, mean * _SLOPE_STEPS - slopes @ mean
