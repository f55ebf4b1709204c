"""Centring and scaling a table's inputs by the cohort's own moments."""

from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from wardsum.learning.methods.arithmetic import coarsened, power_of_two
from wardsum.learning.methods.limits import blocks
from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.prepare.inputs import Inputs, Preparation, within
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.task import input_width
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

LARGEST_SCORE = 10
# A measurement's standard deviation is taken to be this much of half its declared range.
_USUAL_SPREAD = 0.35
# With noise, a rare level is not stretched: its patients' gradients would only be clipped more.
_LEAST_LEVEL_SPREAD = 0.5


class Scaling(Preparation):
    """Each input's sum and, with `variances`, its squares and its column's count."""

    budget_share = 0.1
    protects_one_site = True

    kind: Literal["scaling"] = "scaling"
    name: str = "scaling"
    rounds: Literal[1] = 1
    variances: bool = True

    def problems(self) -> list[str]:
        if not (self.variances or self.setup.noised):
            return ["without noise, scaling takes variances too"]
        return super().problems()

    def describe(self) -> str:
        rounded = "" if self.setup.noised else "rounded "
        return f"each column's {rounded}mean and spread, for scaling"

    def release(self) -> RowSums:
        """A row adds to one input of each column, however many levels it has."""
        columns = len(self.task.features)
        if not self.variances:
            return RowSums(self.width, in_cells(columns))
        return RowSums(2 * self.width + columns, in_cells(3 * columns))

    def tuned(self, noise: float, patients: float) -> Self:
        """Variances are worth their share of ε only if the noise leaves two digits of them."""
        return self.changed(variances=self.variances and noise <= patients / 200)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        total = np.zeros(self.release().size, np.int64)
        firsts = np.cumsum(self._widths) - self._widths
        for block in blocks(len(rows), len(total)):
            values = within(rows.x[block].astype(np.float64))
            # The sensitivity must hold even if an earlier step has spread a level over inputs.
            in_column = np.add.reduceat(np.abs(values), firsts, axis=1).clip(1)
            cells = values = values / np.repeat(in_column, self._widths, axis=1)
            if self.variances:
                cells = np.hstack([values, values**2, ~np.isnan(rows.x[block][:, firsts])])
            # The cast truncates toward zero, so rounding adds nothing to the sensitivity.
            total += (cells * rows.patient_weights[block, None]).astype(np.int64).sum(axis=0)
        return total

    def start(self) -> Tensors:
        return {"centre": np.zeros(self.width, "f4"), "scale": np.ones(self.width, "f4")}

    def absorb(self, total: Total, state: State) -> Tensors:
        centre, scale = self._from_moments(total) if self.variances else self._from_sums(total)
        return {"centre": centre.astype("f4"), "scale": scale.astype("f4")}

    def disclose(self, state: State) -> Tensors:
        return {"centre": state["centre"], "scale": state["scale"]}

    def inputs(self, x: Inputs, state: State) -> Inputs:
        """A missing value becomes the centre, and a far outlier is pulled in."""
        with np.errstate(all="ignore"):
            scores: Inputs = np.nan_to_num((x - state["centre"]) / state["scale"], copy=False)
        return scores.clip(-LARGEST_SCORE, LARGEST_SCORE, out=scores)

    def sentence(self) -> str:
        return (
            f"Inputs were standardised and held within {LARGEST_SCORE} standard deviations of "
            "their means, and any number still missing was set to its mean."
        )

    def _from_moments(self, total: Total) -> tuple[Floats, Floats]:
        first, second, counts = np.split(total.values, [self.width, 2 * self.width])
        counts = np.repeat(counts, self._widths).clip(max(1, total.noise))
        mean = (first / counts).clip(-1, 1)
        variance = (second / counts - mean**2).clip(3 * total.noise / counts, 1)
        if total.noise:
            variance = np.where(self._measured, variance, variance.clip(_LEAST_LEVEL_SPREAD**2))
        varies = variance > 1e-7
        if least := self.setup.rules.min_cell:
            # Exact moments would give back the counts of levels, of a small one by subtraction.
            reach = self.reach(np.where(varies, np.sqrt(variance), 1))
            effect = least * reach / counts.clip(least)
            mean = coarsened(mean, effect).clip(-1, 1)
            variance = coarsened(variance, effect * reach).clip(power_of_two(effect * reach) / 2)
        return mean, np.where(varies, np.sqrt(variance.clip(max=1)), 1)

    def _from_sums(self, total: Total) -> tuple[Floats, Floats]:
        """Means shrunk by their noise. Categories fill their range; measurements seldom do."""
        mean, error = total.values / total.patients, (total.noise / total.patients) ** 2
        signal = max(float(np.mean(mean**2)) - error, 0)
        trust = signal / (signal + error) if error else 1
        return (trust * mean).clip(-1, 1), np.where(self._measured, _USUAL_SPREAD, 1.0)

    @property
    def _widths(self) -> Integers:
        return np.array([input_width(column) for column in self.task.features], np.int64)

    @property
    def _measured(self) -> Flags:
        """The inputs that are quantities, not levels or grades."""
        measured = [
            column.kind == "number" or bool(column.bounds and np.ptp(column.bounds) > 10)
            for column in self.task.features
        ]
        return np.repeat(measured, self._widths)
