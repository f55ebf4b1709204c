"""A split is the set of a column's bins that go right. Finding the best from summed histograms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wardsum.learning.methods.trees.grid import MISSING
from wardsum.learning.tensors import Flags, Floats, Integers

_WORD = 16


def packed(sets: Flags) -> Integers:
    """The last axis as words of 16 bits."""
    padding = [(0, 0)] * (sets.ndim - 1) + [(0, -sets.shape[-1] % _WORD)]
    return np.packbits(np.pad(sets, padding), -1, "little").view("<u2").astype(np.int64)


def unpacked(words: Integers, width: int) -> Flags:
    return np.unpackbits(words.astype("<u2").view(np.uint8), -1, width, "little").view(bool)


def histograms(cells: Integers, values: Integers, size: int) -> Integers:
    """Each row adds its line of `values` to every cell in its line of `cells`."""
    from scipy.sparse import csc_array

    starts = np.arange(len(cells) + 1) * cells.shape[1]
    ones = np.ones(cells.size, np.int64)
    return np.asarray(csc_array((ones, cells.ravel(), starts), (size, len(cells))) @ values)


@dataclass(frozen=True)
class Splits:
    """For each node. One that is not worth splitting has no gain, and sends everybody left."""

    tried: Integers  # which of its columns
    right: Flags  # by bin
    sides: Floats  # the sums of the left and of the right
    gain: Floats


@dataclass(frozen=True)
class Splitter:
    """It takes sums by node, column tried and bin, of which the last counts patients.

    Each side of a split holds `least` patients. The levels that fewer have within the node, and
    likewise its missing values, go to the larger side together with those that nobody has.
    """

    least: float
    worth: Callable[[Floats], Floats]  # of one side's sums; a split gains the sides' less the whole
    rank: Callable[[Floats], Floats]  # of each bin's sums: the order in which levels are divided

    def best(self, sums: Floats, unordered: Flags) -> Splits:
        nodes, _, width, _ = sums.shape
        each, bins = np.arange(nodes), np.arange(width)
        loose = (unordered[..., None] | (bins == MISSING)) & (sums[..., -1] < self.least)
        firm = sums * ~loose[..., None]
        order = np.where(unordered[..., None], self.rank(firm), bins).argsort(kind="stable")
        left = _in_order(firm, order).cumsum(2)[:, :, None]
        all_firm, whole = left[..., -1:, :], sums[:, 0].cumsum(1)[:, -1]
        # A number's missing values go left, or else right.
        if (missing := firm[:, :, MISSING] * ~unordered[..., None]).any():
            left = np.concatenate([left, left - missing[:, :, None, None]], 2)
        loose_left = 2 * left[..., -1] >= all_firm[..., -1]
        left = left + loose_left[..., None] * (whole[:, None, None, None] - all_firm)
        right = whole[:, None, None, None] - left
        gains = self.worth(left) + self.worth(right) - self.worth(whole)[:, None, None, None]
        gains *= np.minimum(left[..., -1], right[..., -1]) >= self.least

        best = np.unravel_index(gains.reshape(nodes, -1).argmax(1), gains.shape[1:])
        (tried, missing_right, last_left), gain = best, gains[each, *best]
        goes_right = order[each, tried].argsort() > last_left[:, None]
        goes_right[:, MISSING] |= (missing_right == 1) & ~unordered[each, tried]
        goes_right = np.where(loose[each, tried], ~loose_left[each, *best][:, None], goes_right)
        splits = gain > 1e-12 * np.abs(self.worth(whole))
        chosen = np.where(splits[:, None], left[each, *best], whole)
        sides = np.stack([chosen, whole - chosen], 1)
        return Splits(tried * splits, goes_right & splits[:, None], sides, gain * splits)


def _in_order(sums: Floats, order: Integers) -> Floats:
    """Each column's bins in its own order. `take_along_axis` takes ten times as long."""
    firsts = np.arange(0, order.size, order.shape[-1]).reshape(*order.shape[:-1], 1)
    return sums.reshape(order.size, -1).take(firsts + order, axis=0)
