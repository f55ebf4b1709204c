"""A statistic as steps in turn, each of which takes real-valued sums for one round or several."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.releases import EXACT_UNIT, RowSums, Total
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.methods.wide_sums import capacity, from_digits, to_digits
from wardsum.learning.tensors import Floats, Integers, Tensors

Sums = Mapping[str, Any]
# The limbs of a sum that no row adds more than 1 to, and of one that may be as large as 1e90.
COUNT, WIDE = 1, 20
_HEADER = 2  # the rows, and the sites whose sums left their range


class Status(IntEnum):
    """How it ended. Each failure stands for several causes, so none tells of one patient."""

    RUNNING = 0
    DONE = 1
    NO_FIT = 2
    FEW_OUTCOMES = 3
    FEW_PATIENTS = 4
    SITE_REFUSED = 5


class Sum(NamedTuple):
    """Each value travels as `limbs` wide digits."""

    shape: tuple[int, ...] = ()
    limbs: int = 3
    own: bool = False  # kept apart for each site whose owner agrees

    @property
    def size(self) -> int:
        return self.limbs * math.prod(self.shape)

    def holds(self, values: Floats, rows: int) -> bool:
        return bool((np.abs(values) <= capacity(self.limbs) * max(rows, 1)).all())

    def encode(self, values: Floats) -> Integers:
        return to_digits(np.broadcast_to(values, self.shape), self.limbs)

    def decode(self, sums: Floats) -> Floats:
        return from_digits(sums, self.limbs).reshape(self.shape)


@dataclass(frozen=True)
class Advance:
    changes: Tensors = field(default_factory=dict)
    again: bool = False
    failure: Status | None = None


class Step(ABC):
    rounds = 1  # the most that it takes

    @abstractmethod
    def sums(self) -> dict[str, Sum]: ...

    def start(self) -> Tensors:
        """What `measure` needs of it, and what may be disclosed. The rest are working notes."""
        return {}

    @abstractmethod
    def measure(self, sample: Sample, state: State) -> Sums:
        """A sum that is left out is zero."""

    @abstractmethod
    def absorb(self, sums: Sums, state: State) -> Advance:
        """A sum that is `own` maps each site that stands apart to its values."""

    def overflowed(self, state: State) -> Advance:
        return Advance(failure=Status.NO_FIT)


class Procedure:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps

    @property
    def rounds(self) -> int:
        return sum(step.rounds for step in self.steps)

    def release(self) -> RowSums:
        common, own = (
            max(sum(s.size for s in step.sums().values() if s.own == apart) for step in self.steps)
            for apart in (False, True)
        )
        common += _HEADER
        return RowSums(common + own, by_site=bool(own), common=common if own else 0)

    def start(self) -> Tensors:
        state = {"status": np.zeros(1), "step": np.zeros(1)}
        for step in self.steps:
            state |= step.start()
        return state

    def measure(self, sample: Sample, rows: int, state: State) -> Integers:
        vector, step = np.zeros(self.release().size, np.int64), self._step(state)
        vector[0] = rows * EXACT_UNIT
        with np.errstate(all="ignore"):
            found = self._measured(step, sample, state) if rows else {}
        layout = [own for own in self._layout(step) if found and own[0] in found]
        if found is None or not all(kind.holds(found[name], rows) for name, kind, _ in layout):
            vector[1] = EXACT_UNIT
            return vector
        for name, kind, place in layout:
            vector[place] = kind.encode(found[name])
        return vector

    def absorb(self, total: Total, state: State) -> Tensors:
        step, (rows, overflows) = self._step(state), total.values[:_HEADER]
        if "rows" in state and 0 < state["rows"][0] != rows:
            # A site left or came back, so the sums so far are of other patients.
            return self.start() | {"rows": np.zeros(1), "tries": np.zeros(1)}
        common = total.values[: self.release().common]
        sums = {
            name: {
                site: kind.decode(np.append(common, own)[place])
                for site, own in total.by_site.items()
            }
            if kind.own
            else kind.decode(total.values[place])
            for name, kind, place in self._layout(step)
        }
        advance = step.overflowed(state) if overflows else step.absorb(sums, state)
        return self._advanced(advance, state) | {"rows": np.array([rows])}

    def alone(self, sample: Sample, state: State) -> Tensors:
        """The state in which it ends on one site's own rows. It stays at that site."""
        state = {**state, **self.start(), "tries": np.zeros(1)}
        while status(state) == Status.RUNNING:
            step = self._step(state)
            found = self._measured(step, sample, state)
            if found is None or not all(np.isfinite(values).all() for values in found.values()):
                advance = step.overflowed(state)
            else:
                zeros = {name: np.zeros(kind.shape) for name, kind in step.sums().items()}
                advance = step.absorb(zeros | found, state)
            state |= self._advanced(advance, state)
        return state

    def _measured(self, step: Step, sample: Sample, state: State) -> Tensors | None:
        try:
            return {k: np.asarray(v, np.float64) for k, v in step.measure(sample, state).items()}
        except (np.linalg.LinAlgError, OverflowError):
            return None

    def _step(self, state: State) -> Step:
        return self.steps[whole(state["step"][0], 0, len(self.steps) - 1)]

    def _layout(self, step: Step) -> Iterator[tuple[str, Sum, slice]]:
        starts = {False: _HEADER, True: self.release().common}
        for name, kind in step.sums().items():
            yield name, kind, slice(starts[kind.own], starts[kind.own] + kind.size)
            starts[kind.own] += kind.size

    def _advanced(self, advance: Advance, state: State) -> Tensors:
        tries = state.get("tries", np.zeros(1)) + 1 if advance.again else np.zeros(1)
        following = state["step"] + (not advance.again)
        ended = Status.DONE if following[0] == len(self.steps) else Status.RUNNING
        if tries[0] >= self._step(state).rounds:
            ended = Status.NO_FIT
        ending = np.array([float(advance.failure or ended)])
        return advance.changes | {"tries": tries, "step": following, "status": ending}


def status(state: State) -> Status:
    return Status(int(state["status"][0]))


def whole(value: float, low: int, high: int) -> int:
    """From a state that may hold any value."""
    return int(np.clip(np.nan_to_num(value), low, high))
