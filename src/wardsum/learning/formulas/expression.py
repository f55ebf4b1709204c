"""A formula over one row's columns, as a tree: its text, and its value for each row."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from wardsum.data.rows.values import holds
from wardsum.data.schema import as_number, spelled
from wardsum.data.schema.condition import Comparison
from wardsum.learning.tensors import Floats
from wardsum.text import visible

if TYPE_CHECKING:
    import pandas as pd

WORD = r"[^\W\d][\w.]*"


@dataclass(frozen=True)
class Constant:
    value: float
    level: str | None = None  # of a derived category, in which `value` is its place


@dataclass(frozen=True)
class Read:
    column: str


@dataclass(frozen=True)
class Operation:
    operator: str
    parts: tuple["Expression", ...]


Expression = Constant | Read | Comparison | Operation


def _where_known(compare: Callable[..., Any]) -> Callable[[Floats, Floats], Floats]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, compare(a, b))


FUNCTIONS: dict[str, np.ufunc] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "floor": np.floor,
    "min": np.minimum,
    "max": np.maximum,
}
# False is 0 and true is 1. A missing part makes a condition missing unless the rest decide it.
CONDITIONS: dict[str, Callable[..., Any]] = {
    "==": _where_known(np.equal),
    "!=": _where_known(np.not_equal),
    "<": _where_known(np.less),
    "<=": _where_known(np.less_equal),
    ">": _where_known(np.greater),
    ">=": _where_known(np.greater_equal),
    "and": lambda a, b: np.where((a == 0) | (b == 0), 0, np.minimum(a, b)),
    "or": lambda a, b: np.where((a == 1) | (b == 1), 1, np.maximum(a, b)),
    "not": lambda a: 1 - a,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": _where_known(np.power),
    "negative": np.negative,
    "if": lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test == 1, yes, no)),
    **FUNCTIONS,
    **CONDITIONS,
}


def nodes(expression: Expression) -> Iterator[Expression]:
    yield expression
    if isinstance(expression, Operation):
        for part in expression.parts:
            yield from nodes(part)


def columns_in(expression: Expression) -> list[str]:
    read = (node.column for node in nodes(expression) if isinstance(node, Read | Comparison))
    return list(dict.fromkeys(read))


def is_condition(expression: Expression) -> bool:
    if isinstance(expression, Operation):
        return expression.operator in CONDITIONS
    return isinstance(expression, Comparison)


def is_linear(expression: Expression) -> bool:
    """Whether it only adds up multiples of columns."""
    return all(map(_is_linear_step, nodes(expression)))


def _is_linear_step(node: Expression) -> bool:
    match node:
        case Operation("*" | "/", (_, Constant())) | Operation("*", (Constant(), _)):
            return True
        case Operation(operator):
            return operator in ("+", "-", "negative")
        case _:
            return not isinstance(node, Comparison)


def apply(operator: str, *parts: Floats) -> Floats:
    """What is undefined, such as the logarithm of 0, is missing."""
    with np.errstate(all="ignore"):
        values = np.asarray(OPERATORS[operator](*parts), np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def values_of(expression: Expression, frame: "pd.DataFrame") -> Floats:
    """NaN where missing."""
    match expression:
        case Constant(value):
            return np.full(len(frame), value)
        case Read(column) if frame[column].dtype == "category":
            levels = frame[column].cat
            by_level = np.array([*map(as_number, levels.categories), None], np.float64)
            return by_level[levels.codes.to_numpy()]
        case Read(column) if frame[column].dtype == np.float64:
            return frame[column].to_numpy()
        case Read(column):
            return frame[column].to_numpy(dtype=np.float64, na_value=np.nan)
        case Operation(operator, parts):
            return apply(operator, *(values_of(part, frame) for part in parts))
        case _:
            true, false = holds(expression, frame), holds(expression.negated(), frame)
            return np.where(true, 1.0, np.where(false, 0.0, np.nan))


def text_of(expression: Expression) -> str:
    """From the tree, so that an owner reads what will be computed."""
    match expression:
        case Constant(value, level):
            return spelled(value) if level is None else visible(repr(level))
        case Read(column):
            return visible(column if re.fullmatch(WORD, column) else f"`{column}`")
        case Operation(operator, parts) if operator in FUNCTIONS:
            return f"{operator}({', '.join(map(text_of, parts))})"
        case Operation("if", (test, yes, no)):
            return f"{_within('if', yes)} if {text_of(test)} else {text_of(no)}"
        case Operation(operator, (only,)):
            return f"{'not ' if operator == 'not' else '-'}{_within(operator, only)}"
        case Operation(operator, (left, right)):
            chained = isinstance(left, Operation) and left.operator == operator != "**"
            first = text_of(left) if chained and operator[0] not in "<>=!" else None
            return f"{first or _within(operator, left)} {operator} {_within(operator, right)}"
        case _:
            return str(expression)


def _within(operator: str, part: Expression) -> str:
    if isinstance(part, Operation):
        is_summand = operator in ("+", "-") and part.operator in ("*", "/", "**")
        bare = is_summand or part.operator in FUNCTIONS
    elif isinstance(part, Comparison):
        bare = operator in ("and", "or")
    else:
        bare = operator != "**" or not (isinstance(part, Constant) and part.value < 0)
    return text_of(part) if bare else f"({text_of(part)})"
