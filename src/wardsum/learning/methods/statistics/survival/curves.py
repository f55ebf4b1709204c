"""Kaplan-Meier curves, their medians and the log-rank test, as they may leave the sites.

Each group's steps divide those of the overall curve, and the overall counts are the sums of the
groups' own. So subtracting them gives nothing new.
"""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from typing import TYPE_CHECKING

import numpy as np

from wardsum.learning.methods.groups import Groups, Partition
from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.linear_algebra import added
from wardsum.learning.methods.statistics.procedure import COUNT, Advance, Step, Sum, Sums
from wardsum.learning.methods.statistics.regression.fit import WITHHELD
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.methods.statistics.survival import kaplan_meier
from wardsum.learning.methods.statistics.survival.steps import (
    CENSORED,
    ENTERED,
    EVENTS,
    MOST_STEPS,
    Exits,
    divided,
)
from wardsum.learning.methods.statistics.survival.times import (
    ROUND_TIMES,
    Cells,
    Timing,
    cell_count,
)
from wardsum.learning.outcomes.scorer import enough
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_LANDMARKS, _DECIMALS = 6, 4
FIELDS = "times", "at_risk", "events", "censored", "survival", "low", "high"


def no_curves(groups: int) -> Tensors:
    """The overall curve comes first. A step that is not used has the time `WITHHELD`."""
    return {
        "curves": np.full((1 + groups, len(FIELDS), MOST_STEPS), float(WITHHELD)),
        "medians": np.full((1 + groups, 3), float(WITHHELD)),
        "log_rank": np.zeros(2),
        "untimed": np.full(1, float(WITHHELD)),
    }


def landmarks(last: float, horizon: float | None) -> list[float]:
    """The horizon, and a few round times."""
    power = Decimal(last / _LANDMARKS).adjusted()
    step = next(m for m in (1, 2, 5, 10) if float(f"{m * _LANDMARKS}e{power}") >= last)
    times = [float(f"{step * number}e{power}") for number in range(1, _LANDMARKS + 1)]
    return [time for time in dict.fromkeys([horizon, *times]) if time and time <= last]


