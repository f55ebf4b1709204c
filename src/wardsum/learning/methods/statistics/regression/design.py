"""A regression's variables and terms, and their values in a site's rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from wardsum.data.rows.values import level_places
from wardsum.data.schema import Column, find_name, listed
from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.formulas.derived import column_of
from wardsum.learning.formulas.expression import Read, is_condition, text_of, values_of
from wardsum.learning.formulas.terms import MOST_KNOTS, Effect, Variable
from wardsum.learning.methods.groups import Groups, Partition, Variation
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.statistics.columns import levels_of
from wardsum.learning.task import Task
from wardsum.learning.tensors import Flags, Floats, Integers

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.learning.rows import Rows

_MOST_INTEGER_LEVELS = 100
_VALUES_A_PAIR = 4  # that a round releases for each pair of terms, about


class Role(IntEnum):
    FITTED = 0
    REFERENCE = 1
    SMALL = 2
    REPEATS = 3


@dataclass(frozen=True, eq=False)
class Factor:
    """A variable in a study. Its parts are its levels, its spline's terms, or its one number."""

    variable: Variable
    name: str
    column: Column
    levels: tuple[str, ...]
    is_stored: bool  # as the dataset has it, and so not of the researcher's making
    number: int  # among the design's factors
    parts: slice  # among all their parts

    @property
    def width(self) -> int:
        return int(self.parts.stop - self.parts.start)

    def values(self, frame: "pd.DataFrame") -> Floats:
        """A number, or a level's place. NaN where missing."""
        if self.column.levels and isinstance(self.variable.formula, Read):
            places = level_places(self.column, frame)
            return np.where(places < 0, np.nan, places)
        values = values_of(self.variable.formula, frame)
        if self.levels and not self.column.levels:
            values = values - float(self.levels[0])
            return np.where(np.isin(values, np.arange(len(self.levels))), values, np.nan)
        return values

    def part(self, values: Floats, part: int, knots: Floats) -> Floats:
        if self.levels:
            return np.where(np.isnan(values), np.nan, values == part)
        return _spline_part(values, self.knots(knots), part - 1) if part else values

    def knots(self, found: Floats) -> Floats:
        return np.unique(self.variable.knots or found[self.number, : self.variable.knot_count])

    def part_name(self, part: int) -> str:
        return f"{self.name}={self.levels[part]}" if self.levels else self.name + "'" * part

    def groups(self) -> Groups | None:
        """Other numbers are judged once the fit has its terms."""
        if self.levels or is_condition(self.variable.formula):
            return Partition(len(self.levels) or 2, self._places)
        is_number = isinstance(self.variable.formula, Read) and self.column.bounds
        return Variation(self.column) if is_number else None

    def _places(self, rows: "Rows") -> Integers:
        return np.nan_to_num(self.values(rows.frame), nan=-1).astype(np.int64)


def _spline_part(values: Floats, knots: Floats, part: int) -> Floats:
    """Harrell's restricted cubic spline, which is straight beyond its outer knots."""
    if part >= len(knots) - 2:
        return values * 0
    own, before, last = knots[[part, -2, -1]]
    cubes = [np.maximum(values - knot, 0) ** 3 for knot in (own, before, last)]
    bent = cubes[0] - (cubes[1] * (last - own) - cubes[2] * (before - own)) / (last - before)
    return np.asarray(bent / (last - knots[0]) ** 2)


# A product of factors' parts. The empty one is the intercept.
Term = tuple[tuple[Factor, int], ...]


def name_of(term: Term) -> str:
    return ":".join(factor.part_name(part) for factor, part in term) or "Intercept"


