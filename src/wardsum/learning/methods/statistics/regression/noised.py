"""Linear and logistic regression under noise, with intervals that allow for it.

The first rounds find coordinates in which the terms are uncorrelated and of unit size, so that a
tight bound on each row costs little. The rest are Newton steps, and the last few are averaged.
A row beyond the bound is weighted down by its terms alone, which leaves a right model unbiased.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wardsum.learning.methods.arithmetic import log
from wardsum.learning.methods.method import State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.statistics import linear_algebra
from wardsum.learning.methods.statistics.linear_algebra import added
from wardsum.learning.methods.statistics.procedure import Status
from wardsum.learning.methods.statistics.regression.design import Role, Term
from wardsum.learning.methods.statistics.regression.families import Family
from wardsum.learning.methods.statistics.regression.fit import WITHHELD, Counts
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Floats, Integers, Tensors

_WHITENING, _CLIMBING, _AVERAGED = 3, 2, 4
# The most that a row adds to a round's matrix, vector and number. Their squares add up to 1.
_WHITENING_SHARES, _FITTING_SHARES = np.sqrt([[0.88, 0.06, 0.06], [0.4, 0.54, 0.06]])
_RESIDUAL_SDS = 4.5  # where a linear model's residuals are cut
_WIDEST = 4
_LONGEST_STEP = 2.0  # of a logistic model, in log odds


@dataclass
class NoisedFit:
    model: Model
    family: Family
    rounds = _WHITENING + _CLIMBING + _AVERAGED

    @cached_property
    def _roles(self) -> Floats:
        design = self.model.design
        return design.roles(np.zeros(design.part_count, bool))[self.model.places]

    @cached_property
    def _places(self) -> list[int]:
        """The fitted terms, and then the outcome."""
        fitted = np.array(self.model.places)[self._roles == Role.FITTED]
        return [*fitted.tolist(), self.model.checked[-1]]

    @property
    def _width(self) -> int:
        return len(self._places)

    @cached_property
    def _box(self) -> Floats:
        """Each term's middle and radius, from the schema's bounds."""
        design = self.model.design
        ends = np.array(
            [_ends(design.terms[place], design.start_knots()) for place in self._places]
        )
        box = np.array([ends.sum(axis=1), np.ptp(ends, axis=1)]) / 2
        box[:, 0] = 0, 1
        box[1, box[1] == 0] = 1
        return np.asarray(box)

    @cached_property
    def _stretch(self) -> Floats:
        """Makes a triangle as long as its symmetric matrix."""
        return linear_algebra.triangle(np.where(np.eye(self._width), 1, math.sqrt(2)))

    def release(self) -> RowSums:
        size = linear_algebra.triangle_size(self._width) + self._width + 1
        return RowSums(size, lambda norm: math.sqrt(size) if norm == 1 else 1)

    def start(self) -> Tensors:
        design = self.model.design
        return {
            "status": np.zeros(1),
            "round": np.zeros(1),
            "root": np.eye(self._width),
            "trial": np.zeros(self._width),
            # The longest row, in whitened coordinates, and the largest residual.
            "limits": np.array([math.sqrt(self._width), 1]),
            "small": np.zeros(design.part_count),
            "knots": design.start_knots(),
            "fit/roles": self._roles,
            "fit/shown": np.zeros(0),
            "fit/estimates": np.zeros((3, self.model.width)),
        }

    def measure(self, sample: Sample, rows: int, state: State) -> Integers:
        sums = np.zeros(self.release().size)
        weights = sample.rows.weights[sample.order]
        with np.errstate(all="ignore"):
            for block in sample.raw_blocks():
                values = (block.x[self._places] - self._box[0, :, None]) / self._box[1, :, None]
                sums += self._sums(values, weights[block.rows], state)
        # Rounding moves the vector by less than this takes off its sensitivity.
        margin = max(0, 1 - 2 * math.sqrt(len(sums)) / sample.rows.unit)
        return np.asarray(np.rint(sums * margin), np.int64)

    def _sums(self, values: Floats, weights: Integers, state: State) -> Floats:
        from scipy.special import expit

        longest, largest = state["limits"]
        is_whitening = state["round"][0] < _WHITENING
        # BLAS rounds a row by its place among the others, and a state can magnify that.
        z = linear_algebra.product(state["root"], values) / longest
        z[-1] *= is_whitening
        lengths = (z * z).sum(axis=0)
        z, lengths = (np.where(np.isfinite(lengths), own, 0) for own in (z, lengths))
        shrink = 1 / lengths.clip(1)
        if is_whitening:
            outcome = np.zeros(self._width)
            outcome[0] = weights @ np.nan_to_num(values[-1]).clip(-1, 1)
            parts = (z * (weights * shrink)) @ z.T, outcome, weights.sum()
        else:
            scores = linear_algebra.product(state["trial"][None, :-1], values[:-1])[0]
            if self.family == "linear":
                residuals, slopes = (values[-1] - scores) / largest, np.ones(len(scores))
            else:
                risks = expit(scores)
                residuals, slopes = (values[-1] + 1) / 2 - risks, 4 * risks * (1 - risks)
            pulls = np.nan_to_num(residuals).clip(-1, 1) * shrink
            bread = (z * (weights * shrink * np.nan_to_num(slopes))) @ z.T
            parts = bread, z @ (weights * pulls), weights @ (pulls * pulls * lengths)
        matrix, vector, number = _WHITENING_SHARES if is_whitening else _FITTING_SHARES
        upper = linear_algebra.triangle(parts[0]) * self._stretch
        return np.hstack([matrix * upper, vector * parts[1], number * parts[2]])

    def absorb(self, total: Total, state: State) -> Tensors:
        done = state["round"] + 1
        shares = _WHITENING_SHARES if done[0] <= _WHITENING else _FITTING_SHARES
        upper, vector, number = np.split(total.values, [len(self._stretch), -1])
        found = _Found(
            linear_algebra.square(upper / self._stretch) / shares[0],
            vector / shares[1],
            number[0] / shares[2],
            total.noise / shares,
        )
        if done[0] <= _WHITENING:
            return self._whitened(found, state, done[0]) | {"round": done}
        return self._stepped(found, state, done[0] - _WHITENING - _CLIMBING) | {"round": done}

    def _whitened(self, found: "_Found", state: State, done: float) -> Tensors:
        seen = state.get("seen", np.zeros(2)) + np.array([found.number, found.vector[0]])
        patients, longest = max(seen[0] / done, 1), state["limits"][0]
        products = _regularised(found.matrix, found.matrix_noise) * (longest * longest / patients)
        further = linear_algebra.whitening(products, np.ones(self._width, bool))
        root = linear_algebra.product(further, state["root"])
        changes = {
            "root": root,
            "seen": seen,
            "limits": np.array([1.2 * math.sqrt(self._width), 1]),
        }
        if done < _WHITENING:
            return changes
        # The last line of the root is the outcome's residual, so it holds a linear fit.
        spread, share = 1 / root[-1, -1], (seen[1] / done / patients + 1) / 2
        trial = np.append(-root[-1, :-1] * spread, 0)
        if self.family == "logistic":
            share = np.clip(share, 0.01, 0.99)
            trial[0] += 1 - 2 * share
            trial /= 2 * max(share * (1 - share), 0.15)
            trial[0] += log(np.array(share / (1 - share)))
        # With many patients or little noise, wide limits cost nothing.
        room = math.sqrt(patients) * _WHITENING_SHARES[2] / max(found.noise[2], 1e-9) / 6
        room = max(1, room / math.sqrt(self._width - 1))
        widening = min(math.sqrt(room) if self.family == "linear" else room, _WIDEST)
        limits = np.array([math.sqrt(self._width - 1), _RESIDUAL_SDS * spread]) * widening
        events = patients * share if self.family == "logistic" else WITHHELD
        counts = np.array(Counts(rows=patients, events=events))
        return changes | {"trial": trial, "limits": limits, "counts": counts}

    def _stepped(self, found: "_Found", state: State, averaged: float) -> Tensors:
        count, trial = max(averaged, 1), state["trial"][:-1]
        own = {
            "bread": found.matrix[:-1, :-1],
            "pull": found.vector[:-1],
            "meat": np.array([found.number]),
            "trials": trial,
        }
        sums = {k: v + state[k] if count > 1 else v for k, v in own.items()}
        bread, pull, meat, mean = (value / count for value in sums.values())
        noise, (longest, largest) = found.matrix_noise / math.sqrt(count), state["limits"]
        to_terms = state["root"][:-1, :-1].T * (largest if self.family == "linear" else 4) / longest
        everything = np.ones(len(trial), bool)
        if averaged < _AVERAGED:
            root = linear_algebra.whitening(_regularised(bread, noise / 2), everything)
            step = linear_algebra.solved(root, pull)
            if self.family == "logistic":
                step /= max(1, math.sqrt(added(step * step)) * 4 / longest / _LONGEST_STEP)
            return sums | {"trial": np.append(mean + added(to_terms * step), 0)}
        margin = math.sqrt(len(trial)) * noise * np.eye(len(trial))
        if not linear_algebra.kept(linear_algebra.whitening(bread - margin, everything)).all():
            return {"status": np.array([float(Status.NO_FIT)])}
        inverse = np.linalg.inv(bread)
        step = inverse @ pull
        added_noise = found.noise[1] ** 2 / count + noise**2 * (step @ step)
        middle = bread * max(meat[0], 0) / bread.trace() + added_noise * np.eye(len(trial))
        spread = to_terms @ inverse
        estimates = self._in_own_units(mean + to_terms @ step, spread @ middle @ spread.T)
        return {"status": np.array([float(Status.DONE)]), "fit/estimates": estimates}

    def _in_own_units(self, coefficients: Floats, covariance: Floats) -> Floats:
        middle, radius = self._box[:, :-1]
        origin, unit = self._box[:, -1] if self.family == "linear" else (0, 1)
        contrasts = np.diag(unit / radius)
        contrasts[0] -= unit * middle / radius
        values = contrasts @ coefficients
        values[0] += origin
        estimates = np.zeros((3, self.model.width))
        errors = np.sqrt(((contrasts @ covariance) * contrasts).sum(axis=1))
        estimates[:2, self._roles == Role.FITTED] = values, errors
        return estimates


@dataclass(frozen=True)
class _Found:
    matrix: Floats
    vector: Floats
    number: float
    noise: Floats  # on each of the three

    @property
    def matrix_noise(self) -> float:
        """Off the diagonal."""
        return float(self.noise[0] / math.sqrt(2))


def _regularised(matrix: Floats, noise: float) -> Floats:
    """With as much on its diagonal as keeps it clearly positive, whatever the noise did."""
    each, everything = np.eye(len(matrix)), np.ones(len(matrix), bool)
    ridge = max(math.sqrt(len(matrix)) * noise, 1e-6)
    while not linear_algebra.kept(
        linear_algebra.whitening(matrix + ridge / 2 * each, everything)
    ).all():
        ridge *= 2
    return matrix + ridge * each


def _ends(term: Term, knots: Floats) -> tuple[float, float]:
    low = high = 1.0
    for factor, part in term:
        ends = np.array([0.0, 1.0])
        if factor.column.bounds and not factor.levels:
            ends = factor.part(np.array(factor.column.bounds), part, knots)
        corners = np.outer([low, high], ends)
        low, high = corners.min(), corners.max()
    return low, high
