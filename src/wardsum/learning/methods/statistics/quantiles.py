"""Quartiles and ranks from counts of the values below chosen edges, over several rounds.

Each round narrows an interval around each value that a quartile lies between. Only addition,
multiplication, division and square roots choose the edges, so that processors agree.
"""

import math

import numpy as np

from wardsum.learning.tensors import Floats, Integers

ROUNDS = 5
_SHARES = np.array([0.25, 0.5, 0.75])
_PARTS = 32
EDGES = 2 * len(_SHARES) * (_PARTS - 1)
# No quartile is further from the mean, in standard deviations, by Cantelli's inequality.
_REACH = 3


def count_up_to(edges: Floats, values: Floats, weights: Integers) -> Integers:
    """The weight of the values at or below each edge. NaN is above them all."""
    order = np.argsort(edges, axis=None)
    held = np.bincount(np.searchsorted(edges.ravel()[order], values), weights, edges.size + 1)
    counts = np.zeros(edges.size, np.int64)
    counts[order] = held.cumsum()[:-1]
    return counts


def first_intervals(moments: Floats) -> Floats:
    """From each column's count, sum and squares: the start and width for each value sought."""
    known, first, second = np.moveaxis(moments, -1, 0)
    mean, square = first / known.clip(1), second / known.clip(1)
    reach = _REACH * np.sqrt((square - mean * mean).clip(0)) + np.abs(mean) * 2.0**-24
    intervals = np.stack([mean - reach, 2 * reach], axis=-1)
    return np.repeat(intervals[..., None, :], 2 * len(_SHARES), axis=-2)


def edges_in(intervals: Floats) -> Floats:
    return intervals[..., :1] + intervals[..., 1:] * (np.arange(1, _PARTS) / _PARTS)


def _parts_passed(counts: Floats, known: Floats, shown: Floats) -> Integers:
    """`shown` stands for `known`, which may be a few fewer and must not show in a quartile."""
    lower = np.floor(_positions(shown)) - np.rint(_SHARES * (shown - known)[..., None])
    ranks = np.concatenate([lower, lower + 1], axis=-1).clip(0, known.clip(1)[..., None] - 1)
    each = counts.reshape(*ranks.shape, _PARTS - 1)
    return np.asarray((each <= ranks[..., None] + 0.5).sum(axis=-1))


def company(counts: Floats, known: Floats, shown: Floats) -> Floats:
    """From the first round: the fewest patients near either value that a quartile lies between.

    A formula can put everyone else far to both sides of one patient. Near is about SD / 4.
    """
    passed, ends = _parts_passed(counts, known, shown), np.ones((*known.shape, 2))
    up_to = np.concatenate([0 * ends, counts[..., : _PARTS - 1], known[..., None] * ends], axis=-1)
    near = np.take_along_axis(up_to, passed + 3, -1) - np.take_along_axis(up_to, passed, -1)
    fewest = np.minimum(*np.split(near, 2, axis=-1))
    fewest[..., ::2] = fewest[..., ::2].min(axis=-1, keepdims=True)  # They are shown as a pair.
    return np.asarray(fewest)


def narrowed(intervals: Floats, counts: Floats, known: Floats, shown: Floats) -> Floats:
    passed = _parts_passed(counts, known, shown)
    starts, widths = intervals[..., 0], intervals[..., 1]
    return np.stack([starts + widths * (passed / _PARTS), widths / _PARTS], axis=-1)


def quartiles(intervals: Floats, shown: Floats) -> Floats:
    """Interpolated between neighbours, as R and numpy do by default."""
    lower, upper = np.split(intervals[..., 0] + intervals[..., 1] / 2, 2, axis=-1)
    return np.asarray(lower + (upper - lower) * (_positions(shown) % 1))


def _positions(patients: Floats) -> Floats:
    return np.asarray(_SHARES * (patients.round().clip(1)[..., None] - 1))


def rank_edges(middles: Floats, fallback: Floats) -> Floats:
    """Finest near the median, from each quantity's quartiles or else another measure of spread."""
    spread = middles[:, 2] - middles[:, 0]
    spread = np.where(spread > fallback * 2.0**-20, spread, fallback)
    steps = np.arange(1 - EDGES, EDGES, 2) / (EDGES + 1)
    return np.asarray(middles[:, 1:2] + spread[:, None] * (steps / (1 - steps * steps)))


def kruskal_wallis(up_to: Floats, known: Floats) -> float:
    """The p-value, from each group's counts up to common edges. A shared bin is a tie."""
    from scipy.stats import chi2

    held = np.diff(np.column_stack([up_to, known]), prepend=0).clip(0)
    ties, everyone = held.sum(axis=0), known.sum()
    ranks = ties.cumsum() - ties / 2 - everyone / 2
    if len(known) < 2 or not (spread := ties @ ranks**2):
        return math.nan
    statistic = (everyone - 1) * ((held @ ranks) ** 2 / known).sum() / spread
    return float(chi2.sf(statistic, len(known) - 1))
