"""Maximum likelihood by Newton's method, from the sum of the sites' derivatives."""

from dataclasses import dataclass

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics import linear_algebra
from wardsum.learning.methods.statistics.linear_algebra import added
from wardsum.learning.methods.statistics.procedure import Advance, Status, Step, Sum, Sums
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Flags, Floats, Tensors

# Of the squared Newton decrement, and of a step in standardised coefficients.
_NEAR, _FLAT, _SHORT = 1e-6, 1e-8, 1e-4
_LASSO_SWEEPS, _LASSO_SETTLED = 2000, 1e-11


@dataclass
class Newton(Step):
    """All imputations climb side by side."""

    model: Model
    rounds = 40  # a fit takes about 5; it takes 15 to 35 to be sure of separation

    def sums(self) -> dict[str, Sum]:
        draws, width = self.model.draws, self.model.width
        return {
            "weight": Sum((draws,)),
            "likelihood": Sum((draws,)),
            "gradient": Sum((draws, width)),
            "information": Sum((draws, linear_algebra.triangle_size(width))),
        }

    def start(self) -> Tensors:
        key, width = self.model.key, self.model.width
        return {key("trial"): np.zeros((self.model.draws, width)), key("root"): np.eye(width) * 0}

    def measure(self, sample: Sample, state: State) -> Sums:
        found = [*map(self.model.likelihood.derivatives, self.model.fittings(sample, state))]
        return {
            "weight": [own.weight for own in found],
            "likelihood": [own.likelihood for own in found],
            "gradient": [own.gradient for own in found],
            "information": [linear_algebra.triangle(own.information) for own in found],
        }

    def overflowed(self, state: State) -> Advance:
        """Try half the step."""
        key = self.model.key
        if not state[key("root")].any():
            return Advance(failure=Status.NO_FIT)
        trial = (state[key("trial")] + state[key("accepted")]) / 2
        return Advance({key("trial"): trial}, again=True)

    def absorb(self, sums: Sums, state: State) -> Advance:
        model, key = self.model, self.model.key
        trial, fitted = state[key("trial")], model.fitted(state)
        ridge = np.array([model.ridge(weight) for weight in sums["weight"]])
        lasso = sums["weight"][:, None] * self._lasso(state) * (np.arange(model.width) > 0)
        reached = sums["likelihood"] - added(ridge * trial * trial / 2 + lasso * np.abs(trial))
        has_begun = state[key("root")].any()
        if has_begun and (reached < state[key("reached")] - 1e-9 * (1 + np.abs(reached))).any():
            return self.overflowed(state)

        steps, decrements = np.zeros_like(trial), np.zeros(model.draws)
        for draw in reversed(range(model.draws)):
            information = linear_algebra.square(sums["information"][draw]) + np.diag(ridge[draw])
            gradient = sums["gradient"][draw] - ridge[draw] * trial[draw]
            root = linear_algebra.whitening(information, fitted)
            if (linear_algebra.kept(root) != fitted).any():
                return Advance(failure=Status.NO_FIT)
            if lasso.any():
                steps[draw] = _lasso_step(information, gradient, trial[draw], lasso[draw], fitted)
            else:
                steps[draw] = linear_algebra.solved(root, gradient)
            decrements[draw] = added(steps[draw] * added(information * steps[draw]))

        changes = {
            key("trial"): trial + steps,
            key("accepted"): trial,
            key("reached"): reached,
            key("decrements"): decrements,
            key("root"): root,
        }
        climbing = (decrements >= _NEAR) | (np.abs(steps).max(axis=1) >= _SHORT)
        # Near a maximum the decrement squares itself each round. On the way to infinity it only
        # shrinks by a factor of e, and the steps stay long.
        earlier = state[key("decrements")] if has_begun else np.inf
        if (climbing & (earlier / 10 < decrements) & (decrements < _FLAT)).any():
            return Advance(failure=Status.NO_FIT)
        return Advance(changes, again=bool(climbing.any()))

    def _lasso(self, state: State) -> float:
        _, unit = self.model.likelihood.units(state)
        return self.model.penalty * self.model.l1_ratio / unit


def _lasso_step(
    information: Floats, gradient: Floats, start: Floats, lasso: Floats, fitted: Flags
) -> Floats:
    """To the top of the quadratic less the penalty, one coefficient at a time."""
    current, slope = start.copy(), gradient.copy()
    for _ in range(_LASSO_SWEEPS):
        longest = 0.0
        for place in np.flatnonzero(fitted):
            curvature = information[place, place]
            pull = slope[place] + curvature * current[place]
            best = np.sign(pull) * max(abs(pull) - lasso[place], 0) / curvature
            slope -= information[place] * (best - current[place])
            longest, current[place] = max(longest, abs(best - current[place])), best
        if longest < _LASSO_SETTLED:
            break
    return current - start
