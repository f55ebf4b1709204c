"""Table 1: who is in the cohort, overall and by group. Each site withholds its own small cells."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column, listed
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.methods.statistics.columns import Grouping, levels_of, places
from wardsum.learning.methods.statistics.description import Count, Description, Summary, Variable
from wardsum.learning.methods.statistics.suppression import (
    least_cell,
    lower_bounds,
    without_rare_values,
)
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

Flags = NDArray[np.bool_]

# The sum and squares of so short an integer would give away how many rows have each value.
_MOST_INTEGER_LEVELS = 6
_EXCLUSIONS = 2
_VARIANCE_STEP = 4 / 2**30  # the most that truncating each row adds to a variance
_NOISE_MARGIN = 3


@dataclass(frozen=True)
class _Levels:
    """Its cells: the rows at each level, then those missing."""

    column: Column
    levels: tuple[str, ...]
    is_outcome: bool = False
    cells_per_row = 1

    @property
    def width(self) -> int:
        return len(self.levels) + 1

    def read(self, sample: "Rows") -> Integers:
        return sample.y if self.is_outcome else places(self.column, self.levels, sample.frame)

    def count(
        self, values: NDArray[np.generic], weights: Integers, unit: int, least: int
    ) -> tuple[Integers, Flags]:
        cells = np.zeros(self.width, np.int64)
        np.add.at(cells, values.astype(np.int64), weights)
        bounds, flags = lower_bounds(cells // unit, least)
        return np.where(flags, bounds * unit, cells), flags

    def summary(self, cells: Floats, flags: Flags, size: Count, noise: float) -> Summary:
        *levels, missing = map(_count, cells, flags)
        known = _count(cells[:-1].sum(), flags[:-1].any())
        if self.is_outcome:
            return Summary(known=size, missing=Count(value=0), levels=tuple(levels))
        if not noise and not size.at_least and not missing.at_least:
            known = Count(value=size.value - missing.value)
        return Summary(known=known, missing=missing, levels=tuple(levels))


@dataclass(frozen=True)
class _Quantity:
    """Its cells: the rows known and missing, then the sum and squares, from -1 to 1."""

    column: Column
    levels = ()
    cells_per_row = 3
    width = 4

    @property
    def _middle_and_radius(self) -> tuple[float, float]:
        assert self.column.bounds
        low, high = self.column.bounds
        return (low + high) / 2, max((high - low) / 2, math.ulp(0))

    def read(self, sample: "Rows") -> Floats:
        middle, radius = self._middle_and_radius
        return np.clip(numbers(self.column, sample.frame) - middle, -radius, radius) / radius

    def count(
        self, values: NDArray[np.generic], weights: Integers, unit: int, least: int
    ) -> tuple[Integers, Flags]:
        known = np.flatnonzero(~np.isnan(values))
        counts = np.array([weights[known].sum(), weights.sum() - weights[known].sum()])
        bounds, flags = lower_bounds(counts // unit, least)
        if flags.any():
            counts = bounds * unit
            # The sums must be over as many rows as the site admits to. They are evenly spaced,
            # since a file may be sorted.
            known = known[(2 * np.arange(bounds[0]) + 1) * len(known) // (2 * max(bounds[0], 1))]
        taken = values[known].astype(np.float64)
        summed = without_rare_values(taken, least)
        altered = flags[0] or not np.array_equal(summed, taken)
        # The cast truncates toward zero, so rounding adds nothing to the sensitivity.
        sums = (np.stack([summed, summed**2]) * weights[known]).astype(np.int64).sum(axis=1)
        return np.append(counts, sums), np.append(flags, [altered, altered])

    def summary(self, cells: Floats, flags: Flags, size: Count, noise: float) -> Summary:
        known, missing = map(_count, cells[:2], flags[:2])
        rows, first, second = cells[0], cells[2], cells[3]
        mean = deviation = None
        if rows > max(0.5, _NOISE_MARGIN * noise):
            middle, radius = self._middle_and_radius
            mean = middle + radius * float(np.clip(first / rows, -1, 1))
            variance = min(second / rows - (first / rows) ** 2, 1)
            if rows > 1.5 and (not noise or variance > _NOISE_MARGIN * noise / rows):
                variance = variance if variance > _VARIANCE_STEP else 0
                deviation = radius * math.sqrt(variance * rows / (rows - 1))
        return Summary(known=known, missing=missing, mean=mean, sd=deviation, partial=flags[2])

    def is_coarse(self, summary: Summary) -> bool:
        """Whether the grid's step can move the SD by more than about a thousandth."""
        floor = self._middle_and_radius[1] * math.sqrt(500 * _VARIANCE_STEP)
        return summary.sd is not None and summary.sd < floor


