"""The ledger's total is never below what an independent accountant gives."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from opacus.accountants.analysis.rdp import compute_rdp
from scipy.stats import norm

from wardsum.privacy import accounting
from wardsum.privacy.accounting import Event
from wardsum.privacy.composition import ORDERS, Cost, loss_of, total

BUDGET = 1e-4


def study(epsilon=1, delta=1e-5, mechanism="gaussian", count=30, rate=1.0):
    events = [Event(mechanism, 1, count, rate)]
    events = accounting.scaled(events, accounting.calibrate(events, epsilon, delta))
    return events[0], Cost(accounting.epsilon(events, delta), delta, loss_of([events]))


def gaussian_delta(mu, epsilon):
    """Balle and Wang (2018), Theorem 8."""
    return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)


def test_ten_full_batch_studies_cost_far_less_than_ten():
    event, cost = study()
    spent = total([cost] * 10, BUDGET)
    assert 3.1 < spent.epsilon < 3.9
    assert gaussian_delta(math.sqrt(10 * event.count) / event.multiplier, spent.epsilon) <= 5.01e-6
    assert spent.delta == pytest.approx(1e-5)


@pytest.mark.filterwarnings("ignore")
def test_sampled_studies_agree_with_opacus():
    event, cost = study(count=100, rate=0.05)
    renyi = compute_rdp(q=0.05, noise_multiplier=event.multiplier, steps=100, orders=list(ORDERS))
    assert cost.loss.renyi == pytest.approx(renyi, rel=1e-6) and cost.loss.mu_squared is None
    spent, exact = total([cost] * 10, BUDGET), PRVAccountant()
    exact.history = [(event.multiplier, 0.05, 1000)]
    assert exact.get_epsilon(spent.delta) < spent.epsilon < 4.5


def test_laplace_studies_add_until_renyi_is_better():
    event, cost = study(0.5, 0, "laplace", count=1)
    assert total([cost] * 2, BUDGET)[:2] == (pytest.approx(1, rel=1e-3), 0)
    shift, order = 1 / event.multiplier, ORDERS[0]  # Mironov (2017), Proposition 6.
    mixture = order * math.exp((order - 1) * shift) + (order - 1) * math.exp(-order * shift)
    assert cost.loss.renyi[0] == pytest.approx(math.log(mixture / (2 * order - 1)) / (order - 1))
    spent = total([cost] * 100, BUDGET)
    assert (
        accounting.epsilon([Event("laplace", event.multiplier, 100)], spent.delta) < spent.epsilon
    )
    assert spent.epsilon < 40


def test_old_charges_add_and_leave_less_delta():
    _, cost = study()
    spent = total([Cost(2, 5e-5), *[cost] * 10], BUDGET)
    assert spent.epsilon == 2 + total([cost] * 10, BUDGET - 5e-5).epsilon
    assert total([Cost(2, BUDGET), cost, cost], BUDGET).delta > BUDGET


def test_only_a_first_study_may_take_the_filters_share_of_delta():
    _, greedy = study(delta=BUDGET)
    assert total([greedy], BUDGET)[:2] == greedy[:2]
    _, pure = study(0.01, 0, "laplace", count=1)
    assert total([greedy, pure], BUDGET).epsilon > greedy.epsilon + pure.epsilon


def test_the_worst_exposure_counts_in_each_form():
    plain, sampled = [Event("gaussian", 10, 1)], [Event("gaussian", 1, 1, 0.01)]
    both, each = loss_of([plain, sampled]), [loss_of([plain]), loss_of([sampled])]
    assert (both.renyi[0], both.renyi[-1]) == (each[0].renyi[0], each[1].renyi[-1])
    assert both.mu_squared is None


@given(st.lists(st.tuples(st.floats(0.5, 50), st.integers(1, 30)), min_size=1, max_size=9))
def test_a_total_lies_between_the_truth_and_the_sum(plans):
    events = [Event("gaussian", *plan) for plan in plans]
    costs = [Cost(accounting.epsilon([e], 1e-5), 1e-5, loss_of([[e]])) for e in events]
    spent = total(costs, BUDGET)
    assert spent.epsilon <= math.fsum(cost.epsilon for cost in costs) and spent.delta <= BUDGET
    mu = math.sqrt(sum(event.count / event.multiplier**2 for event in events))
    assert gaussian_delta(mu, spent.epsilon) <= spent.delta * 1.001
