"""Real numbers as integers modulo 2^bits, with room for the cohort's sum."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError

Words = NDArray[np.uint32] | NDArray[np.uint64]


def word_type(bits: int) -> np.dtype[np.uint32] | np.dtype[np.uint64]:
    return np.dtype(np.uint32) if bits <= 32 else np.dtype(np.uint64)


def carry_bits(sites: int) -> int:
    """⌈log₂ sites⌉: how far a sum of masked values overflows."""
    return (sites - 1).bit_length()


def signed(words: Words, bits: int) -> NDArray[np.int64]:
    """Read the low `bits` of each word in two's complement."""
    return (words.astype(np.int64) << (64 - bits)) >> (64 - bits)


@dataclass(frozen=True)
class FixedPoint:
    """For a weighted mean over `sites` of values that lie within ±`limit`."""

    limit: float
    bits: int
    sites: int

    def __post_init__(self) -> None:
        # Past 48 bits, float64's own rounding would eat into the room left for the sites'.
        if not carry_bits(self.sites) + 2 <= self.bits <= 48:
            raise WardsumError(
                f"Fixed point of {self.bits} bits cannot hold a sum over {self.sites} sites.",
                f"Use {carry_bits(self.sites) + 2} to 48 bits.",
            )

    @property
    def _unit(self) -> float:
        # The weights add up to 1, so only each site's rounding can push the sum past the limit.
        return self.limit / float(2 ** (self.bits - 1) - self.sites)

    @property
    def step(self) -> float:
        """The decoded mean is within half of this of the true one."""
        return self.sites * self._unit

    def holds(self, values: NDArray[np.floating]) -> bool:
        # Beside a float32, numpy would round the limit, perhaps upward.
        least, most = float(values.min(initial=0)), float(values.max(initial=0))
        return -self.limit <= least and most <= self.limit

    def encode(self, values: NDArray[np.floating], weight: float) -> NDArray[np.int64]:
        scaled: NDArray[np.float64] = np.multiply(values, weight / self._unit, dtype=np.float64)
        return np.rint(scaled, out=scaled).astype(np.int64)

    def decode(self, total: NDArray[np.int64]) -> NDArray[np.float64]:
        return total * np.float64(self._unit)
