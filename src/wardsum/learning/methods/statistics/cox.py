"""One site's Cox partial likelihood, with Efron's handling of ties. The site is its own stratum."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from wardsum.learning.methods.limits import blocks
from wardsum.learning.methods.statistics.newton import LARGEST_SCORE, Derivatives, Newton
from wardsum.learning.tensors import Floats

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


def partial_likelihood(
    newton: Newton, sample: "Rows", times: Floats, coefficients: Floats
) -> Derivatives:
    """Rows run from the longest time down, events last among equals, so risk sets are prefixes."""
    rows = np.flatnonzero(newton.design.complete(sample.frame) & ~np.isnan(times))
    rows = rows[np.lexsort((sample.y[rows], -times[rows]))]
    events = np.flatnonzero(sample.y[rows])
    found = newton.nothing(len(rows), len(events))
    if not len(events) or not newton.width:
        return found
    rows = rows[: events[-1] + 1]  # the rest left before the first event
    # The first row is in every risk set. Measured from it, what is constant here is exactly 0.
    origin = newton.design.matrix(sample.frame.iloc[rows[:1]])

    def values() -> Iterator[tuple[slice, Floats]]:
        for block in blocks(len(rows), newton.width):
            yield block, newton.design.matrix(sample.frame.iloc[rows[block]]) - origin

    scores = np.concatenate([x @ coefficients for _, x in values()])
    scores -= scores.max()
    if scores.min() < -LARGEST_SCORE:
        found.overflowed = True
        return found
    risks = np.exp(scores)

    # Events at one time are a tie, in rows `starts` to `ends`. Each in turn faces the rows before
    # the tie and a shrinking share of the tie itself.
    _, first, tie, sizes = np.unique(
        -times[rows[events]], return_index=True, return_inverse=True, return_counts=True
    )
    starts, ends = events[first], events[first] + sizes
    share = 1 - (events - starts[tie]) / sizes[tie]
    before = np.append(0, risks.cumsum())[starts]
    at_risk = before[tie] + share * np.bincount(tie, risks[events])[tie]
    found.likelihood = float((scores[events] - np.log(at_risk)).sum())

    # The events expected of each row: its risk times the hazard up to its time.
    hazard = np.zeros(len(rows) + 1)
    hazard[starts] = np.bincount(tie, 1 / at_risk)
    hazard = hazard[::-1].cumsum()[::-1][1:]
    hazard[events] += np.bincount(tie, share / at_risk)[tie]
    expected = risks * hazard

    # From the second moments, take each event's squared mean, expanded in powers of the share.
    powers = np.array([np.bincount(tie, share**power / at_risk**2) for power in range(3)])
    running, carried = np.zeros((2, newton.width))
    for block, x in values():
        found.gradient += (sample.y[rows[block]] - expected[block]) @ x
        found.information += (x.T * expected[block]) @ x
        prefix = np.vstack([running, x * risks[block, None]]).cumsum(axis=0)
        closing = slice(*np.searchsorted(ends, [block.start, block.stop], side="right"))
        opened = starts[closing] - block.start
        outside = np.where(opened[:, None] < 0, carried, prefix[opened.clip(0)])
        inside = prefix[ends[closing] - block.start] - outside
        none, once, twice = powers[:, closing]
        found.information -= (outside.T * none + inside.T * once) @ outside
        found.information -= (outside.T * once + inside.T * twice) @ inside
        running = prefix[-1]
        if closing.stop < len(starts) and block.start <= starts[closing.stop] < block.stop:
            carried = prefix[starts[closing.stop] - block.start]  # a tie that the block cuts
    return found
