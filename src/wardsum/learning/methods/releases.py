"""The three kinds of vector that a method can ask the gate to release."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from wardsum.learning.tensors import Floats, Tensors

# Without noise a row weighs this many steps of the integer grid.
EXACT_UNIT = 2**30


def no_bound(norm: int) -> float:
    return math.inf


def in_cells(cells: int) -> Callable[[int], float]:
    """The sensitivity of sums to which a row adds at most its weight, in at most `cells` places."""
    return lambda norm: cells if norm == 1 else math.sqrt(cells)


@dataclass(frozen=True)
class RowSums:
    """Integer sums over rows, taken by the site's own code.

    No sum exceeds `reach` times the rows' total weight, whatever the state. `sensitivity(norm)`
    is the most that rows of total weight 1 add; with `no_bound`, noise is refused. With `by_site`,
    each site whose owner agrees writes in a block of its own, but for the first `common` values.
    """

    size: int
    sensitivity: Callable[[int], float] = no_bound
    reach: float = 1
    by_site: bool = False
    common: int = 0


@dataclass(frozen=True)
class _Tensors:
    shapes: Mapping[str, tuple[int, ...]]
    clip: float = 1
    by_site: bool = False

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def places(self) -> Iterator[tuple[str, slice]]:
        start = 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            yield name, slice(start, end)
            start = end

    def unflatten(self, vector: Floats) -> Tensors:
        return {name: vector[place].reshape(self.shapes[name]) for name, place in self.places()}


@dataclass(frozen=True)
class Update(_Tensors):
    """Real numbers that submitted code computes, so nothing about them is trusted.

    Without noise the total is the sites' mean, weighted by declared rows. With noise the gate
    measures each shard of patients apart and clips it to `clip`; the total is the shards' mean.
    """


@dataclass(frozen=True)
class Gradients(_Tensors):
    """The sum of a sample of patients' gradients, each clipped by the site's own trainer.

    The gate draws the sample and adds noise, `steps` times a round.
    """

    sampling_rate: float = 1
    steps: int = 1
    learning_rate: float = 1

    def descent(self, sums: Floats, patients: float) -> Floats:
        """The change of weights. Declared sizes supply the divisor."""
        return sums * (-self.learning_rate / (self.sampling_rate * patients))


Release = RowSums | Update | Gradients


@dataclass(frozen=True)
class Total:
    """A cohort's sum, in rows or in the values' own units."""

    values: Floats
    noise: float = 0  # the standard deviation on each value, and on each value of a site's block
    patients: float = 1  # how many the sites declare, among the training patients of this fit
    shards: int = 1  # how many the values are the mean of
    fit: int = 0
    # The blocks of the sites that stand apart. They are also part of `values`.
    by_site: Mapping[str, Floats] = field(default_factory=dict)
