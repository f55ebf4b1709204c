"""A task's columns as numbers, levels and groups, read from a site's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column, find_name, listed
from wardsum.errors import WardsumError
from wardsum.learning.task import Task
from wardsum.learning.tensors import Integers

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.learning.rows import Rows

_MOST_INTEGER_GROUPS = 21


def named(name: str, columns: Sequence[Column], option: str) -> Column:
    held = {column.name: column for column in columns}
    if not (found := find_name(name, held)):
        raise WardsumError(
            f"`{option}` names {listed([name])}, which is not among {listed(held, 40)}.",
            "Name one of these, or add the column to the study's features.",
        )
    return held[found]


def levels_of(column: Column, most_integers: int) -> tuple[str, ...]:
    """A category's levels or a short integer's values; none for a quantity."""
    if column.kind == "integer" and column.bounds:
        low, high = math.ceil(column.bounds[0]), math.floor(column.bounds[1])
        if high - low < most_integers:
            return tuple(map(str, range(low, high + 1)))
    return column.levels


def places(column: Column, levels: Sequence[str], frame: "pd.DataFrame") -> Integers:
    """Each row's place in `levels`. A missing or unlisted value comes after the last."""
    if column.bounds:
        offsets = np.rint(numbers(column, frame) - float(levels[0]))
        is_listed = (offsets >= 0) & (offsets < len(levels))
        return np.where(is_listed, offsets, len(levels)).astype(np.int64)
    # By name, since a site may list fewer levels than the task, or in another order.
    codes = frame[column.name].cat.set_categories(levels).cat.codes.to_numpy(dtype=np.int64)
    return np.where(codes < 0, len(levels), codes)


@dataclass(frozen=True)
class Grouping:
    """Rows by the levels of one column and then those that lack it, or all rows as one group."""

    column: Column | None = None
    levels: tuple[str, ...] = ()
    by_outcome: bool = False

    @classmethod
    def of(cls, task: Task, by: str | None, among: Sequence[Column]) -> Self:
        if by is None:
            return cls()
        column = named(by, among, "by")
        if column == task.outcome.column:
            return cls(column, task.classes, by_outcome=True)
        if not (levels := levels_of(column, _MOST_INTEGER_GROUPS)):
            raise WardsumError(
                f"{listed([column.name])} is a quantity, so it makes no groups.",
                f"Group by a category, or an integer of at most {_MOST_INTEGER_GROUPS} values.",
            )
        return cls(column, levels)

    @property
    def labels(self) -> tuple[str, ...]:
        if not self.column:
            return ("Overall",)
        name = self.column.name
        # The classes of a comparison already name their column.
        prefix = "" if self.by_outcome and name in self.levels[0] else f"{name} = "
        known = tuple(prefix + level for level in self.levels)
        return known if self.by_outcome else (*known, f"{name} missing")

    def places(self, sample: "Rows") -> Integers:
        if not self.column:
            return np.zeros(len(sample.y), np.int64)
        return sample.y if self.by_outcome else places(self.column, self.levels, sample.frame)
