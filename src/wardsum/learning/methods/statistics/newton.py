"""Maximum likelihood by Newton's method, from the sum of the sites' derivatives."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.design import Design
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

ROUNDS = 40  # a fit takes about 7; it takes 15 to 35 to be sure of separation
REACH = 2.0  # a Cox gradient is the difference of two values within ±1
LARGEST_SCORE = 200.0  # keeps the square of its exponential within a float

_UNIT = 2**30
_TOTALS = 5
_LIKELIHOOD_SCALE = 256  # brings a row's log-likelihood within the reach
_COLLINEAR, _NO_INFORMATION = 1e-10, 1e-12
_CONVERGED, _FLAT = 1e-12, 1e-8  # of the squared Newton decrement


class Status(IntEnum):
    NEW = 0
    CLIMBING = 1
    CONVERGED = 2
    SEPARATED = 3
    SINGULAR = 4
    NO_CONTRAST = 5


class Role(IntEnum):
    FITTED = 0
    REFERENCE = 1
    EMPTY = 2
    COLLINEAR = 3


@dataclass
class Derivatives:
    """Of one site's log-likelihood. The information is the Hessian's negative."""

    rows: int
    events: int
    likelihood: float
    gradient: Floats
    information: Floats
    overflowed: bool = False  # the coefficients were too large to evaluate


class Newton:
    """Releases the rows used and dropped, the events, and the likelihood and its derivatives.

    Each travels as two integers, the second holding what the first rounded off. One alone would
    lose a column whose values are small beside its bounds.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        self.width = len(design.terms)
        self.size = 2 * (_TOTALS + self.width + self.width * (self.width + 1) // 2)

    def problems(self, method: str) -> list[str]:
        return too_large(method, self.size, "List fewer features, or ones with fewer levels.")

    def start(self) -> Tensors:
        vectors = "trial", "accepted", "errors", "roles", "growing"
        scalars = "status", "rows", "dropped", "events", "likelihood", "decrement"
        return {name: np.zeros(self.width if name in vectors else 1) for name in vectors + scalars}

    def trial(self, state: State) -> Floats:
        return np.nan_to_num(state["trial"]).clip(-1e100, 1e100)

    def nothing(self, rows: int, events: int) -> Derivatives:
        return Derivatives(rows, events, 0, np.zeros(self.width), np.zeros((self.width,) * 2))

    def encode(self, found: Derivatives, sample: "Rows") -> Integers:
        dropped = len(sample.y) - found.rows
        likelihood = found.likelihood / _LIKELIHOOD_SCALE
        totals = [found.rows, dropped, found.events, found.overflowed, likelihood]
        triangle = found.information[np.triu_indices(self.width)]
        limit = REACH * float(sample.weights.sum())
        steps = (np.concatenate([totals, found.gradient, triangle]) * _UNIT).clip(-limit, limit)
        whole = np.rint(steps)
        return np.append(whole, np.rint((steps - whole) * _UNIT)).astype(np.int64)

    def absorb(self, sums: Floats, earlier: State) -> Tensors:
        whole, rest = sums.reshape(2, -1)
        values = whole + rest / _UNIT
        rows, dropped, events, overflowed, likelihood = values[:_TOTALS]
        gradient, triangle = np.split(values[_TOTALS:], [self.width])
        information = np.zeros((self.width, self.width))
        upper = np.triu_indices(self.width)
        information[upper] = information.T[upper] = triangle

        state = {name: np.array(earlier[name]) for name in self.start()}
        if status(state) == Status.NEW:
            state["rows"][0], state["dropped"][0], state["events"][0] = rows, dropped, events
            if not events or (self.design.intercept and events == rows):
                state["status"][0] = Status.NO_CONTRAST
                return state
            state["roles"] = self._roles(information)
        elif (rows, events) != (state["rows"][0], state["events"][0]):
            return self.start()  # a site left or came back, so this is another likelihood
        elif overflowed or likelihood < state["likelihood"][0] * (1 + 1e-10) - 1e-13:
            state["trial"] = (state["trial"] + state["accepted"]) / 2
            return state
        state["likelihood"][0] = likelihood
        state["status"][0] = _step(state, gradient, information)
        return state

    def disclose(self, state: State) -> Tensors:
        return {name: state[name] for name in self.start()}

    def _roles(self, information: Floats) -> Floats:
        """In order, by a Cholesky factorisation that skips what earlier terms already explain."""
        own = information.diagonal()
        roles = np.where(own > _NO_INFORMATION, Role.FITTED, Role.EMPTY).astype(np.float64)
        for column, span in self.design.spans:
            if column.levels and len(held := np.flatnonzero(roles[span] == Role.FITTED)):
                roles[span.start + held[0]] = Role.REFERENCE
        factor = np.zeros_like(information)
        for term in np.flatnonzero(roles == Role.FITTED):
            left = information[term:, term] - factor[term:, :term] @ factor[term, :term]
            if left[0] > max(_COLLINEAR * own[term], _NO_INFORMATION):
                factor[term:, term] = left / math.sqrt(left[0])
            else:
                roles[term] = Role.COLLINEAR
        return roles


def status(state: State) -> Status:
    return Status(int(state["status"][0]))


def has_ended(state: State) -> bool:
    return status(state) > Status.CLIMBING


def _step(state: dict[str, Floats], gradient: Floats, information: Floats) -> Status:
    fitted: NDArray[np.bool_] = state["roles"] == Role.FITTED
    try:
        root = np.linalg.inv(np.linalg.cholesky(information[np.ix_(fitted, fitted)]))
    except np.linalg.LinAlgError:
        return Status.SINGULAR
    whitened = root @ gradient[fitted]
    errors = np.linalg.norm(root, axis=0)
    decrement, earlier = float(whitened @ whitened), state["decrement"][0]
    state["growing"][fitted] = errors > 1.2 * state["errors"][fitted]
    state["errors"][fitted], state["decrement"][0] = errors, decrement
    state["accepted"] = state["trial"].copy()
    state["trial"][fitted] += root.T @ whitened
    if decrement < _CONVERGED:
        return Status.CONVERGED
    # Near a maximum the decrement squares itself each round. On the way to infinity it only
    # shrinks by a factor of e, while the standard errors grow by its root.
    return Status.SEPARATED if 0 < earlier / 10 < decrement < _FLAT else Status.CLIMBING