@dataclass
class Curves(Step):
    timing: Timing
    min_cell: int

    @property
    def _size(self) -> int:
        return len(self.timing.labels)

    @property
    def _least(self) -> float:
        """Where no rule asks for several patients, any share of one is enough, but not none."""
        return self.min_cell if self.min_cell > 1 else 0.5

    def groups(self) -> dict[str, Groups]:
        def with_events(rows: "Rows") -> Integers:
            return np.where(self.timing.follow_up(rows).events, self.timing.groups(rows), -1)

        return {
            "group": Partition(self._size, self.timing.groups),
            "group-events": Partition(self._size, with_events),
        }

    def sums(self) -> dict[str, Sum]:
        kinds = 3 if self.timing.entry else 2
        return {
            "cells": Sum((2, self._size, cell_count("curves")), COUNT),
            # In rows and in patients. The last time is for all who outlast the others.
            "exits": Sum((self._size, 2, kinds, ROUND_TIMES + 1), COUNT),
            "untimed": Sum((2,), COUNT),
        }

    def start(self) -> Tensors:
        return no_curves(self._size) | {"failure": np.zeros(cell_count("curves"))}

    def measure(self, sample: Sample, state: State) -> Sums:
        timed, times = self.timing.eligible(sample.rows), self.timing.round_times(state)
        rows, groups = (
            self.timing.follow_up(sample.rows).take(timed),
            self.timing.groups(sample.rows),
        )
        groups, patients = groups[timed], sample.rows.patients[timed]
        # Groups without a curve are pooled, and a patient counts once in all of them together.
        pooled = np.where(self._flags(state, "group-events")[groups], self._size, groups)
        exits = np.zeros(self.sums()["exits"].shape)
        moments = [(np.where(rows.events, EVENTS, CENSORED), rows.times)]
        moments += [(np.full(len(groups), ENTERED), rows.entries)] if self.timing.entry else []
        for kinds, when in moments:
            places = np.searchsorted(times, when)
            np.add.at(exits[:, 0], (groups, kinds, places), 1)
            np.add.at(exits[:, 1], (groups, kinds, places), _shares(patients, 3 * pooled + kinds))
        return {
            "cells": Cells.of(state, "curves").counts(rows, groups, self._size),
            "exits": exits,
            "untimed": [(~timed).sum(), sample.count_patients(~timed)],
        }

    def absorb(self, sums: Sums, state: State) -> Advance:
        (at_risk, events), (untimed, untimed_patients) = sums["cells"], sums["untimed"]
        shown = no_curves(self._size)
        if untimed_patients >= self.min_cell:
            shown["untimed"][0] = untimed
        everyone = Exits(*sums["exits"].sum(axis=0))
        if not enough(everyone.patients[EVENTS].sum(), self._least):
            return Advance(shown)
        drawn = ~self._flags(state, "group-events")
        drawn &= enough(sums["exits"][:, 1, EVENTS].sum(axis=1), self._least)
        if self.timing.by:
            # Beside the others' curves, the statistic would give a small group's events back.
            tested = ~self._flags(state, "group") & (drawn | (self.min_cell <= 1))
            shown["log_rank"][:] = kaplan_meier.log_rank(at_risk[tested], events[tested])
        self._draw(shown, drawn, sums, state)
        all_events = events.sum(axis=0)
        failure = 1 - kaplan_meier.survival_of(at_risk.sum(axis=0), all_events)
        centred = failure - added(failure * all_events) / all_events.sum()
        return Advance(
            shown | {"failure": centred, "at_horizon": self._horizon_holds(everyone, state)}
        )

    def _draw(self, shown: Tensors, drawn: Flags, sums: Sums, state: State) -> None:
        least, times = self._least, self.timing.round_times(state)
        each = [Exits(*own) for own in sums["exits"]]
        parts, rest = [each[n] for n in np.flatnonzero(drawn)], Exits(*sums["exits"][~drawn].sum(0))
        # The rest join the overall curve as one group, or are too few to matter to it.
        joins = enough(rest.patients[EVENTS].sum(), least)
        has_overall = joins or not enough(rest.patients[:ENTERED].sum(), least)
        parts += [rest] if joins else []
        if not parts:
            return
        last = self._last_end(parts, times)
        preferred = np.searchsorted(times, landmarks(times[last], self.timing.horizon)).tolist()
        common = divided([last], parts, preferred, least) if has_overall else [last]
        overall = np.zeros((3, len(common)))
        for group, part in zip([*np.flatnonzero(drawn), None], parts, strict=False):
            ends = common if group is None else divided(common, [part], preferred, least)
            counts = part.counts(ends, least)
            overall += _merged(counts, np.searchsorted(ends, common))
            if group is not None and self.timing.by:
                self._put(
                    shown, 1 + group, [part], times[ends], counts, sums["cells"][:, group], state
                )
        if has_overall:
            cells = sums["cells"][:, drawn | joins].sum(axis=1)
            self._put(shown, 0, parts, times[common], overall, cells, state)

    def _put(
        self,
        shown: Tensors,
        place: int,
        parts: list[Exits],
        times: Floats,
        counts: Floats,
        cells: Floats,
        state: State,
    ) -> None:
        """Survival and its median come from the finer cells."""
        bands = kaplan_meier.with_interval(*cells)
        reached = np.searchsorted(Cells.of(state, "curves").ends, times, side="right") - 1
        shown["curves"][place, :, : len(times)] = [
            times,
            *counts,
            *bands[:, reached].round(_DECIMALS),
        ]
        if enough(np.array([part.patients[:ENTERED] for part in parts]).sum(), 2 * self._least):
            shown["medians"][place] = kaplan_meier.medians(state["times/curves/middles"], bands)

    def _last_end(self, parts: list[Exits], times: Floats) -> int:
        """The time of the last event, rounded up to one digit or to the schema's bound."""
        last = times[max(np.flatnonzero(part.rows[EVENTS]).max() for part in parts)]
        rounded = Context(prec=1, rounding=ROUND_CEILING).create_decimal(repr(float(last)))
        bounds = self.timing.time.column.bounds or ()
        end = min([float(rounded), *(bound for bound in bounds[1:] if bound >= last)])
        return min(int(np.searchsorted(times, end)), len(times) - 1)

    def _horizon_holds(self, everyone: Exits, state: State) -> Flags:
        """Whether enough patients had an event by the horizon, and enough were followed to it."""
        place = np.searchsorted(self.timing.round_times(state), self.timing.horizon or 0)
        before, after = everyone.patients[EVENTS, : place + 1], everyone.patients[:ENTERED, place:]
        return np.array([enough(min(before.sum(), after.sum()), self._least)])

    def _flags(self, state: State, name: str) -> Flags:
        return np.asarray(state.get(f"small/{name}", np.zeros(self._size)) > 0)


def _shares(patients: Integers, sets: Integers) -> Floats:
    """Each row's share of its patient within its set, so no sum of them exceeds its patients."""
    numbers = np.unique(patients, return_inverse=True)[1] * (sets.max(initial=0) + 1) + sets
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return 1 / counts[places]


def _merged(counts: Floats, lasts: Integers) -> Floats:
    """Of longer steps, each of which ends with one of these."""
    at_risk, events, censored = counts
    starts, exits = np.append(0, lasts[:-1] + 1), (events + censored).cumsum()
    left_within = (exits - events - censored)[lasts] - np.append(0, exits)[starts]
    return np.array([at_risk[lasts] + left_within, *np.add.reduceat(counts[1:], starts, axis=1)])
