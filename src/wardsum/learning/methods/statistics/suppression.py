"""What a site may say of counts whose total is known, and of values that it sums."""

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.outcomes.scorer import enough
from wardsum.learning.tensors import Flags, Floats, Integers


def ranges(counts: Floats, least: int) -> tuple[Floats, Floats]:
    """The least and the most that each count may be, for a reader who knows their total.

    A count under `least`, even 0, is only said to be so. One large count hides what the small ones
    add up to: the first that, with them, reaches twice `least`. Large counts before it are only
    said to be under that. Whatever a small count is, the same ranges can therefore come out.
    """
    small = ~enough(counts, least)
    if not small.any():
        return counts, counts
    pooled = ~small & enough(counts + counts[small].sum(), 2 * least)
    if not pooled.any():
        return np.zeros_like(counts), np.full_like(counts, counts.sum())
    cover = pooled.argmax()
    passed = ~small & (np.arange(len(counts)) < cover)
    low = np.select([small, passed], [0, least], counts)
    high = np.select([small, passed], [least - 1, 2 * least - 1], counts)
    others = small | passed
    pool = counts[cover] + counts[others].sum()
    low[cover], high[cover] = max(pool - high[others].sum(), least), pool - low[others].sum()
    return low, high


def hidden_cells(counts: Floats, least: int) -> Flags:
    low, high = ranges(counts, least)
    return (low < high) | ~enough(counts, least)


def least_cell(min_cell: int) -> int:
    """Under a rule of 2, to flag a count as small would be to say that it is 1."""
    return 3 if min_cell == 2 else min_cell


def lower_bounds(counts: Integers, least: int) -> tuple[Integers, NDArray[np.bool_]]:
    """A lower bound for each count, and which of them are not exact.

    A count from 1 to `least` - 1 becomes 0. The largest count is lowered to what it would be if
    every small one were `least` - 1, so the bounds and the total are the same whatever the small
    counts are. Which count is the largest must not depend on them either, so near ties are lowered
    together. If the large counts cannot spare that much, all are withheld.
    """
    small = (counts > 0) & (counts < least)
    if not small.any():
        return counts, small
    large = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= least)]
    pooled = counts[large].cumsum() - (least - 1 - counts[small]).sum()
    shares = pooled // np.arange(1, len(large) + 1)
    stands_clear = shares >= np.append(counts[large][1:] + 2, least)[: len(large)]
    if not stands_clear.any():
        return np.zeros_like(counts), np.ones_like(small)
    last = int(stands_clear.argmax())
    # Those lowered together failed to stand clear of one another, which limits their spread.
    spread = small.sum() * (least - 2) // (last + 1) + 2 if last else 0
    bounds = np.where(small, 0, counts)
    bounds[large[: last + 1]] = max(shares[last] - spread, least)
    small[large[: last + 1]] = True
    return bounds, small


def without_rare_values(values: Floats, least: int) -> Floats:
    """If all but a few values are equal, their sums are in effect over those few: level them."""
    if len(values):
        usual = np.partition(values, len(values) // 2)[len(values) // 2]
        if np.count_nonzero(values != usual) < min(least, len(values) / 2):
            return np.full_like(values, usual)
    return values
