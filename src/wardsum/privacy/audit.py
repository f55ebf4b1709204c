"""Lower bounds on ε, from how well a membership attack did.

A bound above a study's stated ε shows a fault, with the given confidence. One below it proves
nothing. Fix the attack and its thresholds before looking at the outcomes that it is scored on.
"""

import math

import numpy as np

from wardsum.errors import WardsumError


def epsilon_lower_bound(
    *,
    true_positives: int,
    members: int,
    false_positives: int,
    non_members: int,
    delta: float,
    confidence: float = 0.95,
) -> float:
    """From independent runs: `members` of them with the canary, and `non_members` without.

    The positives are the runs in which the attack said that the canary was there. Under (ε, δ)-DP
    neither error rate can be below e^-ε (1 - δ - the other), and Clopper-Pearson bounds both.
    """
    _require(
        0 <= true_positives <= members and 0 <= false_positives <= non_members, delta, confidence
    )
    doubt = (1 - confidence) / 2
    misses = _highest_rate(members - true_positives, members, doubt)
    alarms = _highest_rate(false_positives, non_members, doubt)
    return math.log(max(1, (1 - delta - misses) / alarms, (1 - delta - alarms) / misses))


def one_run_lower_bound(
    *, canaries: int, guesses: int, correct: int, delta: float, confidence: float = 0.95
) -> float:
    """From one run, with each canary put in or left out by its own fair coin.

    The attack guesses for some of them and abstains on the rest. This is the test of Steinke, Nasr
    and Jagielski, "Privacy Auditing with One (1) Training Run" (2023).
    """
    _require(0 <= correct <= guesses <= canaries, delta, confidence)
    from scipy.optimize import brentq
    from scipy.special import expit
    from scipy.stats import binom

    shortfalls = np.arange(1, correct + 1)

    def excess_doubt(epsilon: float) -> float:
        # Pure ε-DP lets no attack beat randomised response. δ may lift a near miss to `correct`.
        right = binom(guesses, expit(epsilon))
        lift = (right.pmf(correct - shortfalls).cumsum() / shortfalls).max(initial=0)
        return float(right.sf(correct - 1) + 2 * canaries * delta * lift) - (1 - confidence)

    if excess_doubt(0) >= 0:
        return 0.0
    high = 1.0
    while excess_doubt(high) < 0:
        high += 1
    return float(brentq(excess_doubt, high - 1, high))


def _highest_rate(errors: int, trials: int, doubt: float) -> float:
    from scipy.special import betainccinv

    return float(betainccinv(errors + 1, trials - errors, doubt)) if errors < trials else 1.0


def _require(counts_fit: bool, delta: float, confidence: float) -> None:
    if not (counts_fit and 0 <= delta < 1 and 0 < confidence < 1):
        raise WardsumError(
            "These figures cannot come from an audit.",
            "Give counts from zero up to their totals, a δ that is at least 0 and below 1, and a "
            "confidence between 0 and 1.",
        )
