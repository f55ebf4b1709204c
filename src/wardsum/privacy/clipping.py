"""Bounding an untrusted vector and putting it on the integer grid."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wardsum.errors import WardsumError

_EXACT_INTEGERS = 2**53
_INTEGRAL = np.float64(1.5 * 2**52)

# Within these limits, float64 error in a sum of clipped gradients fits in `rounding_slack`.
MAX_SUMMED_PATIENTS = 2**20
MAX_SUMMED_STEPS = 2**24
_SUMMING_ERROR_STEPS = 2.0


def clip_to_grid(
    vector: ArrayLike, bound: float, steps: int, norm: Literal[1, 2]
) -> NDArray[np.int64]:
    """Clip to `bound` and count in units of `bound / steps`; the result's norm is at most `steps`.

    A vector with any non-finite value becomes zeros. The shape is kept.
    """
    if not (0 < bound < math.inf and 0 < steps <= _EXACT_INTEGERS and norm in (1, 2)):
        raise WardsumError(
            f"Cannot clip the L{norm} norm to {bound} on a grid of {steps} steps.",
            "Use L1 or L2, a finite bound above zero, and 1 to 2^53 steps.",
        )
    with np.errstate(all="ignore"):
        values = np.asarray(vector, np.float64)
        peak = float(np.abs(values).max(initial=0))
        if not 0 < peak < math.inf:
            return np.zeros(values.shape, np.int64)
        # A power of two brings the peak into [1/2, 1), where the norm can neither overflow nor
        # vanish.
        shift = -math.frexp(peak)[1]
        values = np.ldexp(values, shift)
        length = float((np.abs(values) ** norm).sum()) ** (1 / norm)
        # Twice the worst rounding error of that sum and of the few operations around it.
        length *= 1 + (values.size + 8) * 2.0**-52
        values = values / max(length, float(np.ldexp(bound, shift))) * steps
    # The cast truncates toward zero, which cannot lengthen a vector.
    return values.astype(np.int64)


def round_in_place(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """The nearest integers, in the memory of `values`, which must lie within ±2^51.

    Near 1.5 * 2^52 the floats are the integers, and their bits count up with them. This takes a
    third of the time of rounding and casting.
    """
    values += _INTEGRAL
    integers = values.view(np.int64)
    integers -= _INTEGRAL.view(np.int64)
    return integers


def rounding_slack(dimension: int) -> float:
    """How many steps rounding can add to one patient's effect on a sum of clipped gradients.

    Rounding the two sums parts them by at most one step in each coordinate.
    """
    return math.sqrt(dimension) + _SUMMING_ERROR_STEPS
