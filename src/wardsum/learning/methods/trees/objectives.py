"""What boosting minimises for each kind of outcome. Each row has a line of scores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.arithmetic import log
from wardsum.learning.outcomes.histograms import probabilities
from wardsum.learning.outcomes.knots import VALUES
from wardsum.learning.outcomes.labels import Labels
from wardsum.learning.outcomes.number import Number
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.outcomes.survival import TimeUntil
from wardsum.learning.tensors import Floats, Integers

Targets = NDArray[Any]


class Objective(ABC):
    # XGBoost's name for an objective that turns these scores into the same predictions.
    name: ClassVar[str]
    # The most that a row usually adds to a second derivative.
    curvature: ClassVar[float] = 1
    # The most that one leaf's Newton step may be.
    largest_step: ClassVar[float] = 3

    @property
    def scores(self) -> int:
        return 1

    @property
    def moving(self) -> int:
        """The most that the sizes of a row's gradients add up to."""
        return self.scores

    @property
    @abstractmethod
    def opening_size(self) -> int: ...

    @abstractmethod
    def opening(self, y: Targets, weights: Integers) -> Integers:
        """Sums from which `start` follows. A row adds at most its weight in all."""

    @abstractmethod
    def start(self, sums: Floats, noise: float) -> tuple[Floats, float]:
        """The scores before any tree, and the `unit` in which the outcome is measured."""

    @abstractmethod
    def derivatives(self, scores: Floats, y: Targets, unit: float) -> tuple[Floats, Floats]: ...

    @abstractmethod
    def losses(self, scores: Floats, y: Targets, unit: float) -> Floats: ...

    def affine(self, base: Floats, unit: float) -> tuple[Floats, float]:
        """The offset and the scale that make predictions of what the trees add."""
        return base, 1

    def outputs(self, added: Floats, base: Floats, unit: float) -> Floats:
        """As the outcome takes a model's."""
        offset, scale = self.affine(base, unit)
        return offset + scale * added


@dataclass(frozen=True)
class Logistic(Objective):
    """Each label's log odds."""

    name = "binary:logistic"
    curvature = 0.25

    labels: int

    @property
    def scores(self) -> int:
        return self.labels

    @property
    def opening_size(self) -> int:
        return 2 * self.labels

    def opening(self, y: Targets, weights: Integers) -> Integers:
        present, shares = y.reshape(-1, self.labels) > 0, weights // self.labels
        return np.append(shares @ present, shares @ ~present)

    def start(self, sums: Floats, noise: float) -> tuple[Floats, float]:
        present, absent = sums.clip(max(noise, 0.5 / self.labels)).reshape(2, -1)
        return log(present / absent), 1

    def derivatives(self, scores: Floats, y: Targets, unit: float) -> tuple[Floats, Floats]:
        risks = 1 / (1 + np.exp(-scores.clip(-30, 30)))
        return risks - y.reshape(scores.shape), risks * (1 - risks)

    def losses(self, scores: Floats, y: Targets, unit: float) -> Floats:
        return np.asarray((np.logaddexp(0, scores) - scores * y.reshape(scores.shape)).sum(axis=1))


@dataclass(frozen=True)
class TwoClasses(Logistic):
    labels: int = 1

    def outputs(self, added: Floats, base: Floats, unit: float) -> Floats:
        return (base + added) * np.arange(2, dtype=np.float64)


@dataclass(frozen=True)
class Softmax(Objective):
    """Its curvatures are doubled, since the steps of two rival classes add up."""

    name = "multi:softprob"
    curvature = 0.5

    classes: int

    @property
    def scores(self) -> int:
        return self.classes

    @property
    def moving(self) -> int:
        return 2

    @property
    def opening_size(self) -> int:
        return self.classes

    def opening(self, y: Targets, weights: Integers) -> Integers:
        return np.asarray(weights @ (y[:, None] == np.arange(self.classes)))

    def start(self, sums: Floats, noise: float) -> tuple[Floats, float]:
        counts = sums.clip(max(noise, 0.5))
        return log(counts / counts.max()), 1

    def derivatives(self, scores: Floats, y: Targets, unit: float) -> tuple[Floats, Floats]:
        risks = probabilities(scores)
        return risks - (y[:, None] == np.arange(self.classes)), 2 * risks * (1 - risks)

    def losses(self, scores: Floats, y: Targets, unit: float) -> Floats:
        return np.asarray(np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(y)), y])


@dataclass(frozen=True)
class Squares(Objective):
    """Scores count from the lower bound. With noise, an error counts as at most `unit`."""

    name = "reg:squarederror"
    largest_step = np.inf

    low: float
    high: float

    @property
    def opening_size(self) -> int:
        return VALUES.size

    def opening(self, y: Targets, weights: Integers) -> Integers:
        return VALUES.count(
            (y.clip(self.low, self.high) - self.low) / (self.high - self.low), weights
        )

    def start(self, sums: Floats, noise: float) -> tuple[Floats, float]:
        mean, spread = VALUES.moments(sums, noise)
        share = 2 * spread if noise else 1
        return np.array([mean / share]), share * (self.high - self.low)

    def derivatives(self, scores: Floats, y: Targets, unit: float) -> tuple[Floats, Floats]:
        return scores - (y[:, None] - self.low) / unit, np.ones_like(scores)

    def losses(self, scores: Floats, y: Targets, unit: float) -> Floats:
        return self.derivatives(scores, y, unit)[0][:, 0] ** 2

    def affine(self, base: Floats, unit: float) -> tuple[Floats, float]:
        return self.low + base * unit, unit


@dataclass(frozen=True)
class Hazards(Objective):
    """The log of a hazard that is constant in time. Unlike Cox's, its loss is a sum over rows."""

    name = "survival:cox"
    largest_step = 1

    outcome: TimeUntil

    @property
    def opening_size(self) -> int:
        return 2

    def opening(self, y: Targets, weights: Integers) -> Integers:
        return self.outcome.follow_up(y, weights // 2)

    def start(self, sums: Floats, noise: float) -> tuple[Floats, float]:
        time, events = sums.clip(max(noise, 1e-9))
        return log(np.array([events / time])), 1

    def derivatives(self, scores: Floats, y: Targets, unit: float) -> tuple[Floats, Floats]:
        expected = np.exp(scores.clip(-30, 30)) * (y[:, :1] / self.outcome.longest).clip(0)
        return expected - y[:, 1:], expected

    def losses(self, scores: Floats, y: Targets, unit: float) -> Floats:
        return np.asarray(self.derivatives(scores, y, unit)[1][:, 0] - y[:, 1] * scores[:, 0])

    def affine(self, base: Floats, unit: float) -> tuple[Floats, float]:
        """A prediction is relative to the cohort's own hazard."""
        return 0 * base, 1


def objective_of(outcome: Outcome) -> Objective | None:
    if outcome.classes:
        return TwoClasses() if outcome.outputs == 2 else Softmax(outcome.outputs)
    if isinstance(outcome, Number):
        return Squares(*outcome.bounds)
    if isinstance(outcome, Labels):
        return Logistic(outcome.outputs)
    return Hazards(outcome) if isinstance(outcome, TimeUntil) else None
