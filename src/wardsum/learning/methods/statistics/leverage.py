"""Whether a term, beyond what earlier terms say, tells of a few patients only.

Its coefficient, or its mean beside theirs, would then be those patients' own values.
"""

from bisect import bisect_left

import numpy as np

from wardsum.learning.tensors import Flags, Floats, Integers

NEAR_ONE = 0.95
# A term rests on a few patients if those with a noticeable share of it are few and hold most of
# it. Less counts as noticeable in a stored column, whose long tail is not the researcher's doing.
_NOTICEABLE, _NOTICEABLE_IF_STORED, _MOST = 0.02, 2e-4, 0.8
TALLIES = 3


def tallies(whitened: Floats, starts: Integers, stored: Flags) -> Floats:
    """For each term: the patients whose leverage it brings near 1, those with a noticeable share
    of it, and their share. `whitened` has a line for each term; patients' rows begin at `starts`.
    """
    shares = whitened**2
    if len(starts) < whitened.shape[1]:
        shares = np.add.reduceat(shares, starts, axis=1)
    noticeable = shares > np.where(stored, _NOTICEABLE_IF_STORED, _NOTICEABLE)[:, None]
    crossed, ends = np.zeros(len(whitened) + 1), np.append(starts[1:], whitened.shape[1])
    # The sum over a patient's rows bounds that patient's leverage, and is quicker to find.
    for patient in np.flatnonzero(shares.sum(axis=0) > NEAR_ONE):
        crossed[_first_near_one(whitened[:, starts[patient] : ends[patient]])] += 1
    return np.array([crossed[:-1], noticeable.sum(axis=1), shares.sum(axis=1, where=noticeable)])


def near_one(summed: Floats) -> Flags:
    return np.asarray(summed[0] > 0)


def rests_on_few(summed: Floats, min_cell: int) -> Flags:
    """From the cohort's tallies."""
    _, patients, share = summed
    return np.asarray(near_one(summed) | (patients < min_cell) & (share > _MOST))


def _first_near_one(rows: Floats) -> int:
    def is_near_one(term: int) -> bool:
        return bool(np.linalg.norm(rows[: term + 1], 2) ** 2 > NEAR_ONE)

    return bisect_left(range(len(rows)), True, key=is_near_one)
