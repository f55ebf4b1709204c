"""Splines' knots: round numbers near the quantiles of the cohort's patients."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.procedure import COUNT, Advance, Step, Sum, Sums, whole
from wardsum.learning.methods.statistics.regression.design import Factor
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Floats, Integers, Tensors

_BITS = 8  # of a quantile, which each round finds
_OUTER = {3: 0.1, 7: 0.025}  # Harrell's outer quantiles; otherwise 0.05
_FINER_THAN_GAPS = 4


@dataclass
class Knots(Step):
    """Each round counts the patients by the next bits of their value, among those that lead to
    each quantile. So it needs no bounds."""

    factors: list[Factor]
    min_cell: int
    rounds = 5

    @property
    def _knots(self) -> int:
        return sum(factor.variable.knot_count for factor in self.factors)

    def sums(self) -> dict[str, Sum]:
        return {"patients": Sum((self._knots, 1 + 2**_BITS), COUNT)}

    def start(self) -> Tensors:
        return {"knots/leading": np.zeros(self._knots), "knots/round": np.zeros(1)}

    def measure(self, sample: Sample, state: State) -> Sums:
        done = whole(state["knots/round"][0], 0, self.rounds - 1)
        shares, counts = (1 / sample.visits).repeat(sample.visits), []
        leading = iter(state["knots/leading"])
        for factor in self.factors:
            values = sample.values(factor)
            known = ~np.isnan(values)
            keys = _keys(values[known]) >> _BITS * (self.rounds - 1 - done)
            for _ in range(factor.variable.knot_count):
                # The first cell takes all that is below, and one past the end all that is above.
                first = whole(next(leading), 0, 2**40) << _BITS
                cells = (keys - first + 1).clip(0, 1 + 2**_BITS)
                counts.append(np.bincount(cells, shares[known], 2 + 2**_BITS)[:-1])
        return {"patients": counts}

    def absorb(self, sums: Sums, state: State) -> Advance:
        reached, done = sums["patients"].cumsum(axis=1), state["knots/round"] + 1
        ranks = self._ranks(reached[:, -1]) if done[0] == 1 else state["knots/ranks"]
        digits = (reached[:, 1:] < ranks[:, None]).sum(axis=1).clip(max=2**_BITS - 1)
        leading = state["knots/leading"] * 2**_BITS + digits
        changes = {"knots/leading": leading, "knots/round": done, "knots/ranks": ranks}
        if done[0] < self.rounds:
            return Advance(changes, again=True)
        knots, quantiles = state["knots"].copy(), iter(_values(leading.astype(np.int64)))
        for factor in self.factors:
            own = np.array([next(quantiles) for _ in range(factor.variable.knot_count)])
            knots[factor.number, : len(own)] = _rounded(own)
        return Advance(changes | {"knots": knots})

    def _ranks(self, patients: Floats) -> Floats:
        shares = []
        for factor in self.factors:
            count = factor.variable.knot_count
            outer = _OUTER.get(count, 0.05)
            shares += [outer + (1 - 2 * outer) * place / (count - 1) for place in range(count)]
        least = np.minimum(self.min_cell + 0.5, patients / 2)
        return np.asarray((patients * shares).clip(least, patients - least))


def _keys(values: Floats) -> Integers:
    """The leading 40 bits of each value, as whole numbers in the same order."""
    bits = (values + 0.0).view(np.int64) >> 24
    return np.where(bits < 0, -1 - bits, bits + 2**39)


def _values(keys: Integers) -> Floats:
    bits = np.where(keys < 2**39, -1 - keys, keys - 2**39)
    return np.nan_to_num((bits << 24).view(np.float64), posinf=0, neginf=0)


def _rounded(quantiles: Floats) -> list[float]:
    """As coarse as keeps them apart, so that a knot is not a patient's own value."""
    gaps = np.diff(np.unique(quantiles))
    if len(gaps) < 2:
        return [0.0] * len(quantiles)
    digits = -Decimal(gaps.min() / _FINER_THAN_GAPS).adjusted()
    return [round(float(value), digits) for value in quantiles]
