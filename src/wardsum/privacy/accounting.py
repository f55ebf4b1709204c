"""From planned releases to ε, and back, for one patient added or removed.

A site runs this on a researcher's numbers. Every shortcut taken to bound the work can only raise ε.
dp-accounting and SciPy take a second to import, so they are imported where they are used.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from wardsum.errors import WardsumError

MAX_RELEASES = 10**6
MAX_DISTINCT_EVENTS = 32

# Less noise than this counts as none, and more counts as this much.
_LEAST_MULTIPLIER, _MOST_MULTIPLIER = 1e-6, 1e9
# The numerical method gives no credit for a lower rate, and is not tried with less noise.
_PLD_LEAST_RATE, _PLD_LEAST_MULTIPLIER = 1e-6, 0.1
_PLD_FINEST_INTERVAL = 1e-5
_PLD_EVENT_POINTS, _PLD_COMPOSED_POINTS = 10_000, 200_000


@dataclass(frozen=True)
class Event:
    """`count` releases, each with noise of `multiplier` times its sensitivity.

    Each release sees a Poisson sample of the patients, drawn at `rate`.
    """

    mechanism: Literal["gaussian", "laplace"]
    multiplier: float
    count: int
    rate: float = 1.0

    def __post_init__(self) -> None:
        if not (
            self.mechanism in ("gaussian", "laplace")
            and 0 <= self.multiplier < math.inf
            and isinstance(self.count, int)
            and self.count >= 0
            and 0 <= self.rate <= 1
        ):
            raise WardsumError(
                f"{self} cannot be accounted for.",
                "Use Gaussian or Laplace noise, a finite multiplier and a whole count that are "
                "not negative, and a rate from 0 to 1.",
            )


def epsilon(events: Sequence[Event], delta: float) -> float:
    """An upper bound on the ε of all the events together; infinite if there is none."""
    if not 0 <= delta < 1:
        raise WardsumError(f"δ is {delta}.", "Use a δ that is at least 0 and below 1, like 1e-5.")
    return _bound(merged(events), delta)


@lru_cache(maxsize=1024)  # The sites of a cohort and the folds of a study mostly share one plan.
def _bound(events: tuple[Event, ...], delta: float) -> float:
    if any(event.multiplier < _LEAST_MULTIPLIER for event in events):
        return math.inf
    bound = _closed_form(events, delta)
    exact = all(event.mechanism == "gaussian" and event.rate == 1 for event in events)
    if exact or any(event.multiplier < _PLD_LEAST_MULTIPLIER for event in events):
        return bound
    return min(bound, _by_loss_distribution(events, delta))


_spent = epsilon  # `calibrate` has an argument of the same name.


def calibrate(events: Sequence[Event], epsilon: float, delta: float) -> float:
    """The smallest factor on all multipliers, within 0.1%, that keeps the events to `epsilon`."""
    from scipy.optimize import brentq

    multipliers = [event.multiplier for event in events if event.count and event.rate]
    if not (0 < epsilon < math.inf and min(multipliers, default=0) >= _LEAST_MULTIPLIER):
        raise WardsumError(
            f"There is no noise to calibrate to ε = {epsilon}.",
            "Use a finite ε above zero, and plan at least one release, each with noise.",
        )

    def excess(log_factor: float) -> float:
        spent = _spent(scaled(events, math.exp(log_factor)), delta)
        # Aim a hair low, so that a site whose arithmetic rounds differently still agrees.
        return math.log(min(max(spent / epsilon, 1e-9), 1e9)) + 1e-7

    low = high = -math.log(min(multipliers))
    most = high + math.log(_MOST_MULTIPLIER)
    while excess(high) > 0:
        if high > most:
            raise WardsumError(
                f"No amount of noise reaches ε = {epsilon} with δ = {delta}.",
                "Raise ε or δ. Gaussian noise needs a δ above zero.",
            )
        low, high = high, high + 1
    while excess(low) <= 0:
        low, high = low - 0.5, low
    log_factor, nudge = float(brentq(excess, low, high, xtol=1e-5)), 1e-5
    while excess(log_factor) > 0:
        log_factor, nudge = min(log_factor + nudge, high), 2 * nudge
    return math.exp(log_factor)


def scaled(events: Sequence[Event], factor: float) -> list[Event]:
    """The same events with `factor` times the noise."""
    return [replace(event, multiplier=event.multiplier * factor) for event in events]


def merged(events: Sequence[Event]) -> tuple[Event, ...]:
    counts: Counter[Event] = Counter()
    for event in events:
        if event.count and event.rate:
            multiplier = min(event.multiplier, _MOST_MULTIPLIER)
            counts[replace(event, multiplier=multiplier, count=1)] += event.count
    if len(counts) > MAX_DISTINCT_EVENTS or counts.total() > MAX_RELEASES:
        raise WardsumError(
            "The plan has too many noisy releases to account for.",
            f"Plan at most {MAX_RELEASES:,} of them, of at most {MAX_DISTINCT_EVENTS} kinds.",
        )
    return tuple(replace(event, count=count) for event, count in counts.items())


def _closed_form(events: Sequence[Event], delta: float) -> float:
    """The pure ε of the Laplace events, plus that of the Gaussian ones without their sampling."""
    total = sum(event.count * _pure_epsilon(event) for event in events if _is_laplace(event))
    precision = sum(event.count / event.multiplier**2 for event in events if not _is_laplace(event))
    if precision:
        from dp_accounting import get_epsilon_gaussian

        total += get_epsilon_gaussian(precision**-0.5, delta)
    return float(total)


def _is_laplace(event: Event) -> bool:
    return event.mechanism == "laplace"


def _pure_epsilon(event: Event) -> float:
    return _sampled_loss(1 / event.multiplier, event.rate)


def _sampled_loss(loss: float, rate: float) -> float:
    """log(1 + rate (e^loss - 1)), the privacy loss left after sampling, without overflow."""
    if loss < 700:
        return math.log1p(rate * math.expm1(loss))
    return loss + math.log(rate + math.exp(-700))


def _by_loss_distribution(events: Sequence[Event], delta: float) -> float:
    # Composing by Fourier transform leaves rounding error that grows with the count; δ pays for it.
    delta -= sum(event.count for event in events) * 2.0**-50
    if delta <= 0:
        return math.inf
    from dp_accounting.pld import privacy_loss_distribution as pld

    events = [replace(event, rate=max(event.rate, _PLD_LEAST_RATE)) for event in events]
    interval = _interval(events)
    total = pld.identity(interval)
    for event in events:
        build = pld.from_laplace_mechanism if _is_laplace(event) else pld.from_gaussian_mechanism
        once = build(
            event.multiplier, sampling_prob=event.rate, value_discretization_interval=interval
        )
        total = total.compose(once.self_compose(event.count))
    return float(total.get_epsilon_for_delta(delta))


def _interval(events: Sequence[Event]) -> float:
    """The spacing of the privacy-loss grid. Any spacing is sound, and a finer one is tighter.

    It resolves a typical release's loss, unless that would take too many points.
    """
    variance = widths = composed_width = 0.0
    for event in events:
        shift = 1 / event.multiplier
        spread = min(shift, event.rate * math.sqrt(math.expm1(shift**2)))
        # dp-accounting follows a Gaussian out to ten standard deviations.
        largest = shift if _is_laplace(event) else shift * (10 + shift / 2)
        width = 2 * _sampled_loss(largest, event.rate)
        variance += event.count * spread**2
        widths += width
        composed_width += event.count * min(spread, width) ** 2 / width
    releases = sum(event.count for event in events)
    return max(
        math.sqrt(variance / max(releases, 1000)) / 8,
        widths / _PLD_EVENT_POINTS,
        composed_width / _PLD_COMPOSED_POINTS,
        _PLD_FINEST_INTERVAL,
    )
