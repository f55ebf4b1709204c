"""When a noised release leaves. Its time must say nothing of the patients.

A release is a series of parts, and each lasts for a slot whose length is fixed before it starts:
a multiple of the processor time that the same part took on blank rows. Other work on the machine
can make a part late, and it then ends with a later slot. Only its own processor time can make it
overrun.
"""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from wardsum.data.scratch import NoRoom
from wardsum.datasite.release.blanks import Blank
from wardsum.datasite.release.refusals import Breach, Unreadable
from wardsum.sandbox import SandboxFault, Stopped

T = TypeVar("T")
# Makes ready, untimed, the same work on blank rows.
Rehearsal = Callable[[Blank], Callable[[], object]]

# Each later slot is this much longer, up to the widest step.
_GROWTH, _WIDEST_STEP_SECONDS = 1.5, 60
# Processor time itself varies with the machine's load, so an overrun is well past the slot.
_OVERRUN_FACTOR, _OVERRUN_SECONDS = 2, 0.25
_MACHINE_FAULTS = (OSError, sqlite3.Error, MemoryError, NoRoom, SandboxFault, Stopped, Unreadable)


class Clock:
    """It is monotonic, so setting the machine's time changes nothing."""

    def __init__(self, sleep: Callable[[float], None] = time.sleep) -> None:
        self._sleep, self._in_sandbox = sleep, 0.0

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        self._sleep(seconds)

    def worked(self) -> float:
        """Seconds of processor time: this thread's, and its runs' in the sandbox."""
        return time.thread_time() + self._in_sandbox

    def count(self, seconds: float) -> None:
        self._in_sandbox += seconds


@dataclass(frozen=True)
class Part:
    """Its slot is `margin` times its work on blank rows, plus `slack` seconds.

    `name` is for the owner. `case` tells apart parts of one name whose public sizes differ.
    `lent` is how long submitted code has within it, which is added to the slot.
    """

    name: str
    case: Hashable = None
    margin: float = 3
    slack: float = 0.1
    lent: float = 0
    scale: float = 0  # the largest work over its rehearsal, if that is not on the blank rows


class Pacer:
    """Does the work and nothing else: without noise, on mock rows, and in the simulator."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()

    def run(self, part: Part, work: Callable[[], T], rehearsal: Rehearsal) -> T:
        """`work` may be called twice, and must then do the same again."""
        return work()

    @contextmanager
    def slot(self, part: Part, seconds: float = 0) -> Iterator[None]:
        yield

    @contextmanager
    def lending(self, seconds: float) -> Iterator[None]:
        """Around a run of submitted code that is stopped after so long."""
        yield


class Deadlines(Pacer):
    """One study's, at a real site. `run` raises `Breach` if the work fails or overruns."""

    def __init__(self, blank: Blank, clock: Clock) -> None:
        super().__init__(clock)
        self._blank = blank
        self._allowances: dict[Part, float] = {}
        self._stretch = defaultdict[Part, float](lambda: 1)

    def run(self, part: Part, work: Callable[[], T], rehearsal: Rehearsal) -> T:
        if part not in self._allowances:
            self._allowances[part] = self._rehearse(part, rehearsal)
        with self.slot(part, self._allowances[part]):
            try:
                return self._within(part, self._allowances[part], work)
            except Breach:
                pass
            # A killed process or a slower processor looks the same, but does not do so twice.
            with _as_breach(part):
                allowance = self._rehearse(part, rehearsal)
            return self._within(part, allowance, work)

    @contextmanager
    def slot(self, part: Part, seconds: float = 0) -> Iterator[None]:
        length = first = (seconds + part.slack) * self._stretch[part]
        start = self.clock.now() + part.lent
        try:
            yield
        finally:
            while start + length < self.clock.now():
                length += min(length * (_GROWTH - 1), max(first, _WIDEST_STEP_SECONDS))
            # The slot stays longer, so that lateness cannot be provoked and measured again.
            if length > first:
                self._stretch[part] *= _GROWTH
            self._wait_until(start + length)

    @contextmanager
    def lending(self, seconds: float) -> Iterator[None]:
        """It lasts that long whatever the code does, and none of it counts as the site's work."""
        start, worked = self.clock.now(), self.clock.worked()
        yield
        self.clock.count(worked - self.clock.worked())
        self._wait_until(start + seconds)

    def _rehearse(self, part: Part, rehearsal: Rehearsal) -> float:
        work, start = rehearsal(self._blank), self.clock.worked()
        work()
        return part.margin * (part.scale or self._blank.scale) * (self.clock.worked() - start)

    def _within(self, part: Part, allowance: float, work: Callable[[], T]) -> T:
        start = self.clock.worked()
        with _as_breach(part):
            result = work()
        if self.clock.worked() - start > _OVERRUN_FACTOR * allowance + _OVERRUN_SECONDS:
            raise Breach(f"{part.name} took far longer on the records than on blank rows")
        return result

    def _wait_until(self, moment: float) -> None:
        self.clock.sleep(max(moment - self.clock.now(), 0))


@contextmanager
def _as_breach(part: Part) -> Iterator[None]:
    try:
        yield
    except _MACHINE_FAULTS:
        raise
    except Exception as error:
        raise Breach(f"{part.name} failed on the records") from error
