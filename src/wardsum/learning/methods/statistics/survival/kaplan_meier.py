"""Kaplan-Meier estimates and the log-rank test, from counts of rows at risk and of events."""

import numpy as np

from wardsum.learning.methods.statistics.regression.fit import WITHHELD
from wardsum.learning.tensors import Floats

Z_95 = 1.959963984540054


def survival_of(at_risk: Floats, events: Floats) -> Floats:
    return np.cumprod(1 - events / at_risk.clip(1))


def with_interval(at_risk: Floats, events: Floats) -> Floats:
    """Survival, and its 95% interval from Greenwood's variance on the log-log scale."""
    survival = survival_of(at_risk, events)
    greenwood = np.cumsum(events / (at_risk * (at_risk - events)).clip(at_risk.clip(1)))
    logarithm = np.log(np.where((survival > 0) & (survival < 1), survival, 0.5))
    factor = np.exp(-Z_95 * np.sqrt(greenwood) / logarithm)
    return np.array([survival, survival**factor, survival ** (1 / factor)])


def medians(times: Floats, bands: Floats) -> Floats:
    """When survival, and each end of its interval, first reaches a half."""
    reached = bands <= 0.5 + 1e-12
    return np.where(reached.any(axis=1), times[reached.argmax(axis=1)], WITHHELD)


def log_rank(at_risk: Floats, events: Floats) -> tuple[float, int]:
    """The statistic and its degrees of freedom. There is a line for each group."""
    everyone, all_events = at_risk.sum(axis=0), events.sum(axis=0)
    shares = at_risk / everyone.clip(1)
    excess = (events - shares * all_events).sum(axis=1)
    spread = shares * all_events * (everyone - all_events) / (everyone - 1).clip(1)
    values, vectors = np.linalg.eigh(np.diag(spread.sum(axis=1)) - spread @ shares.T)
    counts = values > 1e-9 * max(values.max(initial=0), 1)
    return float(((excess @ vectors)[counts] ** 2 / values[counts]).sum()), int(counts.sum())
