import math
import subprocess
import sys

import pytest
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from wardsum.errors import WardsumError
from wardsum.privacy.accounting import (
    MAX_DISTINCT_EVENTS,
    MAX_RELEASES,
    Event,
    calibrate,
    epsilon,
    scaled,
)

DELTA = 1e-5


def gaussian(*settings):
    return Event("gaussian", *settings)


def laplace(*settings):
    return Event("laplace", *settings)


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "events",
    [
        [gaussian(1.1, 1000, 0.01)],
        [gaussian(0.8, 100, 0.1)],
        [gaussian(0.9, 5000, 0.004)],
        [gaussian(20, 30)],
        [gaussian(8, 60, 0.25), gaussian(15, 1)],
    ],
)
def test_epsilon_agrees_with_opacus(events):
    accountant = PRVAccountant()
    accountant.history = [(event.multiplier, event.rate, event.count) for event in events]
    found = epsilon(events, DELTA)
    assert found == pytest.approx(accountant.get_epsilon(DELTA, eps_error=found / 200), rel=0.02)


def test_unsampled_gaussians_follow_the_exact_curve():
    spent, shift = epsilon([gaussian(6, 9)], DELTA), 0.5
    above, below = norm.cdf([shift / 2 - spent / shift, -shift / 2 - spent / shift])
    assert above - math.exp(spent) * below == pytest.approx(DELTA, rel=1e-4)


def test_laplace_is_pure_without_delta_and_cheaper_with_it():
    assert epsilon([laplace(10, 100), laplace(2, 1)], 0) == pytest.approx(10.5)
    assert 4 < epsilon([laplace(10, 100)], DELTA) < 5


def test_splitting_an_event_changes_nothing():
    whole = epsilon([gaussian(2, 50, 0.1)], DELTA)
    assert epsilon([gaussian(2, 1, 0.1)] * 50, DELTA) == whole
    assert epsilon([gaussian(2, 51, 0.1)], DELTA) > whole > epsilon([gaussian(2, 50, 0.1)], 1e-4)


def test_no_release_is_free_and_no_noise_is_unbounded():
    assert epsilon([], DELTA) == epsilon([gaussian(0, 0), gaussian(0, 1, 0)], DELTA) == 0
    assert epsilon([gaussian(0, 1)], DELTA) == epsilon([gaussian(1, 1, 0.5)], 0) == math.inf


@pytest.mark.parametrize("kind", [gaussian, laplace])
@pytest.mark.parametrize(
    "settings",
    [(1e-6, MAX_RELEASES, 0.5), (0.1, MAX_RELEASES, 0.9), (0.1, 1, 1e-300), (1e300, 1, 0.5)],
)
def test_extreme_plans_get_a_bound(kind, settings):
    assert 0 <= epsilon([kind(*settings)], DELTA) < math.inf


@pytest.mark.parametrize(
    ("events", "target", "delta"),
    [
        ([gaussian(1, 60, 0.25), gaussian(2, 1)], 1, DELTA),
        ([gaussian(1, 100, 0.1)], 50, DELTA),
        ([gaussian(1, 30)], 0.01, DELTA),
        ([laplace(1, 20), laplace(3, 1)], 1, DELTA),
        ([laplace(1, 20)], 2, 0),
    ],
)
def test_calibration_spends_the_target_and_no_more(events, target, delta):
    factor = calibrate(events, target, delta)
    assert epsilon(scaled(events, factor), delta) <= target
    assert epsilon(scaled(events, factor * 0.999), delta) > target


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gaussian(math.nan, 1), "cannot be accounted for"),
        (lambda: gaussian(1, -1), "cannot be accounted for"),
        (lambda: gaussian(1, 1, 1.5), "cannot be accounted for"),
        (lambda: epsilon([], 1), "δ is 1"),
        (lambda: epsilon([gaussian(1, MAX_RELEASES + 1)], DELTA), "too many"),
        (lambda: epsilon([gaussian(m, 1) for m in range(MAX_DISTINCT_EVENTS + 1)], 0), "too many"),
        (lambda: calibrate([], 1, DELTA), "no noise to calibrate"),
        (lambda: calibrate([gaussian(1, 1)], 0, DELTA), "no noise to calibrate"),
        (lambda: calibrate([gaussian(1, 1)], 1, 0), "No amount of noise"),
    ],
)
def test_bad_plans_are_refused(call, message):
    with pytest.raises(WardsumError, match=message):
        call()


def test_what_a_site_imports_stays_light():
    code = (
        "import sys, wardsum.privacy.graph.spec\n"
        "from wardsum.privacy import accounting, audit, clipping, noise\n"
        "print(*{'dp_accounting', 'scipy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == []
