"""Grids of times that all sites share. They follow the cohort's events, not the schema's bounds."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.procedure import COUNT, Advance, Step, Sum, Sums, whole
from wardsum.learning.methods.statistics.regression.design import Factor
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_POWERS = range(-12, 32)
# A time is rounded up to 3 digits; a curve's steps end at times of 2 digits. Each has its decades,
# which are so many that one time such as 99999999 leaves the others their digits.
_FINE, _ROUND = (3, 11), (2, 10)
_CELLS = {"curves": 400, "model": 400, "concordance": 64}


class FollowUp(NamedTuple):
    """Of each row. It is at risk after its entry, up to and including its time."""

    times: Floats
    entries: Floats
    events: Flags

    def take(self, chosen: Flags | Integers | slice) -> "FollowUp":
        return FollowUp(self.times[chosen], self.entries[chosen], self.events[chosen])


@dataclass(frozen=True)
class Timing:
    """A survival analysis's own columns."""

    time: Factor
    event: Factor
    entry: Factor | None
    by: Factor | None
    horizon: float | None

    def follow_up(self, rows: "Rows") -> FollowUp:
        entries = self.entry.values(rows.frame) if self.entry else np.full(len(rows), -np.inf)
        return FollowUp(self.time.values(rows.frame), entries, self.event.values(rows.frame) == 1)

    def groups(self, rows: "Rows") -> Integers:
        """-1 for a row in none."""
        if not self.by:
            return np.zeros(len(rows), np.int64)
        return np.nan_to_num(self.by.values(rows.frame), nan=-1).astype(np.int64)

    @property
    def labels(self) -> list[str]:
        return [f"{self.by.name} = {level}" for level in self.by.levels] if self.by else ["Overall"]

    def eligible(self, rows: "Rows") -> Flags:
        times, entries, _ = self.follow_up(rows)
        return np.asarray((times >= 0) & (times > entries) & (self.groups(rows) >= 0))

    def round_times(self, state: State) -> Floats:
        return self._points(state, *_ROUND)

    def fine_times(self, state: State) -> Floats:
        return self._points(state, *_FINE)

    def _points(self, state: State, digits: int, decades: int) -> Floats:
        top = whole(state["times/power"][0], _POWERS[0], _POWERS[-1])
        return np.sort(np.append(_decimals(top, digits, decades), self.horizon or 0))


@lru_cache(8)
def _decimals(top: int, digits: int, decades: int) -> Floats:
    """Every number of so many digits in the decades up to 10 ** top. The lowest starts at 0."""
    finest, numbers = top - digits - decades + 1, range(10**digits)
    points = [f"{number}e{finest}" for number in numbers]
    for power in range(finest + 1, finest + decades):
        points += [f"{number}e{power}" for number in numbers[len(numbers) // 10 :]]
    return np.array([*map(float, points), float(f"1e{top}")])


ROUND_TIMES, _FINE_TIMES = (
    10**digits + (decades - 1) * 9 * 10 ** (digits - 1) + 2 for digits, decades in (_ROUND, _FINE)
)


def cell_count(name: str) -> int:
    """A round time or the horizon also ends a cell."""
    return _CELLS[name] + (ROUND_TIMES if name == "curves" else 1)


@dataclass(frozen=True)
class Cells:
    """Each holds the events up to its end, as a tie. All who outlast its floor are at risk."""

    floors: Floats
    ends: Floats

    @classmethod
    def of(cls, state: State, name: str) -> Self:
        return cls(*state[f"times/{name}"])

    @classmethod
    def exact(cls, rows: FollowUp) -> Self:
        times = np.unique(rows.times[rows.events])
        return cls(np.nextafter(times, -np.inf), times)

    def __len__(self) -> int:
        return len(self.ends)

    def spans(self, rows: FollowUp) -> tuple[Integers, Integers]:
        """The first cell in which each row is at risk, and the one after its last."""
        with_event = (np.searchsorted(self.ends, rows.times) + 1).clip(max=len(self))
        stops = np.where(rows.events, with_event, np.searchsorted(self.floors, rows.times))
        return np.minimum(np.searchsorted(self.floors, rows.entries), stops - rows.events), stops

    def counts(self, rows: FollowUp, groups: Integers, size: int) -> Floats:
        """The rows at risk, and the events, for each group and cell."""
        firsts, stops = self.spans(rows)
        changes, events = np.zeros((2, size, len(self) + 1))
        np.add.at(changes, (groups, firsts), 1)
        np.add.at(changes, (groups, stops), -1)
        np.add.at(events, (groups, stops), rows.events)
        return np.array([changes.cumsum(axis=1)[:, :-1], events[:, 1:]])


@dataclass
class Times(Step):
    """The first round counts the events by their power of ten, and the second by their time."""

    timing: Timing
    rounds = 2

    def sums(self) -> dict[str, Sum]:
        return {"events": Sum((_FINE_TIMES,), COUNT)}

    def start(self) -> Tensors:
        cells = {f"times/{name}": np.zeros((2, cell_count(name))) for name in _CELLS}
        return cells | {"times/power": np.zeros(1), "times/scaled": np.zeros(1)}

    def measure(self, sample: Sample, state: State) -> Sums:
        times, _, events = self.timing.follow_up(sample.rows)
        powers = np.array([float(f"1e{power}") for power in _POWERS])
        points = self.timing.fine_times(state) if state["times/scaled"][0] else powers
        places = np.searchsorted(points, times[events & self.timing.eligible(sample.rows)])
        return {"events": np.bincount(places.clip(max=len(points) - 1), minlength=_FINE_TIMES)}

    def absorb(self, sums: Sums, state: State) -> Advance:
        held = np.flatnonzero(sums["events"])
        if not state["times/scaled"][0]:
            power = np.array([float(_POWERS[held.max(initial=0)])])
            return Advance({"times/power": power, "times/scaled": np.ones(1)}, again=True)
        changes, points = Tensors(), self.timing.fine_times(state)
        counts, below = sums["events"][held], np.append(-1, points)
        for name, most in _CELLS.items():
            cuts = (
                self.timing.round_times(state) if name == "curves" else [self.timing.horizon or 0]
            )
            before = counts.cumsum() - counts
            shares = before if len(held) <= most else before * most // counts.sum()
            labels = shares + np.searchsorted(cuts, points[held])
            lasts = np.flatnonzero(np.diff(labels, append=np.inf))
            halves = (counts.cumsum()[lasts] + np.append(0, counts.cumsum()[lasts])[:-1]) / 2
            middles = held[np.searchsorted(counts.cumsum(), halves)]
            cells = np.full((3, cell_count(name)), np.inf)
            cells[:, : len(lasts)] = below[middles], points[held[lasts]], points[middles]
            changes |= {f"times/{name}": cells[:2], f"times/{name}/middles": cells[2]}
        return Advance(changes)
