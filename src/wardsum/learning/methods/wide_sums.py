"""Totals of any size as integers that sites can add up. They have no bound, so take no noise."""

import math

import numpy as np

from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.tensors import Floats, Integers

# Each total takes this many values of 30 bits, with the point in their middle.
DIGITS = 16


def capacity(digits: int) -> float:
    """The total whose first digit weighs one row. A single digit is a count of rows."""
    return 1.0 if digits == 1 else math.ldexp(1, 15 * digits)


def to_digits(totals: Floats, digits: int = DIGITS) -> Integers:
    """No digit but a total's first can outweigh one row."""
    left, found = totals.ravel() / capacity(digits), []
    for _ in range(digits):
        found.append(np.rint(left * EXACT_UNIT))
        left = left * EXACT_UNIT - found[-1]
    return np.column_stack(found).astype(np.int64).ravel()


def from_digits(sums: Floats, digits: int = DIGITS) -> Floats:
    """`sums` are in rows, as a `Total` has them."""
    totals = np.zeros(len(sums) // digits)
    for digit in sums.reshape(-1, digits).T[::-1]:
        totals = totals / EXACT_UNIT + digit
    return totals * capacity(digits)
