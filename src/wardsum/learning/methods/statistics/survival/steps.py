"""Where a curve may step, and the counts that it may show, so that none tells of a few patients."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from wardsum.learning.outcomes.scorer import enough
from wardsum.learning.tensors import Floats

MOST_STEPS = 200
EVENTS, CENSORED, ENTERED = range(3)


@dataclass(frozen=True)
class Exits:
    """One group's events, censorings and entries at each round time, in rows and in patients."""

    rows: Floats
    patients: Floats

    def counts(self, ends: Sequence[int], least: float) -> Floats:
        """The rows at risk, the events and the censorings, in the steps that end at these times.

        Censorings and entries wait until enough patients have gathered. The few that are left at
        the end join the last that were shown. If none were, they are not counted at all.
        """
        starts = [0, *(end + 1 for end in ends[:-1])]
        rows, patients = (
            np.add.reduceat(own, starts, axis=1) for own in (self.rows, self.patients)
        )
        events, censored = rows[EVENTS], _gathered(rows[CENSORED], patients[CENSORED], least)
        left = np.append(0, (events + censored).cumsum())
        entered = np.full(len(ends), left[-1])
        if len(rows) > ENTERED:
            entered = _gathered(rows[ENTERED], patients[ENTERED], least).cumsum()
            entered -= entered[-1] - left[-1]
        return np.array([np.maximum(entered, left[1:]) - left[:-1], events, censored])


def _gathered(rows: Floats, patients: Floats, least: float) -> Floats:
    shown, since = np.zeros_like(rows), 0
    for step in range(len(rows)):
        if enough(patients[since : step + 1].sum(), least):
            shown[step], since = rows[since : step + 1].sum(), step + 1
    if since:
        shown[since - 1] += rows[since:].sum()
    return shown


def divided(
    ends: Sequence[int], groups: Iterable[Exits], preferred: Sequence[int], least: float
) -> list[int]:
    """More ends of steps, such that in every group each step holds enough patients' events."""
    reached = np.array([np.append(0, own.patients[EVENTS].cumsum()) for own in groups])
    sparse = max(least, reached[:, -1].min() / (MOST_STEPS / 2))
    ends = list(ends)
    for end, needed in [
        *((end, least) for end in preferred),
        *((e, sparse) for e in range(ends[-1])),
    ]:
        place = bisect_left(ends, end)
        if place < len(ends) < MOST_STEPS:
            edges = [ends[place - 1] + 1 if place else 0, end + 1, ends[place] + 1]
            if enough(np.diff(reached[:, edges]), needed).all():
                ends.insert(place, end)
    return ends
