"""One model to fit: its terms, its likelihood, and its settings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.regression.design import Design, Factor, Role, Term
from wardsum.learning.methods.statistics.regression.sample import Block, Sample
from wardsum.learning.tensors import Flags, Floats


class Derivatives(NamedTuple):
    """Of one site's log-likelihood. The information is the Hessian's negative."""

    weight: float
    likelihood: float
    gradient: Floats
    information: Floats


class Influence(NamedTuple):
    """Of a block's rows."""

    block: Block
    scores: Floats  # what each adds to the gradient
    weighted: Floats  # their products are what each adds to the information
    squares: float = 0  # of the residuals


class Likelihood(Protocol):
    """Coefficients are for standardised terms. The first is the intercept's, if there is one."""

    @property
    def has_intercept(self) -> bool: ...

    @property
    def has_dispersion(self) -> bool: ...

    def tells_within(self, sample: Sample) -> bool:
        """Whether a site with its own baseline says anything about the coefficients."""

    def derivatives(self, fitting: "Fitting") -> Derivatives: ...

    def influences(self, fitting: "Fitting") -> Iterator[Influence]: ...

    def units(self, state: State) -> tuple[float, float]:
        """The origin and unit of the linear predictor."""


@dataclass(frozen=True)
class Model:
    name: str
    design: Design
    places: list[int]  # of its terms in the design; the intercept comes first
    likelihood: Likelihood
    # The outcome, and any offset or treatment. Each must vary among enough patients.
    needed: list[Factor]
    # The places of the outcome and offset, which the terms must not all but determine.
    checked: list[int]
    within: bool = False  # each site has its own baseline
    draws: int = 1
    robust: bool | None = False  # None: if enough patients have several rows
    penalty: float = 0
    l1_ratio: float = 0
    weights: Callable[[Sample, Block, State, int], Floats] | None = None

    @property
    def width(self) -> int:
        return len(self.places)

    @property
    def terms(self) -> list[Term]:
        return [self.design.terms[place] for place in self.places]

    def key(self, name: str) -> str:
        return f"{self.name}/{name}"

    def fitted(self, state: State) -> Flags:
        fitted: Flags = state[self.key("roles")] == Role.FITTED
        fitted[0] = self.likelihood.has_intercept and not self.within
        return fitted

    def fittings(self, sample: Sample, state: State) -> Iterator["Fitting"]:
        for draw, trial in enumerate(state[self.key("trial")]):
            yield Fitting(self, sample, state, draw, trial)

    def ridge(self, weight: float) -> Floats:
        """What the penalty adds to the information's diagonal. The intercept has none."""
        return np.where(np.arange(self.width), weight * self.penalty * (1 - self.l1_ratio), 0.0)


@dataclass(frozen=True)
class Fitting:
    """A model at trial coefficients, on one site's rows as one imputation has them."""

    model: Model
    sample: Sample
    state: State
    draw: int
    coefficients: Floats

    def blocks(self) -> Iterator[tuple[Block, Floats, Floats]]:
        """Each with the model's own terms, and its rows' weights."""
        weigh = self.model.weights
        for block in self.sample.blocks(self.draw):
            x = block.lines(self.model.places)
            weights = weigh(self.sample, block, self.state, self.draw) if weigh else x[0] * 0 + 1
            yield block, x, weights
