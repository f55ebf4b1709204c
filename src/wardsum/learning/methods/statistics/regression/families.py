"""The likelihoods of linear, logistic and Poisson regression."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.regression.design import Factor
from wardsum.learning.methods.statistics.regression.model import Derivatives, Fitting, Influence
from wardsum.learning.methods.statistics.regression.sample import Block, Sample
from wardsum.learning.tensors import Floats

Family = Literal["linear", "logistic", "poisson"]
_INTERCEPT_STEPS, _LONGEST_STEP, _SETTLED = 200, 2.0, 1e-12


def row_derivatives(family: Family, y: Floats, scores: Floats) -> tuple[Floats, Floats, Floats]:
    """Each row's log-likelihood, residual and variance."""
    from scipy.special import expit

    if family == "linear":
        return -((y - scores) ** 2) / 2, y - scores, np.ones_like(y)
    if family == "poisson":
        means = np.exp(scores)
        return y * scores - means, y - means, means
    sign = 2 * y - 1
    # Neither is taken from 1, which would lose the small one.
    right, wrong = expit(sign * scores), expit(-sign * scores)
    return np.log(right), sign * wrong, right * wrong


@dataclass(frozen=True)
class Generalised:
    family: Family
    outcome: Factor
    outcome_place: int
    offset_place: int | None = None
    has_intercept = True

    @property
    def has_dispersion(self) -> bool:
        return self.family == "linear"

    def tells_within(self, sample: Sample) -> bool:
        y = sample.values(self.outcome)
        if self.family == "linear":
            return bool(len(y))
        return bool(y.any() and (self.family == "poisson" or not y.all()))

    def units(self, state: State) -> tuple[float, float]:
        """Chosen so that a fit starts, at zero, from the outcome's mean."""
        mean, unit = state["centre"][self.outcome_place], state["scale"][self.outcome_place]
        offset = 0 if self.offset_place is None else state["centre"][self.offset_place]
        if self.family == "linear":
            return mean - offset, unit
        return np.log(mean / (1 - mean) if self.family == "logistic" else mean) - offset, 1

    def scores(self, block: Block, explained: Floats, state: State) -> Floats:
        """The linear predictor, from what the terms explain. A linear outcome is standardised."""
        origin, unit = self.units(state)
        if (place := self.offset_place) is not None:
            explained = explained + block.x[place] * state["scale"][place] / unit
            origin += state["centre"][place]
        return explained if self.family == "linear" else explained + origin

    def derivatives(self, fitting: Fitting) -> Derivatives:
        width = fitting.model.width
        weight, likelihood, gradient, information = (
            0.0,
            0.0,
            np.zeros(width),
            np.zeros((width,) * 2),
        )
        for _, x, weights, (each, residuals, variances) in self._rows(fitting):
            weighted = x * np.sqrt(weights * variances)
            weight += weights.sum()
            likelihood += float(weights @ each)
            gradient += x @ (weights * residuals)
            information += weighted @ weighted.T
        if fitting.model.within and not self.tells_within(fitting.sample):
            weight = sum(weights.sum() for _, _, weights in fitting.blocks())
        return Derivatives(weight, likelihood, gradient, information)

    def influences(self, fitting: Fitting) -> Iterator[Influence]:
        for block, x, weights, (_, residuals, variances) in self._rows(fitting):
            weighted, squares = x * np.sqrt(weights * variances), weights @ residuals**2
            yield Influence(block, x * (weights * residuals), weighted, float(squares))

    def own_baseline(self, fitting: Fitting) -> tuple[float, Floats]:
        """A site's best intercept, and the terms' means about which it is free of the others."""
        pieces = [
            (self._y(fitting, block), self._scores(fitting, block, x), weights)
            for block, x, weights in fitting.blocks()
        ]
        y, scores, weights = map(np.concatenate, zip(*pieces, strict=True))
        intercept, longest = 0.0, math.inf if self.family == "linear" else _LONGEST_STEP
        for _ in range(_INTERCEPT_STEPS):
            _, residuals, variances = row_derivatives(self.family, y, scores + intercept)
            step = np.clip((weights @ residuals) / (weights @ variances), -longest, longest)
            intercept += step
            if not abs(step) > _SETTLED:
                break
        shares = weights * variances / (weights @ variances)
        means = np.sum([x @ shares[block.rows] for block, x, _ in fitting.blocks()], axis=0)
        means[0] = 0
        return intercept, means

    def _rows(
        self, fitting: Fitting
    ) -> Iterator[tuple[Block, Floats, Floats, tuple[Floats, Floats, Floats]]]:
        within = fitting.model.within
        if within and not self.tells_within(fitting.sample):
            return
        intercept, means = self.own_baseline(fitting) if within else (0, None)
        for block, x, weights in fitting.blocks():
            scores = self._scores(fitting, block, x) + intercept
            found = row_derivatives(self.family, self._y(fitting, block), scores)
            yield block, x if means is None else x - means[:, None], weights, found

    def _scores(self, fitting: Fitting, block: Block, x: Floats) -> Floats:
        return self.scores(block, fitting.coefficients @ x, fitting.state)

    def _y(self, fitting: Fitting, block: Block) -> Floats:
        if self.family == "linear":
            return np.asarray(block.x[self.outcome_place])
        return fitting.sample.values(self.outcome, block.rows)
