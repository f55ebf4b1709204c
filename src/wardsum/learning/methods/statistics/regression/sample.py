"""The rows that a regression uses at one site, block by block, in one round."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from wardsum.learning.methods.groups import count_patients
from wardsum.learning.methods.limits import blocks
from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.regression.design import Design, Factor, Role
from wardsum.learning.methods.statistics.regression.normal_model import NormalModel
from wardsum.learning.tensors import Flags, Floats, Integers

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_MOST_CELLS_KEPT = 1 << 22
SHAPING = "small", "knots", "centre", "scale"


@dataclass(frozen=True)
class Block:
    """Whole patients."""

    rows: slice  # of the sample
    starts: Integers  # of each patient's rows
    x: Floats  # a line for each of the design's terms

    def lines(self, places: list[int]) -> Floats:
        """Not copied where they are the first ones."""
        return self.x[: len(places)] if places == [*range(len(places))] else self.x[places]

    def by_patient(self, values: Floats) -> Floats:
        if len(self.starts) == self.x.shape[1]:
            return values
        return np.asarray(np.add.reduceat(values, self.starts, axis=-1))


@dataclass
class Sample:
    design: Design
    rows: "Rows"
    state: State
    # Which rows could be used, were nothing missing.
    eligible: Callable[["Rows"], Flags]
    imputed: Collection[Factor] = ()
    # One more number for each row, which helps to impute the others.
    hint: Callable[["Sample"], Floats] | None = None
    _kept: dict[int | None, list[Block]] = field(default_factory=dict)

    def under(self, state: State) -> Self:
        """The same rows, standardised as another state says."""
        if all(state[name] is self.state[name] for name in SHAPING):
            return self
        return replace(self, state=state, _kept={})

    @cached_property
    def _all_values(self) -> dict[Factor, Floats]:
        return {factor: factor.values(self.rows.frame) for factor in self.design.factors}

    @cached_property
    def used(self) -> Flags:
        used = self.eligible(self.rows).copy()
        for factor, values in self._all_values.items():
            if factor not in self.imputed:
                used &= ~np.isnan(values)
        return used

    @cached_property
    def order(self) -> Integers:
        """The rows used, with each patient's together."""
        chosen = np.flatnonzero(self.used)
        return chosen[np.argsort(self.rows.patients[chosen], kind="stable")]

    @property
    def size(self) -> int:
        return len(self.order)

    @cached_property
    def starts(self) -> Integers:
        """Of each patient's rows."""
        patients = self.rows.patients[self.order]
        return np.flatnonzero(np.diff(patients, prepend=patients[:1] - 1))

    @cached_property
    def visits(self) -> Integers:
        """Each patient's rows."""
        return np.diff(self.starts, append=self.size)

    @cached_property
    def _is_whole(self) -> bool:
        """Whether every row is used, in its own order, so that none need be copied."""
        return np.array_equal(self.order, np.arange(len(self.rows)))

    def values(self, factor: Factor, rows: slice = slice(None)) -> Floats:
        return self._all_values[factor][rows if self._is_whole else self.order[rows]]

    def count_patients(self, chosen: Flags) -> int:
        """`chosen` is over all of the site's rows."""
        return int(count_patients(np.where(chosen, 0, -1), self.rows.patients, 1)[0])

    def raw_blocks(self) -> Iterator[Block]:
        """In the columns' own units, with NaN where a value is missing."""
        places = np.flatnonzero(self.design.roles(self.state["small"] > 0) == Role.FITTED).tolist()
        wanted = [rows.start for rows in blocks(self.size, len(self.design.terms))]
        cuts = np.unique(np.searchsorted(self.starts, [*wanted, self.size]))
        edges = np.append(self.starts, self.size)
        for first, last in pairwise(cuts):
            rows = slice(edges[first], edges[last])
            values = {factor: self.values(factor, rows) for factor in self.design.factors}
            x = self.design.matrix(values, rows.stop - rows.start, places, self.state["knots"])
            yield Block(rows, self.starts[first:last] - rows.start, x)

    def standard_blocks(self) -> Iterator[Block]:
        for block in self.raw_blocks():
            np.subtract(block.x, self.state["centre"][:, None], out=block.x)
            np.divide(block.x, self.state["scale"][:, None], out=block.x)
            yield block

    def blocks(self, draw: int | None = None) -> Iterator[Block]:
        """Standardised. A missing value is as that imputation has it, or else its term's mean."""
        draw = draw if self.imputed else None
        if self.size * len(self.design.terms) > _MOST_CELLS_KEPT:
            return self._filled(draw)
        if draw not in self._kept:
            self._kept = {draw: list(self._filled(draw))}
        return iter(self._kept[draw])

    def with_hint(self, block: Block) -> Floats:
        """A line for each row. The hint takes the intercept's place."""
        values = block.x.T.copy()
        values[:, 0] = self._hints[block.rows]
        return values

    def random(self, *purpose: int) -> np.random.Generator:
        """The same in each round, and unknown outside the site."""
        secret = int(self.rows.random_bits.sum()) % 2**63
        return np.random.default_rng([secret, *purpose])

    @cached_property
    def _hints(self) -> Floats:
        return self.hint(self) if self.hint else np.zeros(self.size)

    def _filled(self, draw: int | None) -> Iterator[Block]:
        for block in self.standard_blocks():
            if draw is not None:
                model, random = NormalModel.of(self.state, draw), self.random(draw, block.rows.stop)
                block.x[1:] = model.drawn(self.with_hint(block), random).T[1:]
            elif self.imputed:
                np.nan_to_num(block.x, copy=False)
            yield block
