import math

import numpy as np
import pytest
from scipy.stats import binomtest

from wardsum.errors import WardsumError
from wardsum.privacy.audit import epsilon_lower_bound, one_run_lower_bound


def many_runs(hits, alarms, runs=1000, delta=0, **settings):
    return epsilon_lower_bound(
        true_positives=hits,
        members=runs,
        false_positives=alarms,
        non_members=runs,
        delta=delta,
        **settings,
    )


def one_run(correct, guesses=1000, canaries=1000, delta=0, **settings):
    return one_run_lower_bound(
        canaries=canaries, guesses=guesses, correct=correct, delta=delta, **settings
    )


def test_the_bound_uses_exact_intervals_and_the_better_direction():
    hits, alarms = (binomtest(count, 1000).proportion_ci(0.9) for count in (600, 50))
    expected = pytest.approx(math.log((hits.low - 0.01) / alarms.high))
    assert many_runs(600, 50, delta=0.01, confidence=0.9) == expected
    assert many_runs(950, 400, delta=0.01, confidence=0.9) == expected


def test_a_perfect_attack_is_limited_by_its_trials():
    assert many_runs(1000, 0) == pytest.approx(-math.log(0.025**-0.001 - 1))
    assert one_run(1000) == pytest.approx(-math.log(0.05**-0.001 - 1))


def test_an_attack_no_better_than_chance_shows_nothing():
    assert many_runs(500, 500) == many_runs(0, 1000) == many_runs(0, 0, runs=0) == 0
    assert one_run(500) == one_run(0) == one_run(0, 0, 0) == 0


@pytest.mark.parametrize(
    ("canaries", "delta", "expected"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)]
)
def test_one_run_gives_the_figures_of_its_paper(canaries, delta, expected):
    assert one_run(75, 100, canaries, delta) == pytest.approx(expected, abs=1e-3)


def test_randomised_response_is_nearly_reached_and_rarely_exceeded():
    right = np.random.default_rng(0).binomial(1000, math.e / (1 + math.e), (2, 100))
    for bounds in (list(map(many_runs, right[0], 1000 - right[1])), list(map(one_run, right[0]))):
        assert np.median(bounds) > 0.8
        assert sum(bound > 1 for bound in bounds) <= 10


@pytest.mark.parametrize(
    "audit",
    [
        lambda: many_runs(1001, 0),
        lambda: many_runs(1, -1),
        lambda: many_runs(1, 1, delta=math.nan),
        lambda: one_run(1001),
        lambda: one_run(1, canaries=999),
        lambda: one_run(1, confidence=95),
    ],
)
def test_impossible_figures_are_refused(audit):
    with pytest.raises(WardsumError, match="cannot come from an audit"):
        audit()