class TableOne(Method):
    """Exclusion counts, and each column's distribution.

    Args:
        by: A column whose levels are compared, beside the whole cohort.
    """

    protects_one_site = True

    kind: Literal["table-one"] = "table-one"
    name: str = "analysis"
    rounds: Literal[1] = 1
    by: str | None = None

    @cached_property
    def _groups(self) -> Grouping:
        return Grouping.of(self.task, self.by, self.task.definitions)

    @cached_property
    def _variables(self) -> list[_Levels | _Quantity]:
        variables: list[_Levels | _Quantity] = []
        for column in self.task.features:
            levels = levels_of(column, _MOST_INTEGER_LEVELS)
            variables.append(_Levels(column, levels) if levels else _Quantity(column))
        variables.append(_Levels(self.task.outcome.column, self.task.classes, is_outcome=True))
        return [variable for variable in variables if variable.column != self._groups.column]

    @cached_property
    def _edges(self) -> list[int]:
        return list(accumulate((variable.width for variable in self._variables), initial=1))

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self._groups.labels), self._edges[-1]

    @property
    def size(self) -> int:
        return 2 * (_EXCLUSIONS + math.prod(self._shape))

    def named_columns(self) -> list[str]:
        return [self.by] if self.by else []

    def problems(self) -> list[str]:
        return too_large("Table 1", self.size, "List fewer features, or group by fewer levels.")

    def describe(self) -> str:
        return "counts, means and spreads for a table of patient characteristics"

    def release(self) -> RowSums:
        """The two exclusion counts; each group's size and its variables' cells; a flag for each.

        The overall column is the sum of the groups, never a release of its own, so it gives back
        nothing that a group withheld.
        """
        cells = 1 + sum(variable.cells_per_row for variable in self._variables)
        return RowSums(self.size, in_cells(cells))

    def start(self) -> Tensors:
        return {"sums": np.zeros(self.size), "noise": np.zeros(1)}

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        unit, least = rows.unit, least_cell(rows.site_min_cell or self.setup.rules.min_cell)
        released = np.zeros((2, self.size // 2), np.int64)
        for place, weight in enumerate(rows.excluded):
            released[:, place] = (0, 1) if 0 < weight < least * unit else (weight, 0)
        cells, flags = (half[_EXCLUSIONS:].reshape(self._shape) for half in released)

        group_of = self._groups.places(rows)
        ends = np.bincount(group_of, minlength=len(cells)).cumsum()
        members = {}
        for group, chosen in enumerate(np.split(np.argsort(group_of, kind="stable"), ends[:-1])):
            if 0 < len(chosen) < least:
                flags[group] = 1
            elif len(chosen):
                members[group] = chosen
                cells[group, 0] = rows.weights[chosen].sum()
        for variable, span in self._spans():
            values = variable.read(rows)
            for group, chosen in members.items():
                counted = variable.count(values[chosen], rows.weights[chosen], unit, least)
                cells[group, span], flags[group, span] = counted
        released[1] *= unit
        return released.ravel()

    def absorb(self, total: Total, state: State) -> Tensors:
        return {"sums": total.values, "noise": np.array([total.noise], np.float64)}

    def disclose(self, state: State) -> Tensors:
        return {"sums": state["sums"], "noise": state["noise"]}

    def result(self, state: State) -> Description:
        noise = float(state["noise"][0])
        sums, flagging_sites = state["sums"].reshape(2, -1)
        withheld = (flagging_sites > 0.5) & (noise == 0)
        cells, flags = (part[_EXCLUSIONS:].reshape(self._shape) for part in (sums, withheld))
        groups = [("Overall", cells.sum(axis=0), flags.max(axis=0), noise * math.sqrt(len(cells)))]
        if self._groups.column:
            groups += [
                (label, cells[group], flags[group], noise)
                for group, label in enumerate(self._groups.labels)
                if group < len(self._groups.levels)
                or flags[group, 0]
                or cells[group, 0] > _NOISE_MARGIN * noise
            ]
        sizes = [_count(values[0], marks[0]) for _, values, marks, _ in groups]
        variables, coarse = [], []
        for variable, span in self._spans():
            summaries = tuple(
                variable.summary(values[span], marks[span], size, deviation)
                for (_, values, marks, deviation), size in zip(groups, sizes, strict=True)
            )
            name, unit, levels = variable.column.name, variable.column.unit, variable.levels
            variables.append(Variable(name=name, unit=unit, levels=levels, groups=summaries))
            if isinstance(variable, _Quantity) and variable.is_coarse(summaries[0]):
                coarse.append(name)
        return Description(
            filtered_out=_count(sums[0], withheld[0]),
            outcome_unknown=_count(sums[1], withheld[1]),
            groups=tuple(label for label, *_ in groups),
            sizes=tuple(sizes),
            variables=tuple(variables),
            noise=noise,
            notes=tuple(_notes(bool(withheld.any()), noise, groups[0][3], coarse)),
        )

    def _spans(self) -> Iterator[tuple[_Levels | _Quantity, slice]]:
        return zip(self._variables, (slice(*pair) for pair in pairwise(self._edges)), strict=True)


def _count(value: float, flagged: bool | np.bool_) -> Count:
    return Count(value=max(0, round(value)), at_least=bool(flagged))


def _notes(withheld: bool, noise: float, overall_noise: float, coarse: list[str]) -> Iterator[str]:
    yield "Percentages are of the rows not missing. A value beyond its bounds counts as the bound."
    if withheld:
        yield (
            "≥ marks a lower bound: a site withheld a count below its owner's minimum, or lowered "
            "another so that subtraction cannot give it back. ≈ marks a figure that lacks the rows "
            "withheld, or in which a site levelled a few values that stood out from equal ones."
        )
    if noise:
        overall = f" ({overall_noise:,.1f} overall)" if overall_noise > noise else ""
        yield (
            f"Every figure carries privacy noise, with a standard deviation of {noise:,.1f} on "
            f"each count{overall}, and a patient's rows together count once. A mean or SD that "
            "the noise would swamp is left out."
        )
    if coarse:
        yield (
            f"The SD of {listed(coarse)} is imprecise, because the values hardly vary within "
            "their bounds. Narrower bounds in the schema would sharpen it."
        )
