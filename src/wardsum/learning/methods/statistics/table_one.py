"""Table 1: who is in the cohort, overall and by group."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import Field

from wardsum.data.schema import listed
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, Runner, Setup, State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.methods.statistics import quantiles
from wardsum.learning.methods.statistics.columns import Grouping
from wardsum.learning.methods.statistics.description import Description
from wardsum.learning.methods.statistics.table_result import described
from wardsum.learning.methods.statistics.table_sums import TableSums
from wardsum.learning.methods.statistics.table_variables import (
    NOISE_MARGIN,
    Levels,
    blurred,
    variables_of,
)
from wardsum.learning.outcomes.scorer import enough, three_digits
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors, prefixed, under

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# One for counts and moments, then those that find the quartiles, and one for ranks.
_ROUNDS = 1 + quantiles.ROUNDS + 1


class TableOne(Method):
    """How many patients were excluded, and each column's distribution.

    Args:
        by: A column whose levels are compared, beside the whole cohort.
    """

    is_analysis = True
    protects_one_site = True

    kind: Literal["table-one"] = "table-one"
    name: str = "analysis"
    rounds: int = Field(default=_ROUNDS, ge=1, le=_ROUNDS)
    by: str | None = None

    def within(self, setup: Setup) -> Self:
        """With noise each round would cost ε, so there are no quartiles."""
        return Method.within(self.changed(rounds=1) if setup.noised else self, setup)

    @cached_property
    def _sums(self) -> TableSums:
        grouping = Grouping.of(self.task, self.by, self.task.definitions)
        variables = variables_of(self.task, self.setup.noised)
        return TableSums(grouping, [own for own in variables if own.column != grouping.column])

    @property
    def _columns(self) -> tuple[int, int]:
        """Overall and then each group, by each quantity."""
        return 1 + len(self._sums.grouping.labels), len(self._sums.quantities)

    def named_columns(self) -> list[str]:
        return [self.by] if self.by else []

    def problems(self) -> list[str]:
        if self.rounds not in (1, _ROUNDS):
            return [f"Table 1 takes {_ROUNDS} rounds, or 1 without quartiles"]
        size = self.release().size
        large = too_large("Table 1", size, "List fewer features, or group by fewer levels.")
        return [*large, *islice(self._overlaps(), 1)]

    def _overlaps(self) -> Iterator[str]:
        """Two ways to count by one column may differ by a single patient, in any group."""
        if self.setup.rules.min_cell <= 1 or self.setup.noised:
            return
        counted: dict[str, str] = {}
        for name in (own.column.name for own in self._sums.variables if isinstance(own, Levels)):
            for source in self.task.made_of(name):
                if counted.setdefault(source, name) != name:
                    yield (
                        f"{listed([counted[source], name])} both count patients by "
                        f"{listed([source])}, so they could be subtracted; list only one of them"
                    )

    def describe(self) -> str:
        by = f", by {column.name}" if (column := self._sums.grouping.column) else ""
        if self.setup.noised:
            return f"counts, means and spreads for a table of patient characteristics{by}"
        return (
            f"a table of patient characteristics{by}: counts, means, spreads, quartiles and tests, "
            f"without any count under {self.setup.rules.min_cell} or any that would give one back"
        )

    def release(self) -> RowSums:
        sums = self._sums
        if self.setup.noised:
            cells = 1 + len(sums.variables) + 2 * len(sums.quantities)
            return RowSums(sums.noised_size, in_cells(cells))
        ranks = math.prod(self._columns) * quantiles.EDGES if self.rounds > 1 else 0
        return RowSums(max(sums.size, ranks), reach=max(self.setup.rules.min_cell, 1))

    def start(self) -> Tensors:
        """Counts are ranges: the least that each may be, and then the most."""
        groups, quantities = self._columns
        return {
            "excluded": np.zeros((2, 2)),
            "counts": np.zeros((2, *self._sums.counts_shape)),
            "shown": np.zeros(groups, bool),
            "figures": np.full((groups, quantities, 5), np.nan),  # mean, SD and quartiles
            "partial": np.zeros((groups, quantities), bool),
            "rank_p": np.full(quantities, np.nan),
            "noise": np.zeros(1),
        }

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        if self.setup.noised:
            return self._sums.count_for_noise(rows)
        if "edges" in state:
            own = np.concatenate(list(self._counts_up_to(rows, state)))
        else:
            own = self._sums.count(rows, self.setup.rules.min_cell)
        return np.pad(own, (0, self.release().size - len(own)))

    def _counts_up_to(self, rows: "Rows", state: State) -> Iterator[Integers]:
        groups = self._sums.grouping.places(rows)
        values = [quantity.read(rows) for quantity in self._sums.quantities]
        for column, edges in enumerate(state["edges"]):
            chosen = groups == column - 1 if column else state["groups"][groups]
            for own, own_edges in zip(values, edges, strict=True):
                yield quantiles.count_up_to(own_edges, own[chosen], rows.patient_weights[chosen])

    def absorb(self, total: Total, state: State) -> Tensors:
        """Only working notes change."""
        done = int(state.get("done", 0)) + 1
        if done == 1:
            return self._first_notes(total) | {"done": np.array(done)}
        counts = total.values[: state["edges"].size].reshape(state["edges"].shape)
        if done == _ROUNDS:
            return {"ranks": counts[1:], "done": np.array(done)}
        shown = _with_overall(state["table/moments"], state["groups"])[..., 0]
        intervals = quantiles.narrowed(state["intervals"], counts, state["known"], shown)
        edges = quantiles.edges_in(intervals).reshape(counts.shape)
        if done == _ROUNDS - 1:
            middles = quantiles.quartiles(intervals, shown)[0]
            edges[:] = quantiles.rank_edges(middles, state["spreads"])
        notes = {"intervals": intervals, "edges": edges, "done": np.array(done)}
        if done == 2:
            notes["company"] = quantiles.company(counts, state["known"], shown)
        return notes

    def _first_notes(self, total: Total) -> Tensors:
        if self.setup.noised:
            table = self._sums.noised(total.values)
            groups = table["counts"][0, :, 0] > NOISE_MARGIN * total.noise
            groups[: max(len(self._sums.grouping.levels), 1)] = True
            return prefixed("table", table) | {"groups": groups, "sigma": np.array(total.noise)}
        sums = self._sums.read(total.values)
        table = self._sums.shown(sums, self.setup.rules.min_cell)
        groups = table["counts"][0, :, 0] > 0
        notes = prefixed("table", table) | {"groups": groups}
        # A site that stands alone cannot give counts this fine, and the rest are not the cohort.
        if sums["sites"][1] or self.rounds == 1 or not table["moments"].any():
            return notes
        moments = _with_overall(sums["moments"][..., :3], groups)
        intervals = quantiles.first_intervals(moments)
        return notes | {
            "known": moments[..., 0],
            "spreads": intervals[0, :, 0, 1],
            "intervals": intervals,
            "edges": quantiles.edges_in(intervals).reshape(*self._columns, -1),
        }

    def finished(self, state: State) -> bool:
        return "done" in state and "edges" not in state

    def disclose(self, state: State) -> Tensors:
        if "done" not in state:
            return {}
        table, groups, noise = under("table", state), state["groups"], float(state.get("sigma", 0))
        figures, moments = self.start()["figures"], _with_overall(table["moments"], groups)
        for column, place in np.ndindex(self._columns):
            summed = 1 if column else groups.sum()
            quantity, own = self._sums.quantities[place], moments[column, place]
            figures[column, place, :2] = quantity.mean_and_sd(own, noise * math.sqrt(summed))
        # Without a group that has enough values, the overall figures would be of other patients.
        lacking = (table["moments"][..., 0] == 0) & (
            table["counts"][0][:, self._sums.known_cells] > 0
        )
        figures[0, lacking[groups].any(axis=0)] = np.nan
        partial = _with_overall(table["gaps"], groups) > 0
        shown = {
            "excluded": table["excluded"],
            "counts": table["counts"],
            "shown": np.append(True, groups),
            "figures": figures,
            "partial": partial,
            "noise": np.array([noise]),
        }
        if "ranks" in state:
            whole = ~np.isnan(figures[..., 1]) & ~partial
            figures[..., 2:] = self._quartiles(state["intervals"], moments[..., 0], whole)
            shown["rank_p"] = self._rank_tests(state, whole)
        least = self.setup.rules.min_cell
        for column, place in np.ndindex(self._columns):
            if self._sums.quantities[place].crafted and least > 1:
                own = figures[column, place]
                if "company" in state:
                    own[2:][~enough(state["company"][column, place], least)] = np.nan
                own[:] = blurred(own, moments[column, place, 0])
        return shown

    def _quartiles(self, intervals: Floats, patients: Floats, whole: Flags) -> Floats:
        """To three digits of their spread, where enough patients lie on both sides."""
        found, least = quantiles.quartiles(intervals, patients), self.setup.rules.min_cell
        for column, place in np.ndindex(self._columns):
            quantity, own = self._sums.quantities[place], found[column, place]
            spread = max(own[2] - own[0], 2**12 * intervals[column, place, 0, 1], math.ulp(1))
            decimals = 2 - math.floor(math.log10(spread * quantity.scale * 1.001))
            # First to a finer step, so that the interval's error decides no rounding.
            own[:] = (quantity.centre + quantity.scale * own).round(decimals + 1).round(decimals)
        sides = patients.round()[..., None] * [0.25, 0.5, 0.25] >= least
        return np.where(sides & whole[..., None], found, np.nan)

    def _rank_tests(self, state: State, whole: Flags) -> Floats:
        compared = np.flatnonzero(state["groups"][: len(self._sums.grouping.levels)])
        tests = [
            quantiles.kruskal_wallis(
                state["ranks"][compared, place], state["known"][1 + compared, place]
            )
            if whole[1 + compared, place].all()
            else math.nan
            for place in range(len(self._sums.quantities))
        ]
        return np.array([three_digits(p) for p in tests], float)

    def result(self, state: State) -> Description | None:
        return described(self._sums, self.setup, state) if state["shown"][0] else None

    def sentence(self) -> str:
        if self.setup.noised or not self.by:
            return "Each patient counted once in the table of characteristics."
        return (
            "Each patient counted once in the table of characteristics. Groups were compared by "
            "standardised differences, Welch's test for means, the Kruskal-Wallis test on finely "
            "binned values, and Pearson's chi-squared test."
        )


def _with_overall(values: Floats, groups: Flags) -> Floats:
    """The sum of the chosen groups, and then every group."""
    return np.concatenate([sum(values[groups], np.zeros(values.shape[1:]))[None], values])
