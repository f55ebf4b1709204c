"""Kaplan-Meier curves under noise, from one noised count of exits on a public grid of times."""

import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.methods.statistics.procedure import Status
from wardsum.learning.methods.statistics.regression.fit import WITHHELD
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.methods.statistics.survival.curves import no_curves
from wardsum.learning.methods.statistics.survival.kaplan_meier import Z_95
from wardsum.learning.methods.statistics.survival.times import Timing
from wardsum.learning.tensors import Floats, Integers, Tensors

MOST_INTERVALS = 100
# A curve ends where those still at risk are fewer than this many deviations of their noise.
_CLEAR = 3


def suited_intervals(noise: float, patients: float) -> int:
    """More would add more noise to a curve than they show of its shape."""
    return min(max(round(math.sqrt(patients / max(noise, 1e-9))), 5), MOST_INTERVALS)


@dataclass
class NoisedCurves:
    timing: Timing
    intervals: int
    rounds = 1

    @cached_property
    def grid(self) -> Floats:
        """The intervals' ends: multiples of a round step, up to the time's upper bound."""
        column = self.timing.time.column
        top = column.bounds[1] if column.bounds else max(map(float, column.levels))
        finest = max(top / self.intervals, 1e-12 if column.kind == "number" else 1)
        power = Decimal(finest).adjusted()
        step = next(m for m in (1, 2, 3, 5, 10) if float(f"{m}e{power}") >= finest)
        ends = [float(f"{step * number}e{power}") for number in range(1, self.intervals + 1)]
        return np.array([*(end for end in ends if end < top), top])

    @property
    def _shape(self) -> tuple[int, int, int]:
        return len(self.timing.labels), 2, len(self.grid)

    def release(self) -> RowSums:
        return RowSums(math.prod(self._shape), in_cells(1))

    def start(self) -> Tensors:
        return no_curves(len(self.timing.labels)) | {"status": np.zeros(1)}

    def measure(self, sample: Sample, rows: int, state: State) -> Integers:
        """A censored row is at risk in the intervals whose middle it passed."""
        times, _, events = self.timing.follow_up(sample.rows)
        events = events & (times <= self.grid[-1])
        middles = self.grid - np.diff(self.grid, prepend=0) / 2
        last = np.where(
            events, np.searchsorted(self.grid, times), np.searchsorted(middles, times) - 1
        )
        counted = self.timing.eligible(sample.rows) & (last >= 0)
        cells = self.timing.groups(sample.rows), events.astype(int), last
        exits = np.zeros(self._shape, np.int64)
        np.add.at(exits, tuple(own[counted] for own in cells), sample.rows.weights[counted])
        return exits.ravel()

    def absorb(self, total: Total, state: State) -> Tensors:
        exits, shown = total.values.reshape(self._shape), no_curves(self._shape[0])
        groups = [(exits.sum(axis=0), total.noise * math.sqrt(len(exits)))]
        groups += [(own, total.noise) for own in exits] if self.timing.by else []
        for place, (own, noise) in enumerate(groups):
            curve = self._curve(own[0], own[1], noise)
            shown["curves"][place, :, : curve.shape[1]] = curve
            shown["medians"][place] = [_crossing(curve[0], band) for band in curve[4:]]
        return shown | {"status": np.array([float(Status.DONE)])}

    def _curve(self, censored: Floats, events: Floats, noise: float) -> Floats:
        at_risk, later = (censored + events)[::-1].cumsum()[::-1], np.arange(len(events), 0, -1)
        clear = at_risk - events > np.maximum(_CLEAR * noise * np.sqrt(2 * later), 0.5)
        steps = int(np.logical_and.accumulate(clear).sum())
        entering, leaving = at_risk[:steps], (at_risk - events)[:steps]
        survival = np.cumprod(leaving / entering)
        # How each step's logarithm moves with each noised count, for the delta method.
        places = np.arange(len(events)) - np.arange(steps)[:, None]
        by_censored = (places >= 0) * (1 / leaving - 1 / entering)[:, None]
        by_events = (places > 0) / leaving[:, None] - (places >= 0) / entering[:, None]
        slopes = np.hstack([by_censored, by_events]).cumsum(axis=0)
        greenwood = np.cumsum(1 / leaving - 1 / entering).clip(0)
        reach = Z_95 * survival * np.sqrt(greenwood + noise**2 * (slopes**2).sum(axis=1))
        # Noise can make a curve rise. The mean of its upper and lower envelope does not.
        falling = np.minimum.accumulate(survival) + np.maximum.accumulate(survival[::-1])[::-1]
        bands = np.array([falling / 2, survival - reach, survival + reach]).clip(0, 1)
        bands[1:] = np.minimum(bands[0], bands[1]), np.maximum(bands[0], bands[2])
        counts = np.array([at_risk, events, censored])[:, :steps].round().clip(0)
        return np.vstack([self.grid[:steps], counts, bands])


def _crossing(times: Floats, survival: Floats) -> float:
    """Where the straight lines between its points first reach a half."""
    if not (reached := np.flatnonzero(survival <= 0.5)).size:
        return WITHHELD
    around = slice(reached[0], reached[0] + 2)
    return float(np.interp(-0.5, -np.append(1, survival)[around], np.append(0, times)[around]))
