"""Cox's partial likelihood, with Efron's handling of ties, weights and late entry.

A site that is its own stratum has its own risk sets, at exact times. Otherwise the risk sets are
the cohort's, on a common grid, and take a round of their own before each step of the fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.procedure import Advance, Sum, Sums
from wardsum.learning.methods.statistics.regression.model import Derivatives, Fitting, Influence
from wardsum.learning.methods.statistics.regression.newton import Newton
from wardsum.learning.methods.statistics.regression.sample import Block, Sample
from wardsum.learning.methods.statistics.survival.times import Cells, Timing, cell_count
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors

_MOST_EVENTS = 1e8


class _Rows(NamedTuple):
    block: Block
    x: Floats
    scores: Floats
    weights: Floats
    events: Flags
    firsts: Integers
    stops: Integers

    @property
    def risks(self) -> Floats:
        return np.asarray(self.weights * np.exp(self.scores))


class _Ties(NamedTuple):
    """For each cell, over its events in turn. Each faces a risk set that has lost a growing share
    of the tie; `none`, `once` and `twice` are by the powers of that share."""

    logarithm: Floats
    hazard: Floats
    relief: Floats  # of the hazard, for a row that is itself in the tie
    none: Floats
    once: Floats
    twice: Floats


@dataclass
class RiskSets:
    fitting: Fitting
    timing: Timing
    is_own: bool

    @cached_property
    def _cells_and_spans(self) -> tuple[Cells, Flags, Integers, Integers]:
        sample = self.fitting.sample
        rows = self.timing.follow_up(sample.rows).take(sample.order)
        cells = Cells.exact(rows) if self.is_own else Cells.of(self.fitting.state, "model")
        return cells, rows.events, *cells.spans(rows)

    @cached_property
    def _origin(self) -> Floats:
        """A stratum is measured from its first row, so that what is constant in it is exactly 0."""
        origin = np.zeros(self.fitting.model.width)
        for _, x, _ in self.fitting.blocks() if self.is_own else ():
            origin[1:] = x[1:, 0]
            break
        return origin

    def rows(self) -> Iterator[_Rows]:
        _, events, firsts, stops = self._cells_and_spans
        for block, x, weights in self.fitting.blocks():
            x = x - self._origin[:, None]
            own = events[block.rows], firsts[block.rows], stops[block.rows]
            yield _Rows(block, x, self.fitting.coefficients @ x, weights, *own)

    @cached_property
    def own_table(self) -> Floats:
        """For each cell: the terms times the risk, over the rows at risk and over the events; then
        the events' number and weight. The intercept's line is the risk itself."""
        size, width = len(self._cells_and_spans[0]) + 1, self.fitting.model.width
        table = np.zeros((2 * width + 2, size))
        for rows in self.rows():
            weighted, tied = rows.x * rows.risks, rows.stops[rows.events]
            for line, values in zip(table, weighted, strict=False):
                line += np.bincount(rows.stops, values, size)
                if self.timing.entry:
                    line -= np.bincount(rows.firsts, values, size)
            of_events = *weighted[:, rows.events], np.ones(len(tied)), rows.weights[rows.events]
            table[width:] += [np.bincount(tied, values, size) for values in of_events]
        table[:width] = table[:width, ::-1].cumsum(axis=1)[:, ::-1]
        return table[:, 1:]

    @cached_property
    def _table(self) -> tuple[Floats, Floats, Floats, Floats]:
        fitting, width = self.fitting, self.fitting.model.width
        table = self.own_table if self.is_own else fitting.state["fit/risk_sets"][fitting.draw]
        return table[:width], table[width:-2], table[-2], table[-1]

    @cached_property
    def _ties(self) -> _Ties:
        at_risk, tied, counts, weights = self._table
        if not (np.all(counts >= 0) and counts.sum() < _MOST_EVENTS):
            raise OverflowError
        sizes = counts.astype(np.int64)
        cells = np.arange(len(sizes)).repeat(sizes)
        share = (np.arange(len(cells)) - (sizes.cumsum() - sizes)[cells]) / sizes[cells]
        faced, each = at_risk[0, cells] - share * tied[0, cells], weights[cells] / sizes[cells]
        values = np.log(faced), 1 / faced, share / faced, *(share**n / faced**2 for n in range(3))
        return _Ties._make(np.bincount(cells, each * own, len(sizes)) for own in values)

    @cached_property
    def means(self) -> Floats:
        """Of the terms, over the risk sets of each cell's events."""
        at_risk, tied, _, weights = self._table
        return (self._ties.hazard * at_risk - self._ties.relief * tied) / np.where(
            weights, weights, 1
        )

    def derivatives(self) -> Derivatives:
        width, ties = self.fitting.model.width, self._ties
        at_risk, tied, _, weights = self._table
        weight, likelihood, gradient, information = (
            0.0,
            0.0,
            np.zeros(width),
            np.zeros((width,) * 2),
        )
        own = np.zeros(len(weights) + 1)
        for rows in self.rows():
            expected, observed = self._expected(rows), rows.weights * rows.events
            weight += rows.weights.sum()
            likelihood += float(observed @ rows.scores)
            gradient += rows.x @ (observed - expected)
            information += (rows.x * expected) @ rows.x.T
            own += np.bincount(rows.stops, observed, len(own))
        # What belongs to a whole risk set is shared among the sites by their events in it.
        share = own[1:] / np.where(weights, weights, 1)
        none, once, twice = share * ties.none, share * ties.once, share * ties.twice
        information -= (at_risk * none - tied * once) @ at_risk.T
        information -= (tied * twice - at_risk * once) @ tied.T
        return Derivatives(
            weight, likelihood - float(share @ ties.logarithm), gradient, information
        )

    def influences(self) -> Iterator[Influence]:
        (at_risk, tied, _, weights), ties = self._table, self._ties
        if not weights.any():
            return
        drift = ties.none * at_risk - ties.once * tied
        relief, middle = (
            ties.once * at_risk - ties.twice * tied,
            self.means @ weights / weights.sum(),
        )
        for rows in self.rows():
            expected, observed = self._expected(rows), rows.weights * rows.events
            scores = (observed - expected) * rows.x - observed * self.means[:, rows.stops - 1]
            scores += rows.risks * _over_spans(drift, relief, rows)
            yield Influence(
                rows.block, scores, (rows.x - middle[:, None]) * np.sqrt(expected.clip(0))
            )

    def _expected(self, rows: _Rows) -> Floats:
        return rows.risks * _over_spans(self._ties.hazard, self._ties.relief, rows)


