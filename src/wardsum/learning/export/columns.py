"""An exported model's inputs, in their own units: their encoding, and which rows get an answer."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from wardsum.data.readers.cells import MISSING
from wardsum.data.rows.values import level_places, numbers
from wardsum.data.schema import Column, as_number
from wardsum.data.schema.condition import ORDERINGS, Comparison, Junction
from wardsum.data.table import Table
from wardsum.learning.answers import BLANK_RANGE, plausible_range
from wardsum.learning.export.traced import Recording, Traced
from wardsum.learning.formulas.derived import column_of
from wardsum.learning.formulas.expression import (
    OPERATORS,
    Constant,
    Expression,
    Operation,
    Read,
    columns_in,
)
from wardsum.learning.scans import deepened, scaled
from wardsum.learning.task import Task, input_width

IMAGE = "image"
_MISSING, _UNLISTED = -1, -2


def feeds(task: Task, table: Table) -> dict[str, Any]:
    """The table as the exported model takes it."""
    given: dict[str, Any] = {}
    if task.image and table.images is not None:
        images = deepened(table.images, task.image)
        given[IMAGE] = np.ascontiguousarray(images, np.float32 if task.pixels else np.uint8)
    for column in task.needed_to_predict:
        if column.bounds:
            given[column.name] = numbers(column, table.frame)
        else:
            levels = np.array([*column.levels, ""], object)
            given[column.name] = levels[level_places(column, table.frame)]
    return given


class Columns:
    """A number is NaN where it is missing. A category is its level's place, or -1."""

    def __init__(self, recording: Recording, task: Task, sample: Table) -> None:
        self._task, self._declared = task, {c.name: c for c in task.needed_to_predict}
        self.inputs = {k: Traced(recording, k, v) for k, v in feeds(task, sample).items()}
        self._values: dict[str, Any] = {}
        self._faulty: list[Any] = []
        self._informative: list[Any] = []
        for name, column in self._declared.items():
            read = self._number if column.bounds else self._category
            self._values[name] = read(column, self.inputs[name])
        for name, formula in task.formulas.items():
            if {*columns_in(formula)} <= self._declared.keys():  # else only the outcome reads it
                column = self._declared[name] = column_of(name, formula, self._declared)
                values = self._computed(formula)
                if column.levels:
                    values = np.nan_to_num(values, nan=_MISSING).astype(np.int64)
                self._values[name] = values

    def encoded(self) -> Any:
        """As `encode_features` gives them."""
        if self._task.pixels:
            return scaled(self.inputs[IMAGE], self._task.pixels)
        if self._task.image:
            pixels = self.inputs[IMAGE].astype(np.int64)
            return pixels.pick(np.linspace(-1, 1, 256, dtype=np.float32))
        return np.column_stack([*map(self._encoded, self._task.features)]).astype(np.float32)

    def scores(self, formulas: Sequence[Expression]) -> Any:
        """Their sum. A row for which it is undefined gets no answer."""
        zeros = np.nan_to_num(next(iter(self._values.values())).astype(np.float64)) * 0
        scores = reduce(operator.add, map(self._computed, formulas), zeros)
        self._faulty.append(np.isnan(scores))
        return scores

    def answered(self) -> Any:
        """The rules of `predict` that need no other row."""
        if self._task.image:
            channels, *sides = self._task.image
            pixels = self.inputs[IMAGE].astype(np.float32).reshape(-1, channels, math.prod(sides))
            usable = (
                pixels.max(2) - pixels.min(2) > (0 if self._task.pixels else BLANK_RANGE)
            ).any(1)
        else:
            usable = reduce(operator.or_, self._informative)
        usable = reduce(operator.and_, (~fault for fault in self._faulty), usable)
        return usable & self._holds(self._task.where) if self._task.where else usable

    def _number(self, column: Column, values: Traced) -> Traced:
        low, high = plausible_range(column)
        self._faulty.append((values < low) | (values > high))
        self._informative.append(~np.isnan(values))
        return values

    def _category(self, column: Column, texts: Traced) -> Any:
        gaps = (form(word) for word in MISSING for form in (str, str.upper, str.title))
        known = dict.fromkeys([*gaps, "NaN"], _MISSING)
        known |= {level: place for place, level in enumerate(column.levels)}
        places = texts.recording.node(
            "LabelEncoder",
            [texts],
            np.array([known[text] for text in texts.sample], np.int64),
            domain="ai.onnx.ml",
            keys_strings=list(known),
            values_int64s=list(known.values()),
            default_int64=_UNLISTED,
        )
        self._informative.append(places >= 0)
        if column.other is None:
            self._faulty.append(places == _UNLISTED)
        instead = _MISSING if column.other is None else column.levels.index(column.other)
        return np.where(places == _UNLISTED, instead, places)

    def _encoded(self, column: Column) -> Any:
        values = self._values[column.name]
        if column.bounds:
            low, high = column.bounds
            return (values.clip(*self._task.input_limits(column)) - low) / (high - low) * 2 - 1
        if len(column.levels) == 2:
            return values.pick(np.array([-1.0, 1.0, 0.0]))
        return (values[:, None] == np.arange(input_width(column))).astype(np.float64)

    def _computed(self, formula: Expression) -> Any:
        """As `values_of` gives it."""
        match formula:
            case Constant(value):
                return np.float64(value)
            case Read(name) if levels := self._declared[name].levels:
                return self._values[name].pick(np.array([*map(as_number, levels), None], float))
            case Read(name):
                return self._values[name]
            case Operation(sign, parts):
                with np.errstate(all="ignore"):
                    values = OPERATORS[sign](*map(self._computed, parts)).astype(np.float64)
                return np.where(np.isfinite(values), values, np.nan)
            case _:
                true, false = self._holds(formula), self._holds(formula.negated())
                return np.where(true, 1.0, np.where(false, 0.0, np.nan))

    def _holds(self, condition: Comparison | Junction) -> Any:
        if isinstance(condition, Junction):
            join = operator.and_ if condition.operator == "and" else operator.or_
            return reduce(join, map(self._holds, condition.parts))
        values, sign = self._values[condition.column], condition.operator
        if levels := self._declared[condition.column].levels:
            return values.pick(
                np.array([*map(condition.accepts_level, levels), sign == "is missing"])
            )
        if sign in ORDERINGS:
            return ORDERINGS[sign](values, condition.values[0])
        if sign == "is missing":
            return np.isnan(values)
        if sign in ("==", "in"):
            return reduce(operator.or_, (values == value for value in condition.values))
        return reduce(operator.and_, (values != v for v in condition.values), ~np.isnan(values))
