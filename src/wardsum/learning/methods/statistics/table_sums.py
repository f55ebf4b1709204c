"""Table 1's counts and moments: as a site sums them, and as they may be shown."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from wardsum.learning.methods.groups import Variation
from wardsum.learning.methods.statistics.columns import Grouping
from wardsum.learning.methods.statistics.suppression import ranges
from wardsum.learning.methods.statistics.table_variables import POWERS, Levels, Quantity
from wardsum.learning.methods.wide_sums import DIGITS, capacity, from_digits, to_digits
from wardsum.learning.outcomes.scorer import enough
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

Shapes = dict[str, tuple[int, ...]]

# The parts that hold sums of values, which no bound limits.
_WIDE = ("moments", "shown moments")


@dataclass(frozen=True)
class TableSums:
    """Each patient counts once, and a patient's rows share that count equally.

    `counts` has a line for each group: its size, and then each variable's cells. `moments` has the
    `powers` of each quantity in each group, first the count, sum and squares. A site that protects
    its small cells alone sends only the parts that are `shown`, which the cohort's total adds to
    its own.
    """

    grouping: Grouping
    variables: list[Levels | Quantity]

    @cached_property
    def quantities(self) -> list[Quantity]:
        return [variable for variable in self.variables if isinstance(variable, Quantity)]

    @property
    def spans(self) -> Iterator[tuple[Levels | Quantity, slice]]:
        edges = accumulate((variable.width for variable in self.variables), initial=1)
        return zip(self.variables, (slice(*pair) for pair in pairwise(edges)), strict=True)

    @cached_property
    def known_cells(self) -> list[int]:
        return [span.start for variable, span in self.spans if isinstance(variable, Quantity)]

    @cached_property
    def counts_shape(self) -> tuple[int, int]:
        return len(self.grouping.labels), 1 + sum(variable.width for variable in self.variables)

    @property
    def _each(self) -> tuple[int, int]:
        return len(self.grouping.labels), len(self.quantities)

    @cached_property
    def _shapes(self) -> Shapes:
        return {
            "sites": (2,),  # those that pool their sums, and those that stand alone
            "excluded": (2,),
            "counts": self.counts_shape,
            "variation": (*self._each, Variation.size),
            "overflows": self._each,
            "moments": (*self._each, POWERS),
            "shown excluded": (2, 2),  # the least, and the most
            "shown counts": (2, *self.counts_shape),
            "shown moments": (*self._each, 3),
            "shown gaps": self._each,  # where known values are left out of the moments
        }

    def _length(self, name: str) -> int:
        return int(np.prod(self._shapes[name])) * (DIGITS if name in _WIDE else 1)

    @property
    def size(self) -> int:
        return sum(map(self._length, self._shapes))

    @property
    def noised_size(self) -> int:
        return 2 + int(np.prod(self.counts_shape) + 2 * np.prod(self._each))

    # At a site

    def _counts(self, rows: "Rows", groups: Integers) -> Integers:
        counts = np.zeros(self.counts_shape, np.int64)
        np.add.at(counts[:, 0], groups, rows.patient_weights)
        for variable, span in self.spans:
            np.add.at(counts[:, span], (groups, variable.cells(rows)), rows.patient_weights)
        return counts

    def count_for_noise(self, rows: "Rows") -> Integers:
        groups, sums = self.grouping.places(rows), np.zeros((*self._each, 2), np.int64)
        for place, quantity in enumerate(self.quantities):
            values = np.nan_to_num(quantity.read(rows))
            # The cast truncates toward zero, so rounding adds nothing to the sensitivity.
            terms = (np.stack([values, values**2]) * rows.patient_weights).astype(np.int64)
            np.add.at(sums[:, place], groups, terms.T)
        excluded = np.array(rows.excluded_patients) * rows.unit
        return np.concatenate([excluded, self._counts(rows, groups).ravel(), sums.ravel()])

    def count(self, rows: "Rows", least: int) -> Integers:
        own = self._exact(rows, max(least, rows.site_min_cell))
        if rows.site_min_cell:
            own = self._protected(own, max(least, rows.site_min_cell))
        own["sites"] = np.array([0, 1] if rows.site_min_cell else [1, 0])
        parts = []
        for name, shape in self._shapes.items():
            values = own.get(name, np.zeros(shape)).astype(float)
            wide = name in _WIDE
            parts.append(to_digits(values) if wide else np.rint(values * rows.unit).ravel())
        return np.concatenate(parts).astype(np.int64)

    def _exact(self, rows: "Rows", least: int) -> Tensors:
        groups = self.grouping.places(rows)
        variation, moments = (np.zeros(self._shapes[name]) for name in ("variation", "moments"))
        for group in np.unique(groups):
            chosen = groups == group
            own, weights = rows.take(chosen), rows.patient_weights[chosen] / rows.unit
            for place, quantity in enumerate(self.quantities):
                moments[group, place] = quantity.powers(quantity.read(own), weights)
                variation[group, place] = Variation(quantity.column).count(own).clip(max=least)
        overflows = ~(moments.max(axis=-1) < capacity(DIGITS))
        moments[overflows] = 0
        return {
            "excluded": np.array(rows.excluded_patients, float),
            "counts": self._counts(rows, groups) / rows.unit,
            "variation": variation,
            "overflows": overflows,
            "moments": moments,
        }

    # From a total

    def read(self, total: Floats) -> Tensors:
        parts = np.split(total[: self.size], np.cumsum([*map(self._length, self._shapes)])[:-1])
        return {
            name: (from_digits(part) if name in _WIDE else part).reshape(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def shown(self, sums: Tensors, least: int) -> Tensors:
        """The parts of a total that are `shown`, under their short names."""
        pooled = self._protected(sums, least) if sums["sites"][0] else {}
        names = [name for name in self._shapes if name.startswith("shown ")]
        return {name.removeprefix("shown "): sums[name] + pooled.get(name, 0) for name in names}

    def noised(self, total: Floats) -> Tensors:
        """In the same form, as if all were exact."""
        excluded, cells, sums = np.split(total, [2, 2 + int(np.prod(self.counts_shape))])
        counts = cells.reshape(self.counts_shape)
        known = counts[:, self.known_cells, None]
        return {
            "excluded": np.array([excluded] * 2),
            "counts": np.array([counts] * 2),
            "moments": np.concatenate([known, sums.reshape(*self._each, 2)], axis=2),
            "gaps": np.zeros(self._each),
        }

    def _protected(self, sums: Tensors, least: int) -> Tensors:
        """Each group is protected by itself, and the overall column is only ever their sum."""
        least = least if least > 1 else 0  # Nothing rests on fewer than one patient.
        counts = np.array([sums["counts"]] * 2)
        moments, gaps = np.zeros((*self._each, 3)), np.zeros(self._each)
        for group, line in enumerate(sums["counts"]):
            if not enough(line[0], least):
                counts[:, group] = _small(least)[:, None]
                gaps[group] = 1
                continue
            for _, span in self.spans:
                counts[:, group, span] = ranges(line[span], least)
            for place, quantity in enumerate(self.quantities):
                fewest, most = counts[:, group, self.known_cells[place]]
                variation = sums["variation"][group, place].round().astype(np.int64)
                varies = not Variation(quantity.column).small(variation, least)[0]
                powers = sums["moments"][group, place]
                usable = fewest and varies and not sums["overflows"][group, place]
                if usable and not (least and quantity.is_dominated(powers)):
                    moments[group, place] = quantity.padded(powers[:3], most)
                else:
                    gaps[group, place] = most > 0
        excluded = sums["excluded"]
        return {
            "shown excluded": np.where(enough(excluded, least), excluded, _small(least)[:, None]),
            "shown counts": counts.round(),
            "shown moments": moments,
            "shown gaps": gaps,
        }


def _small(least: int) -> Floats:
    return np.array([0.0, least - 1])
