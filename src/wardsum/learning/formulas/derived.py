"""A column that a site computes from the others in each row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from wardsum.data.schema import Column, Name, as_number, listed
from wardsum.data.schema.condition import MAX_CHARACTERS, Comparison
from wardsum.errors import refuse_all
from wardsum.learning.formulas.expression import (
    Constant,
    Expression,
    Operation,
    Read,
    apply,
    columns_in,
    is_condition,
    nodes,
    text_of,
    values_of,
)
from wardsum.learning.formulas.parsing import parse_expression
from wardsum.learning.tensors import Floats
from wardsum.record import Record

if TYPE_CHECKING:
    import pandas as pd

_KEEP_WHOLE = {"+", "-", "*", "negative", "abs", "min", "max", "if"}
# How near to 0 a number is taken to come, as a share of its bounds, for a logarithm's bounds.
_NEAR_ZERO = 1e-3
_LARGEST_BOUND = 1e29


class Derived(Record):
    name: Name
    formula: str = Field(max_length=MAX_CHARACTERS)


def formulas_of(
    derived: Sequence[Derived], stored: Sequence[str]
) -> Iterator[tuple[str, Expression]]:
    """Each may read the stored columns, and the derived ones before it."""
    names = list(stored)
    for column in derived:
        yield column.name, parse_expression(column.formula, names)
        names.append(column.name)


def column_of(name: str, formula: Expression, columns: Mapping[str, Column]) -> Column:
    """Its bounds follow from those of the columns that it reads. A condition is 0 or 1."""
    refuse_all(
        f"The formula {listed([text_of(formula)])} does not fit the data:",
        list(dict.fromkeys(_problems(formula, columns))),
        "Correct the formula. Compare a category with one of its levels, as in sex == 'F'.",
    )
    if levels := _levels(formula):
        return Column(name=name, kind="category", levels=levels)
    low, high, whole = _extent(formula, columns)
    low, high = (float(f"{bound:.6g}") for bound in (low, high))
    high = high if high > low else low + max(1, abs(low))
    return Column(name=name, kind="integer" if whole else "number", bounds=(low, high))


def with_formulas(frame: "pd.DataFrame", formulas: Mapping[str, Expression]) -> "pd.DataFrame":
    from wardsum.data.rows.frames import typed  # It loads pandas, which a manifest does not need.

    frame = frame.copy(deep=False)
    for name, formula in formulas.items():
        values, levels = values_of(formula, frame), _levels(formula)
        frame[name] = typed(levels, np.nan_to_num(values, nan=-1).astype(int)) if levels else values
    return frame


def _levels(formula: Expression) -> tuple[str, ...]:
    given = (node.level for node in nodes(formula) if isinstance(node, Constant))
    return tuple(dict.fromkeys(level for level in given if level is not None))


def _problems(formula: Expression, columns: Mapping[str, Column]) -> Iterator[str]:
    if not columns_in(formula):
        yield "it reads no column"
    for node in nodes(formula):
        if not isinstance(node, Read | Comparison):
            continue
        if not (column := columns.get(node.column)):
            yield f"there is no column {listed([node.column])} among {listed(columns, 40)}"
        elif isinstance(node, Comparison):
            yield from filter(None, [node.problem_with(column)])
        elif any(as_number(level) is None for level in column.levels):
            yield f"{listed([column.name])} is a category, not a number"


def _extent(formula: Expression, columns: Mapping[str, Column]) -> tuple[float, float, bool]:
    """Its lowest and highest value, and whether it is a whole number."""
    if is_condition(formula):
        return 0, 1, True
    if isinstance(formula, Constant):
        return formula.value, formula.value, formula.value.is_integer()
    if isinstance(formula, Read):
        column = columns[formula.column]
        ends = column.bounds or [float(level) for level in column.levels]
        whole = column.kind != "number" and all(end.is_integer() for end in ends)
        return min(ends), max(ends), whole
    assert isinstance(formula, Operation)
    parts = [_extent(part, columns) for part in formula.parts]
    values = apply(formula.operator, *np.meshgrid(*(_turning_points(*part) for part in parts)))
    known = values[~np.isnan(values)].clip(-_LARGEST_BOUND, _LARGEST_BOUND).tolist() or [0]
    whole = formula.operator in _KEEP_WHOLE and all(part[2] for part in parts)
    return min(known), max(known), whole or formula.operator == "floor"


def _turning_points(low: float, high: float, whole: bool) -> Floats:
    near = 1 if whole else _NEAR_ZERO * math.hypot(low, high)
    return np.array([low, -near, 0, near, high], np.float64).clip(low, high)
