"""Kaplan-Meier curves from counts of events and censorings on a public grid of times."""

import math
from typing import Self

import numpy as np

from wardsum.data.schema import Column
from wardsum.learning.methods.statistics.fit import Z_95
from wardsum.learning.tensors import Floats
from wardsum.record import Record

_MOST_STEPS = 500


def time_grid(time: Column) -> Floats:
    """Multiples of the finest round step that covers the bounds in few enough steps."""
    assert time.bounds
    low, high = time.bounds
    finest = max((high - low) / _MOST_STEPS, 1 if time.kind == "integer" else 1e-12)
    digits = math.floor(math.log10(finest))
    step = next(m * 10.0**digits for m in (1, 2, 5, 10) if m * 10.0**digits >= finest)
    multiples = float(math.floor(low / step)) + np.arange(math.ceil((high - low) / step) + 2)
    # Rounded, so that a time written as 0.3 lies on the grid and not just past it.
    grid: Floats = (multiples * step).round(max(0, -digits))
    return np.append(grid[grid < high], high)


class Curve(Record):
    """A step at each time with an event or a censoring. Survival is 1 before the first."""

    group: str
    times: tuple[float, ...]
    at_risk: tuple[int, ...]
    events: tuple[int, ...]
    censored: tuple[int, ...]
    survival: tuple[float, ...]
    low: tuple[float, ...]  # 95%, from Greenwood's variance on the log-log scale
    high: tuple[float, ...]

    @classmethod
    def of(cls, group: str, grid: Floats, censored: Floats, events: Floats) -> Self:
        used = censored + events > 0.5
        censored, events = censored[used].round(), events[used].round()
        at_risk = (censored + events)[::-1].cumsum()[::-1]
        survival = np.cumprod(1 - events / at_risk)
        greenwood = np.cumsum(events / (at_risk * (at_risk - events).clip(1)))
        logarithm = np.log(np.where((survival > 0) & (survival < 1), survival, 0.5))
        factor = np.exp(-Z_95 * np.sqrt(greenwood) / logarithm)
        return cls(
            group=group,
            times=grid[used].tolist(),
            at_risk=at_risk.tolist(),
            events=events.tolist(),
            censored=censored.tolist(),
            survival=survival.tolist(),
            low=(survival**factor).tolist(),
            high=(survival ** (1 / factor)).tolist(),
        )

    @property
    def median(self) -> float | None:
        steps = zip(self.times, self.survival, strict=True)
        return next((time for time, alive in steps if alive <= 0.5 + 1e-12), None)

    def at(self, time: float) -> tuple[float, float, float, int]:
        """Survival, its interval, and the rows still at risk."""
        last = int(np.searchsorted(self.times, time, side="right")) - 1
        at_risk = (*self.at_risk, 0)[np.searchsorted(self.times, time)]
        if last < 0:
            return 1, 1, 1, at_risk
        return self.survival[last], self.low[last], self.high[last], at_risk
