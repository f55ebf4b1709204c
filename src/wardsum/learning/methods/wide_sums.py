"""Totals of any size as integers that sites can add up. They have no bound, so take no noise."""

import numpy as np

from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.tensors import Floats, Integers

# Each total takes this many values, none of which outweighs one row.
DIGITS = 16
_PLACES = np.ldexp(1.0, (np.arange(DIGITS) - DIGITS // 2) * (EXACT_UNIT.bit_length() - 1))


def to_digits(totals: Floats) -> Integers:
    """Of totals below 2 ** 240 in size."""
    return np.fmod(np.trunc(totals[:, None] / _PLACES), EXACT_UNIT).astype(np.int64).ravel()


def from_digits(sums: Floats) -> Floats:
    """`sums` are in rows, as a `Total` has them."""
    return np.asarray((sums.reshape(-1, DIGITS) * _PLACES).cumsum(axis=1)[:, -1] * EXACT_UNIT)
