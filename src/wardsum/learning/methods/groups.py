"""Sets of patients that a method rests on. Screening finds which are too small to show."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from wardsum.data.distinct import firsts, numbered
from wardsum.data.rows.values import level_places, numbers
from wardsum.data.schema import Column
from wardsum.learning.tensors import Flags, Floats, Integers

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_BUCKETS = 8
_PATIENTS_AT_ONCE = 1 << 19


class Groups(Protocol):
    @property
    def size(self) -> int:
        """How many counts a site gives."""

    def count(self, rows: "Rows") -> Integers:
        """Of patients, never of rows."""

    def small(self, counts: Integers, least: int) -> Flags:
        """From the cohort's counts, of which each site's are capped at `least`.

        The answer is public, so it must be the same for an empty group as for a small one.
        """


def _one_row_each(patients: Integers) -> bool:
    """True of a table without ids, for which counting needs no sorting."""
    return bool((patients[1:] > patients[:-1]).all())


def count_patients(places: Integers, patients: Integers, size: int) -> Integers:
    """How many patients have a row at each place. A row at a negative place counts nowhere."""
    return _count(places, None if _one_row_each(patients) else numbered(patients), size)


def _numbers(rows: "Rows") -> Integers | None:
    return None if _one_row_each(rows.patients) else rows.by_patient[0]


def _count(places: Integers, numbers: Integers | None, size: int) -> Integers:
    """`numbers` are the rows' patients, counted from 0, or None if each row is a patient."""
    counted = places >= 0
    if numbers is None:
        return np.bincount(places[counted], minlength=size)
    pairs = numbers * size
    pairs += places
    pairs = pairs[counted]
    pairs.sort()
    pairs = pairs[firsts(pairs)]
    return np.bincount(np.remainder(pairs, size, out=pairs), minlength=size)


@dataclass(frozen=True)
class Partition:
    """Each row is in one of `size` groups, or in none (-1)."""

    size: int
    assign: Callable[["Rows"], Integers]

    @classmethod
    def by_level(cls, column: Column) -> Self:
        return cls(len(column.levels), lambda rows: level_places(column, rows.frame))

    def count(self, rows: "Rows") -> Integers:
        return _count(self.assign(rows), _numbers(rows), self.size)

    def small(self, counts: Integers, least: int) -> Flags:
        return counts < least


@dataclass(frozen=True)
class Variation:
    """One group: the patients whose number is known and is not the usual one.

    Where they are few, any sum of the column is in effect a sum over those few. A site counts
    those who differ from its own commonest value. It puts the rest in a bucket chosen by that
    value, so that a number which differs only between sites still counts as varying.
    """

    column: Column
    read: Callable[["Rows"], Floats] | None = None  # in place of the column's own values
    size = 1 + _BUCKETS

    def count(self, rows: "Rows") -> Integers:
        values = self.read(rows) if self.read else numbers(self.column, rows.frame)
        known = ~np.isnan(values)
        if not known.any():
            return np.zeros(self.size, np.int64)
        usual = _commonest(values, _numbers(rows)) + 0.0
        # Whole numbers in a row, such as 0 and 1, never share a bucket.
        code = int(usual) if usual.is_integer() else hashlib.sha256(usual.tobytes()).digest()[0]
        places = np.where(values == usual, 1 + code % _BUCKETS, 0)
        places[~known] = -1
        return _count(places, _numbers(rows), self.size)

    def small(self, counts: Integers, least: int) -> Flags:
        differing, buckets = counts[0], counts[1:]
        return np.array([max(differing, buckets.sum() - buckets.max()) < least])


def _commonest(values: Floats, patients: Integers | None) -> np.float64:
    """The least of the known values that the most patients have."""
    known = ~np.isnan(values)
    if patients is None:
        held = values[known]
    else:
        held, end = np.empty(len(values)), 0
        for first in range(0, patients.max() + 1, _PATIENTS_AT_ONCE):
            own = known & (patients >= first) & (patients < first + _PATIENTS_AT_ONCE)
            distinct, places = np.unique(values[own], return_inverse=True)
            once_each = np.repeat(distinct, _count(places, patients[own], len(distinct)))
            held[end : (end := end + len(once_each))] = once_each
        held = held[:end]
    held.sort()
    starts = np.flatnonzero(np.append(firsts(held), True))
    return np.float64(held[starts[np.diff(starts).argmax()]])
