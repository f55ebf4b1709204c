"""Which of its patients each fit of a model trains on, as far as the manifest says.

A patient's random numbers are the same in every study. So two fits whose hold-outs or labels are
cut at nearly the same place differ by a few patients, and their first updates by those rows.
"""

from typing import NamedTuple, Self

from wardsum.study.manifest import Manifest
from wardsum.study.splits import Span


class Portion(NamedTuple):
    """Three independent numbers decide whether a patient is in it."""

    held_out: Span
    stopping: float
    labelled: float

    def shared_with(self, other: Self) -> float:
        (start, end), (other_start, other_end) = self.held_out, other.held_out
        by_both = max(min(end, other_end) - max(start, other_start), 0)
        by_neither = 1 - (end - start) - (other_end - other_start) + by_both
        stopping, labelled = max(self.stopping, other.stopping), min(self.labelled, other.labelled)
        return by_neither * (1 - stopping) * labelled

    def differing_from(self, other: Self) -> float:
        """The share of patients who are in one of the two only."""
        return self.shared_with(self) + other.shared_with(other) - 2 * self.shared_with(other)


def portions_of(manifest: Manifest) -> set[Portion]:
    if not manifest.model or manifest.validates:
        return set()
    split = manifest.split
    return {Portion(span, split.stopping, manifest.main.share_used()) for span in split.spans()}
