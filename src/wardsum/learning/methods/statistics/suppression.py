"""What may be said of counts whose total is known."""

import numpy as np

from wardsum.learning.outcomes.scorer import enough
from wardsum.learning.tensors import Flags, Floats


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
