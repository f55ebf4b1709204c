"""One site's sums for an evaluation without noise, and what the cohort may show of their total."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics
from wardsum.learning.methods.evaluate.figures import line_of, protected_parts
from wardsum.learning.methods.method import Rules, Setup
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.outcomes.scorer import Scorer, enough, three_digits
from wardsum.learning.tensors import Flags, Floats, Integers

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

BINS = 128
# A site that stands alone sends each figure as a share of this, times its rows.
_LARGEST_FIGURE = 2**16


def judged(outcome: Outcome, outputs: NDArray[Any], rows: "Rows") -> tuple[NDArray[Any], "Rows"]:
    """As the outcome's scorers take them."""
    outputs, chosen = outcome.judged(outputs, rows.y, rows.patients)
    return outputs, rows.take(chosen)


@dataclass(frozen=True)
class Counting:
    """The vector has a block for everyone and one for each subgroup; then how many patients each
    two subgroups share; then the figures of the sites that protect their small cells alone;
    then the patients who are left out by the filter, or for an unknown outcome, and included.

    A block has the patients, the scorer's sums over rows, and its sums over shares of patients.
    """

    scorer: Scorer
    metrics_type: type[Metrics]
    rules: Rules
    levels: tuple[int, ...] = ()  # how many subgroups each column makes

    @classmethod
    def of(cls, setup: Setup, bins: int = BINS, levels: tuple[int, ...] = ()) -> Self:
        outcome = setup.task.outcome
        return cls(outcome.scorer(bins), outcome.metrics_type, setup.rules, levels)

    @property
    def _block(self) -> int:
        return 1 + 2 * self.scorer.size

    @property
    def _width(self) -> int:
        return 1 + len(self.metrics_type.all_titles())

    @property
    def _floor(self) -> int:
        return max(self.rules.min_cell, self.rules.min_patients, 1)

    @cached_property
    def _ends(self) -> Integers:
        groups = sum(self.levels)
        overlaps = groups**2 if len(self.levels) > 1 else 0
        return np.cumsum([(1 + groups) * self._block, overlaps, 1 + 2 * self._width, 3])

    @property
    def size(self) -> int:
        return int(self._ends[-1])

    def _read(self, sums: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        blocks, overlaps, alone, _ = np.split(sums, self._ends[:-1])
        return blocks.reshape(-1, self._block), overlaps, alone

    # At a site

    def count(self, outputs: NDArray[Any], rows: "Rows", members: Flags | None = None) -> Integers:
        """`members` has a line for each subgroup."""
        members = np.zeros((0, len(rows)), bool) if members is None else members
        sums = np.zeros(self.size, np.int64)
        blocks, overlaps, alone = self._read(sums)
        if rows.site_min_cell:
            own = self.block(outputs, rows, slice(None)) / rows.unit
            alone[:] = self._own_figures(own, rows.site_min_cell, rows.unit)
            return sums
        for block, chosen in zip(blocks, [slice(None), *members], strict=True):
            block[:] = self.block(outputs, rows, chosen)
        sums[-3:] = np.array([*rows.excluded_patients, rows.included_patients]) * rows.unit
        if len(overlaps):
            overlaps[:] = np.array(
                [(members & own) @ rows.patient_weights for own in members]
            ).ravel()
        return sums

    def block(self, outputs: NDArray[Any], rows: "Rows", chosen: Flags | slice) -> Integers:
        outputs, y, shares = outputs[chosen], rows.y[chosen], rows.patient_weights[chosen]
        by_row = self.scorer.count(outputs, y, rows.weights[chosen])
        repeats = (shares != rows.unit).any()
        by_patient = self.scorer.count(outputs, y, shares) if repeats else by_row
        return np.concatenate([[shares.sum()], by_row, by_patient])

    def _own_figures(self, block: Floats, least: int, unit: int) -> Integers:
        """Its sums would show its small cells, so it sends only what it could show by itself."""
        line = self._line(self._shown(block, least), exact_only=False)
        rows, figures = np.nan_to_num(line[0]), np.append(1, line[1:])
        known = np.abs(figures) <= _LARGEST_FIGURE
        values = np.where(known, figures / _LARGEST_FIGURE, 0)
        return np.asarray(np.concatenate([[1], known * rows, values * rows]) * unit, np.int64)

    # From the cohort's total

    def has_lone_sites(self, sums: Floats) -> bool:
        return bool(self._read(sums)[2][0] > 0)

    def everyone(self, sums: Floats) -> Metrics | None:
        """With sites that stand alone: their figures and the rest's, averaged by rows."""
        blocks, _, alone = self._read(sums)
        pooled = self._shown(blocks[0])
        if not self.has_lone_sites(sums):
            return pooled
        line = self._line(pooled, exact_only=False)
        weights, values = alone[1:].reshape(2, -1)
        rows = np.nan_to_num(line[0]) * ~np.isnan(line)
        weights, values = weights + rows, values * _LARGEST_FIGURE + rows * np.nan_to_num(line)
        names = self.metrics_type.all_titles()
        means = zip(names, values[1:], weights[1:], strict=True)
        figures: dict[str, Any] = {
            name: three_digits(total / weight) if weight else None for name, total, weight in means
        }
        return self.metrics_type(rows=weights[0], **figures) if weights[0] else None

    def flow(self, sums: Floats, fits: int) -> Floats:
        """The last three counts, which every fit repeats, and the patients judged. NaN if small."""
        counts = np.append(sums[-3:] / fits, sums[0])
        return np.where(enough(counts, self.rules.min_cell), counts.round(), np.nan)

    def subgroups(self, sums: Floats) -> Floats:
        """A line for each."""
        blocks, overlaps, _ = self._read(sums)
        lines = np.full((sum(self.levels), self._width), np.nan)
        spans = np.split(np.arange(len(lines)), np.cumsum(self.levels)[:-1])
        repeating = self._repeating(spans, blocks[:, 0], overlaps)
        for column, span in enumerate(spans if self.levels else ()):
            if column not in repeating:
                lines[span] = self._column(blocks[1 + span])
        return lines

    def _column(self, blocks: Floats) -> Floats:
        """Subgroups that are too small even together, or empty, count with the largest."""
        small = ~enough(blocks[:, 0], self._floor)
        lines = np.full((len(blocks), self._width), np.nan)
        if small.all():
            return lines
        large, rest = blocks[~small], blocks[small].sum(axis=0)
        if enough(rest[0], self._floor):
            lines[~small] = self._parts(np.vstack([large, rest]), len(large))
        else:
            large[large[:, 0].argmax()] += rest
            lines[~small] = self._parts(large, len(large))
        return lines

    def sites(self, blocks: Floats, others: Floats, other_sites: int) -> Floats:
        """A line for each site in `blocks`. `others` is the sum of so many other sites."""
        apart, fewest = len(blocks), max(self.rules.min_sites, 2)
        own = np.array([self._read(sums)[0][0] for sums in [*blocks, others]])

        def is_allowed(parts: frozenset[int]) -> bool:
            """Sites that have not agreed may be seen only in a sum of enough sites."""
            return apart not in parts or len(parts) - 1 + other_sites >= fewest

        return self._parts(own if other_sites else own[:-1], apart, is_allowed)

    def _parts(
        self,
        blocks: Floats,
        showable: int,
        is_allowed: Callable[[frozenset[int]], bool] = lambda parts: True,
    ) -> Floats:
        def line(parts: frozenset[int]) -> Floats:
            shown = self._shown(blocks[sorted(parts)].sum(axis=0)) if is_allowed(parts) else None
            return self._line(shown, exact_only=True)

        return protected_parts(blocks[:, 0].tolist(), showable, line)

    def _repeating(self, spans: list[Integers], patients: Floats, overlaps: Floats) -> set[int]:
        """The columns that make nearly the same subgroup as an earlier one, or its opposite."""
        if not len(overlaps):
            return set()
        everyone, sizes, least = patients[0], patients[1:], self.rules.min_cell
        differing = sizes[:, None] + sizes - 2 * overlaps.reshape(len(sizes), -1)
        shown = enough(np.minimum(sizes, everyone - sizes), least)
        near = ~enough(np.minimum(differing, everyone - differing), least) & np.outer(shown, shown)
        pairs = combinations(range(len(spans)), 2)
        return {later for first, later in pairs if near[np.ix_(spans[first], spans[later])].any()}

    def _shown(self, block: Floats, site_min_cell: int = 0) -> Metrics | None:
        least = max(self.rules.min_cell, site_min_cell)
        if not enough(block[0], max(least, self._floor)):
            return None
        sums, shares = block[1:].reshape(2, -1)
        # Nothing rests on fewer than one patient, so that rule withholds nothing.
        return self.scorer.disclose(sums, shares, least if least > 1 else 0)

    def _line(self, metrics: Metrics | None, exact_only: bool) -> Floats:
        return line_of(metrics, exact_only) if metrics else np.full(self._width, np.nan)
