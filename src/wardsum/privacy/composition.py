"""What several studies cost together, when each may be chosen after seeing the last.

A *filter* is a stopping rule that keeps a budget under such choice. Three kinds are used:

- adding ε and δ (Rogers, Roth, Ullman and Vadhan, 2016, Theorem 3.3);
- Gaussian DP, if every release is Gaussian and unsampled (Smith and Thakurta, 2022);
- Rényi DP, at each of a few fixed orders (Feldman and Zrnic, 2021, Theorem 4.3).

Taking the best of them is not free, since the researcher may steer towards either. But δ is a sum
of terms max(P(t) - e^ε Q(t), 0) over transcripts t, and those that end within one filter sum to at
most that filter's δ. So the best of them keeps ε, with the *sum* of their δs, and each gets a fixed
share of the δ budget.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import Field

from wardsum.privacy import accounting
from wardsum.privacy.accounting import Event
from wardsum.record import Record

# Stored losses hold one number for each, so these cannot change. Each further order costs some δ.
ORDERS = (2, 3, 4, 6, 8, 12, 24, 64)
# Of the δ budget. The rest is for adding.
_GAUSSIAN_SHARE = _RENYI_SHARE = 0.05
# Rounding must not refuse a study that was planned to use exactly what is left.
ROUNDING = 1 + 1e-12

Amount = Annotated[float, Field(ge=0)]


class Loss(Record):
    """A study's privacy loss, in the forms that add up from study to study."""

    renyi: tuple[Amount, ...] = Field(min_length=len(ORDERS), max_length=len(ORDERS))
    mu_squared: Amount | None


class Cost(NamedTuple):
    epsilon: float
    delta: float
    loss: Loss | None = None


def loss_of(exposures: Collection[Sequence[Event]]) -> Loss:
    """Each exposure is the releases that some patient is in. The worst counts, form by form."""
    losses = [_loss(accounting.merged(events)) for events in exposures]
    mus_squared = [loss.mu_squared for loss in losses if loss.mu_squared is not None]
    return Loss(
        renyi=tuple(map(max, zip(*(loss.renyi for loss in losses), strict=True))),
        mu_squared=max(mus_squared) if len(mus_squared) == len(losses) else None,
    )


def total(costs: Sequence[Cost], delta_budget: float) -> Cost:
    """The least ε that these cost together. Its δ exceeds the budget if no filter admits them.

    A cost without a loss was spent beforehand: it is added, and the filters share what it leaves.
    """
    before = _added([cost for cost in costs if cost.loss is None])
    rest = tuple(cost for cost in costs if cost.loss)
    return _added([before, _filtered(rest, delta_budget - before.delta)])


def _added(costs: Sequence[Cost]) -> Cost:
    return Cost(math.fsum(c.epsilon for c in costs), math.fsum(c.delta for c in costs))


@lru_cache(maxsize=64)  # A site asks again before every release.
def _filtered(costs: tuple[Cost, ...], delta_budget: float) -> Cost:
    added = _added(costs)
    # A first study is chosen blind, so it may take all of δ: whatever follows needs a filter.
    if len(costs) < 2 or delta_budget <= 0:
        return added
    reserved = delta_budget * (_GAUSSIAN_SHARE + _RENYI_SHARE)
    least = min(_epsilons([cost.loss for cost in costs if cost.loss], delta_budget))
    may_add = added.delta + reserved <= delta_budget * ROUNDING
    return added if may_add and added.epsilon <= least else Cost(least, reserved)


def _epsilons(losses: Sequence[Loss], delta_budget: float) -> Iterator[float]:
    from dp_accounting import get_epsilon_gaussian
    from dp_accounting.rdp import compute_epsilon

    renyi = [math.fsum(order) for order in zip(*(loss.renyi for loss in losses), strict=True)]
    yield float(compute_epsilon(ORDERS, renyi, delta_budget * _RENYI_SHARE / len(ORDERS))[0])
    mus_squared = [loss.mu_squared for loss in losses if loss.mu_squared is not None]
    if len(mus_squared) == len(losses) and any(mus_squared):
        sigma = math.fsum(mus_squared) ** -0.5
        yield float(get_epsilon_gaussian(sigma, delta_budget * _GAUSSIAN_SHARE))


@lru_cache(maxsize=1024)
def _loss(events: tuple[Event, ...]) -> Loss:
    """Sampled Gaussians by Mironov, Talwar and Zhang (2019). Laplace noise gains nothing by it."""
    from dp_accounting import GaussianDpEvent, LaplaceDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    accountant = RdpAccountant(ORDERS)
    for event in events:
        accountant.compose(
            LaplaceDpEvent(event.multiplier)
            if event.mechanism == "laplace"
            else PoissonSampledDpEvent(event.rate, GaussianDpEvent(event.multiplier)),
            event.count,
        )
    gaussian = all(event.mechanism == "gaussian" and event.rate == 1 for event in events)
    return Loss(
        renyi=tuple(max(float(divergence), 0) for divergence in accountant.rdp),
        mu_squared=sum(event.count / event.multiplier**2 for event in events) if gaussian else None,
    )
