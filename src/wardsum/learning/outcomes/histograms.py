"""Figures from one class's rows and the rest, counted by bin of predicted log odds.

A histogram has two lines: the rest, and then the class's own.
"""

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.outcomes.scorer import enough
from wardsum.learning.tensors import Floats, Integers

_NEWTON_STEPS, _STEEPEST = 60, 100


def expit(log_odds: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))


def logit(share: float) -> float:
    return float(np.log(share / (1 - share)))


def probabilities(logits: NDArray[np.floating]) -> Floats:
    """Softmax that accepts any value, row by row."""
    finite = np.nan_to_num(logits.astype(np.float64), posinf=1e30, neginf=-1e30)
    odds: Floats = np.exp(finite - finite.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return odds


def area(rest: Floats, own: Floats) -> Floats:
    """The chance that a row of the class outscores another; a shared bin counts as half."""
    below = rest.cumsum(axis=-1) - rest / 2
    return np.asarray((own * below).sum(axis=-1) / (own.sum(axis=-1) * rest.sum(axis=-1)))


def area_error(auc: float, rest: float, own: float) -> float:
    """Hanley and McNeil's standard error, with Newcombe's (2006) common size for both terms."""
    size = (rest + own) / 2 - 1
    auc = (auc * size + 1) / (size + 2) if size > 0 else 0.5  # so that it is never 0
    spread = 1 + size * ((1 - auc) / (2 - auc) + auc / (1 + auc))
    return float(np.sqrt(auc * (1 - auc) * spread / (rest * own)))


def calibration(histogram: Floats, log_odds: Floats) -> dict[str, float | None]:
    """The outcome's regression on the log odds, and its intercept with them as an offset."""
    y, x = np.repeat([0.0, 1.0], histogram.shape[1]), np.broadcast_to(log_odds, histogram.shape)
    weights, x = histogram.ravel(), x.ravel()
    ones = np.ones((len(x), 1))
    line = _logistic(np.column_stack([ones, x]), y, weights, np.zeros(len(x)))
    level = _logistic(ones, y, weights, x)
    return {
        "calibration_slope": None if line is None else float(line[1]),
        "calibration_intercept": None if level is None else float(level[0]),
    }


def _logistic(x: Floats, y: Floats, weights: Floats, offset: Floats) -> Floats | None:
    """None where there is no maximum, as when the scores separate the classes."""

    def loss(coefficients: Floats) -> float:
        return float(weights @ np.logaddexp(0, (1 - 2 * y) * (x @ coefficients + offset)))

    coefficients = np.zeros(x.shape[1])
    for _ in range(_NEWTON_STEPS):
        risks = expit(x @ coefficients + offset)
        information = x.T @ (x * (weights * risks * (1 - risks))[:, None])
        eigenvalues = np.linalg.eigvalsh(information)
        if eigenvalues[0] <= 1e-10 * max(eigenvalues[-1], 1):
            return None
        step = np.linalg.solve(information, x.T @ (weights * (y - risks)))
        if np.abs(step).max() < 1e-7:
            return coefficients + step if np.abs(coefficients).max() < _STEEPEST else None
        step, before = step / max(np.abs(step).max() / 4, 1), loss(coefficients)
        while loss(coefficients + step) > before + 1e-9 * abs(before) and np.abs(step).max() > 1e-9:
            step /= 2
        coefficients = coefficients + step
    return None


def risk_figures(histogram: Floats, log_odds: Floats) -> dict[str, float | None]:
    """Of two classes, as if each row's score were its bin's."""
    rows, risks = histogram.sum(), expit(log_odds)
    squares = histogram[0] @ risks**2 + histogram[1] @ (1 - risks) ** 2
    return {
        "brier": float(np.clip(squares / rows, 0, 1)),
        "mean_risk": float(np.clip(histogram.sum(axis=0) @ risks / rows, 0, 1)),
        **calibration(histogram, log_odds),
    }


def merging(patients: Floats, least: Floats | float, cut: int = 0) -> Integers:
    """Where runs of bins start, such that each run holds `least` on every line of `patients`.

    No run crosses `cut`, unless one side of it holds too few.
    """
    sides = patients[:, :cut], patients[:, cut:]
    if cut and all(side.any() and enough(side.sum(axis=1), least).all() for side in sides):
        return np.append(merging(sides[0], least), cut + merging(sides[1], least))
    starts, held = [0], np.zeros(len(patients))
    for place, own in enumerate(patients.T, 1):
        held += own
        if enough(held, least).all() and held.any():
            starts.append(place)
            held[:] = 0
    # What is left over joins the last run.
    return np.array(starts[:-1] or [0])


def merged(values: Floats, starts: Integers) -> Floats:
    return np.add.reduceat(values, starts, axis=-1)


def medians(patients: Floats, starts: Integers) -> Integers:
    """The bin of each run's middle patient, which no lone extreme score can move far."""
    below, runs = patients.cumsum(), merged(patients, starts)
    return np.asarray(np.searchsorted(below[:-1], runs.cumsum() - runs / 2))