def _over_spans(each: Floats, relief: Floats, rows: _Rows) -> Floats:
    """The sum over the cells in which each row is at risk."""
    nothing = np.zeros((*each.shape[:-1], 1))
    reached, relief = (np.concatenate([nothing, own], -1) for own in (each.cumsum(-1), relief))
    spanned = reached[..., rows.stops] - reached[..., rows.firsts]
    return np.asarray(spanned - rows.events * relief[..., rows.stops])


@dataclass(frozen=True)
class PartialLikelihood:
    timing: Timing
    has_intercept = has_dispersion = False

    def tells_within(self, sample: Sample) -> bool:
        return bool(self.timing.follow_up(sample.rows).events[sample.order].any())

    def derivatives(self, fitting: Fitting) -> Derivatives:
        return RiskSets(fitting, self.timing, fitting.model.within).derivatives()

    def influences(self, fitting: Fitting) -> Iterator[Influence]:
        return RiskSets(fitting, self.timing, fitting.model.within).influences()

    def units(self, state: State) -> tuple[float, float]:
        return 0, 1


@dataclass
class NewtonOnCommonRiskSets(Newton):
    """It ends with the risk sets of the final coefficients, which their errors need."""

    timing: Timing
    rounds = 2 * Newton.rounds + 1

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.model.draws, 2 * self.model.width + 2, cell_count("model")

    def sums(self) -> dict[str, Sum]:
        return super().sums() | {"risk_sets": Sum(self._shape, limbs=4)}

    def start(self) -> Tensors:
        return super().start() | {"fit/risk_sets": np.zeros(self._shape), "fit/fresh": np.zeros(1)}

    def measure(self, sample: Sample, state: State) -> Sums:
        if state["fit/fresh"][0]:
            return super().measure(sample, state)
        fittings = self.model.fittings(sample, state)
        return {"risk_sets": [RiskSets(own, self.timing, False).own_table for own in fittings]}

    def overflowed(self, state: State) -> Advance:
        halved = super().overflowed(state)
        changes = halved.changes | {"fit/fresh": np.zeros(1), "fit/climbing": np.ones(1)}
        return Advance(changes, halved.again, halved.failure)

    def absorb(self, sums: Sums, state: State) -> Advance:
        if not state["fit/fresh"][0]:
            climbing = not state["fit/root"].any() or bool(state["fit/climbing"][0])
            return Advance({"fit/risk_sets": sums["risk_sets"], "fit/fresh": np.ones(1)}, climbing)
        stepped = super().absorb(sums, state)
        changes = {"fit/fresh": np.zeros(1), "fit/climbing": np.array([float(stepped.again)])}
        return Advance(stepped.changes | changes, again=True, failure=stepped.failure)
