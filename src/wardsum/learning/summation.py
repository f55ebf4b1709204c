"""Methods that need only sums over rows, taken by the site's own code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Parameters = Mapping[str, Floats]


@dataclass(frozen=True)
class Sample:
    """A site's rows that pass the study's filter and have a known outcome."""

    x: NDArray[np.float32]  # from -1 to 1 over the schema's bounds; NaN where missing
    y: Integers
    frame: "pd.DataFrame"  # the same rows in the schema's own units
    # In steps of the integer grid: `unit` each, or with noise `unit` for a patient's rows together.
    weights: Integers
    unit: int
    # The total weight of the rows left out: by the filter, and for an unknown outcome.
    excluded: tuple[int, int] = (0, 0)
    # The owner's rule for descriptive counts. It is 0 with noise, where it would itself leak.
    min_cell: int = 0


class Summation(Protocol):
    """Each round, sites count under the same parameters and the researcher absorbs the total."""

    @property
    def size(self) -> int: ...

    @property
    def rounds(self) -> int:
        """The most that it needs."""

    @property
    def reach(self) -> float:
        """No count exceeds this many times the sample's total weight, whatever the parameters."""

    def sensitivity(self, norm: int) -> float:
        """The most that rows of total weight 1 add; infinite if it cannot be used with noise."""

    def start(self) -> Parameters:
        """The first parameters. Later ones keep these names and shapes."""

    def count(self, sample: Sample, parameters: Parameters) -> Integers:
        """At a site. The parameters' values come from the researcher, so they may be anything."""

    def absorb(self, sums: Floats, parameters: Parameters, noise: float) -> Parameters:
        """`sums` is the cohort's total over `unit`, and `noise` the deviation on each value."""

    def finished(self, parameters: Parameters) -> bool:
        """Whether further rounds would add nothing."""