class Design:
    """The terms of all of a method's models, each once.

    Every level has a term, since which one is the reference is known only after screening.
    """

    def __init__(self, task: Task, reference: Mapping[str, str]) -> None:
        self.terms: list[Term] = [()]
        self.factors: list[Factor] = []
        self._task, self._reference = task, reference
        self._columns = {column.name: column for column in task.definitions}
        self._by_variable: dict[Variable, Factor] = {}
        self._places: dict[frozenset[tuple[Factor, int]], int] = {}

    @property
    def part_count(self) -> int:
        return self.factors[-1].parts.stop if self.factors else 0

    def factor(self, variable: Variable) -> Factor:
        if variable not in self._by_variable:
            self.factors.append(self._new_factor(variable))
            self._by_variable[variable] = self.factors[-1]
        return self._by_variable[variable]

    def add(self, effects: Iterable[Effect]) -> list[int]:
        """The places of their terms."""
        places = []
        for effect in effects:
            factors = [*map(self.factor, effect)]
            count = len(self.terms) + math.prod(factor.width for factor in factors)
            remedy = "List fewer terms, or ones with fewer levels."
            problems = too_large("The regression", _VALUES_A_PAIR * count**2, remedy)
            refuse_all("The study is too large:", problems, "See docs/analyses.md.")
            for parts in product(*(range(factor.width) for factor in factors)):
                term = tuple(zip(factors, parts, strict=True))
                if self._places.setdefault(frozenset(term), len(self.terms)) == len(self.terms):
                    self.terms.append(term)
                places.append(self._places[frozenset(term)])
        return list(dict.fromkeys(places))

    def reference_problems(self) -> list[str]:
        problems = []
        for name, level in self._reference.items():
            if not (named := [f for f in self.factors if f.levels and find_name(name, [f.name])]):
                problems.append(f"`reference` names {listed([name])}, which is no category term")
            elif level not in named[0].levels:
                problems.append(f"{listed([name])} has no level {listed([level])}")
        return problems

    def groups(self) -> dict[str, Groups]:
        each = {f"variable-{factor.number}": factor.groups() for factor in self.factors}
        return {name: groups for name, groups in each.items() if groups}

    def small_parts(self, flags: Mapping[str, Any]) -> Flags:
        """From the flags of `groups`."""
        small = np.zeros(self.part_count, bool)
        for factor in self.factors:
            own = np.asarray(flags.get(f"variable-{factor.number}", False), bool)
            small[factor.parts] = own if factor.levels else own.any()
        return small

    def references(self, small: Flags) -> dict[Factor, int]:
        """The chosen level, or else the first that enough patients have."""
        references = {}
        for factor in self.factors:
            held = np.flatnonzero(~small[factor.parts]).tolist() if factor.levels else []
            chosen = [v for k, v in self._reference.items() if find_name(k, [factor.name])]
            if held:
                references[factor] = next((p for p in held if factor.levels[p] in chosen), held[0])
        return references

    def roles(self, small: Flags) -> Floats:
        roles, references = np.zeros(len(self.terms)), self.references(small)
        for place, term in enumerate(self.terms):
            if any(references.get(factor) == part for factor, part in term):
                roles[place] = Role.REFERENCE
            elif any(small[factor.parts][part] for factor, part in term):
                roles[place] = Role.SMALL
        return roles

    def start_knots(self) -> Floats:
        return np.zeros((len(self.factors), MOST_KNOTS))

    def matrix(
        self, values: Mapping[Factor, Floats], rows: int, places: Sequence[int], knots: Floats
    ) -> Floats:
        """A line for each term, in the columns' own units. Terms at other places are zero."""
        matrix = np.zeros((len(self.terms), rows))
        for place in places:
            parts = [factor.part(values[factor], part, knots) for factor, part in self.terms[place]]
            matrix[place] = math.prod(parts[1:], start=parts[0]) if parts else 1
        return matrix

    def _new_factor(self, variable: Variable) -> Factor:
        formula = variable.formula
        name = formula.column if isinstance(formula, Read) else text_of(formula)
        is_column = isinstance(formula, Read) and name in self._columns
        column = self._columns[name] if is_column else column_of("term", formula, self._columns)
        levels = levels_of(column, _MOST_INTEGER_LEVELS) if variable.as_category else column.levels
        if (variable.as_category and not levels) or (variable.knot_count and levels):
            raise WardsumError(
                f"The term {listed([str(variable)])} does not fit its column.",
                f"C() takes a category or an integer of at most {_MOST_INTEGER_LEVELS} values, "
                "and spline() takes a number.",
            )
        width = len(levels) or max(variable.knot_count - 1, 1)
        parts = slice(self.part_count, self.part_count + width)
        is_stored = is_column and name not in self._task.formulas
        return Factor(variable, name, column, levels, is_stored, len(self.factors), parts)
