"""After a Cox model: its concordance, its test of proportional hazards, and its baseline."""

from dataclasses import dataclass, replace

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics import linear_algebra
from wardsum.learning.methods.statistics.procedure import COUNT, Advance, Step, Sum, Sums
from wardsum.learning.methods.statistics.regression.fit import WITHHELD
from wardsum.learning.methods.statistics.regression.model import Fitting, Model
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.methods.statistics.survival.cox import RiskSets
from wardsum.learning.methods.statistics.survival.times import Cells, Timing, cell_count
from wardsum.learning.tensors import Floats, Tensors

_SCORE_BINS = 64


@dataclass
class _Diagnostic(Step):
    """With several imputations, it reads the first."""

    model: Model
    timing: Timing

    def _fitting(self, sample: Sample, state: State) -> Fitting:
        return next(self.model.fittings(sample, state))


class Concordance(_Diagnostic):
    """Harrell's, over all sites' pairs. The first round finds the spread of the scores."""

    rounds = 2

    def sums(self) -> dict[str, Sum]:
        return {"squares": Sum(), "cells": Sum((2, _SCORE_BINS, cell_count("concordance")), COUNT)}

    def start(self) -> Tensors:
        return {"concordance": np.full(1, float(WITHHELD)), "score_spread": np.zeros(1)}

    def measure(self, sample: Sample, state: State) -> Sums:
        from scipy.special import ndtr

        fitting, spread = self._fitting(sample, state), state["score_spread"][0]
        scores = np.concatenate([[], *(fitting.coefficients @ x for _, x, _ in fitting.blocks())])
        if not spread:
            return {"squares": scores @ scores}
        bins = (np.nan_to_num(ndtr(scores / spread)) * _SCORE_BINS).clip(max=_SCORE_BINS - 1)
        rows = self.timing.follow_up(sample.rows).take(sample.order)
        return {"cells": Cells.of(state, "concordance").counts(rows, bins.astype(int), _SCORE_BINS)}

    def absorb(self, sums: Sums, state: State) -> Advance:
        if not state["score_spread"][0]:
            spread = np.sqrt(sums["squares"] / state["census/used"][0]) or 1.0
            return Advance({"score_spread": np.array([spread])}, again=True)
        at_risk, events = sums["cells"]
        others = at_risk - events
        pairs = (events * others.sum(axis=0)).sum()
        concordant = (events * (others.cumsum(axis=0) - others / 2)).sum()
        return Advance({"concordance": np.array([round(concordant / pairs, 4)])} if pairs else {})


class ProportionalHazards(_Diagnostic):
    """Grambsch and Therneau's test of Schoenfeld's residuals against Kaplan-Meier time.

    It discloses a statistic for all terms together, in the intercept's place, and one for each.
    """

    def sums(self) -> dict[str, Sum]:
        width, pairs = self.model.width, (linear_algebra.triangle_size(self.model.width),)
        return {"times": Sum((3,)), "residuals": Sum((2, width)), "products": Sum(pairs)}

    def start(self) -> Tensors:
        return {"proportional_hazards": np.zeros(self.model.width)}

    def measure(self, sample: Sample, state: State) -> Sums:
        sums = {name: np.zeros(kind.shape) for name, kind in self.sums().items()}
        sets = RiskSets(self._fitting(sample, state), self.timing, self.model.within)
        follow_up = self.timing.follow_up(sample.rows).take(sample.order)
        times = state["failure"][Cells.of(state, "curves").spans(follow_up)[1] - 1]
        for rows in sets.rows():
            own = times[rows.block.rows][rows.events]
            residuals = rows.x[:, rows.events] - sets.means[:, rows.stops[rows.events] - 1]
            residuals *= rows.weights[rows.events]
            sums["times"] += [(own**power).sum() for power in range(3)]
            sums["residuals"] += residuals.sum(axis=1), residuals @ own
            sums["products"] += linear_algebra.triangle((residuals * own**2) @ residuals.T)
        return sums

    def absorb(self, sums: Sums, state: State) -> Advance:
        (events, once, twice), fitted = sums["times"], self.model.fitted(state)
        spread, root = twice / events - (once / events) ** 2, state["fit/root"][:, fitted]
        if not (fitted.any() and spread > 1e-12):
            return Advance()
        trend = (sums["residuals"][1] - sums["residuals"][0] * once / events)[fitted]
        inverse = root.T @ root
        scaled, variance = inverse @ trend, inverse * spread
        if self.model.weights:
            products = linear_algebra.square(sums["products"])[np.ix_(fitted, fitted)]
            variance = inverse @ products @ inverse
        statistics = np.zeros(self.model.width)
        statistics[fitted] = scaled**2 / variance.diagonal()
        statistics[0] = scaled @ np.linalg.pinv(variance, hermitian=True) @ scaled
        return Advance({"proportional_hazards": statistics})


class Baseline(_Diagnostic):
    """Breslow's cumulative hazard at the horizon, over all sites together.

    It discloses whether there is one, and its logarithm for a row whose terms are all zero.
    """

    def sums(self) -> dict[str, Sum]:
        return {"cells": Sum((2, cell_count("model")), limbs=4)}

    def start(self) -> Tensors:
        return {"baseline": np.zeros(2)}

    def measure(self, sample: Sample, state: State) -> Sums:
        fitting = replace(self._fitting(sample, state), coefficients=_pooled(state))
        return {"cells": RiskSets(fitting, self.timing, False).own_table[[0, -1]]}

    def absorb(self, sums: Sums, state: State) -> Advance:
        at_risk, events = sums["cells"]
        counts = (events > 0) & (Cells.of(state, "model").ends <= (self.timing.horizon or 0))
        if not (counts.any() and state["at_horizon"][0]):
            return Advance()
        centre, scale = (state[name][self.model.places] for name in ("centre", "scale"))
        hazard = (events[counts] / at_risk[counts]).sum()
        return Advance(
            {"baseline": np.array([1, np.log(hazard) - _pooled(state) @ (centre / scale)])}
        )


def _pooled(state: State) -> Floats:
    return np.asarray(state["fit/trial"].mean(axis=0))
