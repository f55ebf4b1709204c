"""Conditions on a row, such as `age >= 18 and sex == 'F'`, parsed into data and never run."""

import operator
import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, model_validator

from wardsum.data.schema import MAX_NAME, Column, Name, as_number, find_name, listed, spelled
from wardsum.data.schema.names import exact_number
from wardsum.errors import WardsumError
from wardsum.record import Record, explained
from wardsum.text import visible

MAX_COMPARISONS = 64
MAX_DEPTH = 8
MAX_CHARACTERS = 4_000

Operator = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in", "is missing", "is not missing"]
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPPOSITE = {"==": "!=", "<": ">=", ">": "<=", "in": "not in", "is missing": "is not missing"}
_OPPOSITE |= {after: before for before, after in _OPPOSITE.items()} | {"and": "or", "or": "and"}
_WORD = r"[^\W\d][\w.]*"
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)"""
    rf"""|(?P<text>'[^']*'|"[^"]*")|(?P<name>`[^`]+`|{_WORD})|(?P<sign>[<>=!]=|[<>=()\[\],]))"""
)


class Comparison(Record):
    """A missing value satisfies `is missing` and nothing else."""

    column: Name
    operator: Operator
    values: tuple[float | Annotated[str, Field(max_length=MAX_NAME)], ...] = Field(
        default=(), max_length=256
    )

    @model_validator(mode="after")
    def _has_its_values(self) -> Self:
        wanted = 0 if "missing" in self.operator else 1
        if (len(self.values) < 1) if self.is_list else (len(self.values) != wanted):
            raise ValueError(f"`{self.operator}` has the wrong number of values")
        if self.operator in ORDERINGS and isinstance(self.values[0], str):
            raise ValueError(f"`{self.operator}` compares with a number, written without quotes")
        return self

    @property
    def is_list(self) -> bool:
        return self.operator in ("in", "not in")

    def comparisons(self) -> Iterator["Comparison"]:
        yield self

    def negated(self) -> "Comparison":
        return self.model_copy(update={"operator": _OPPOSITE[self.operator]})

    def accepts_level(self, level: str) -> bool:
        if self.operator in ORDERINGS:
            number = as_number(level)
            return number is not None and bool(ORDERINGS[self.operator](number, self.values[0]))
        if not self.values:
            return self.operator == "is not missing"
        named = not _spellings([level]).isdisjoint(self.values)
        return named == (self.operator in ("==", "in"))

    def problem_with(self, column: Column) -> str | None:
        if column.kind != "category":
            if any(isinstance(value, str) for value in self.values):
                return f"{self} compares a number with text"
        elif self.operator in ORDERINGS:
            if any(as_number(level) is None for level in column.levels if level != column.other):
                return f"{self} orders a category; use `in` with some of {listed(column.levels)}"
        elif unknown := sorted(map(spelled, {*self.values} - _spellings(column.levels))):
            return f"{self} names {listed(unknown)}, but the levels are {listed(column.levels)}"
        return None

    def __str__(self) -> str:
        name = self.column if re.fullmatch(_WORD, self.column) else f"`{self.column}`"
        values = ", ".join(repr(v) if isinstance(v, str) else spelled(v) for v in self.values)
        values = f"({values})" if self.is_list else values
        return visible(f"{name} {self.operator} {values}".rstrip())


def _spellings(levels: Collection[str]) -> set[float | str | None]:
    """Level "1" answers to the number 1 as well."""
    return {*levels, *map(exact_number, levels)}


class Junction(Record):
    operator: Literal["and", "or"]
    parts: tuple["Condition", ...] = Field(min_length=2, max_length=MAX_COMPARISONS)

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if len(list(self.comparisons())) > MAX_COMPARISONS:
            raise ValueError(f"a condition has at most {MAX_COMPARISONS} comparisons")
        return self

    def comparisons(self) -> Iterator[Comparison]:
        for part in self.parts:
            yield from part.comparisons()

    def negated(self) -> "Junction":
        parts = tuple(part.negated() for part in self.parts)
        return self.model_copy(update={"operator": _OPPOSITE[self.operator], "parts": parts})

    def __str__(self) -> str:
        return f" {self.operator} ".join(
            f"({part})" if isinstance(part, Junction) else str(part) for part in self.parts
        )


Condition = Annotated[Comparison | Junction, Field(discriminator="operator")]

_REMEDY = (
    "Write it like: age >= 18 and (sex == 'F' or `blood group` in ('A', 'B')) "
    "and chol is not missing"
)


def parse_condition(text: str, names: Collection[str] = ()) -> Comparison | Junction:
    """A column is spelled as in `names` where it differs only in case or spacing."""
    if len(text) > MAX_CHARACTERS:
        raise WardsumError(f"A condition has at most {MAX_CHARACTERS:,} characters.", "Shorten it.")
    with explained(f"The condition {listed([text])}", _REMEDY):
        return _Parser(text, names).whole()


class _Parser:
    def __init__(self, text: str, names: Collection[str]) -> None:
        self.names = names
        self.text = text.rstrip()
        self.position = 0

    def whole(self) -> Comparison | Junction:
        condition = self.junction("or", 0)
        if self.position < len(self.text):
            raise self.expected("`and`, `or` or the end")
        return condition

    def junction(self, word: Literal["and", "or"], depth: int) -> Comparison | Junction:
        parts: list[Comparison | Junction] = []
        while not parts or self.skip(word):
            parts.append(self.junction("and", depth) if word == "or" else self.term(depth))
        return parts[0] if len(parts) == 1 else Junction(operator=word, parts=tuple(parts))

    def term(self, depth: int) -> Comparison | Junction:
        if depth > MAX_DEPTH:
            raise self.expected(f"at most {MAX_DEPTH} levels of nesting")
        if self.skip("not"):
            return self.term(depth + 1).negated()
        if self.skip("("):
            inner = self.junction("or", depth + 1)
            self.need(")")
            return inner
        name = self.take("a column", "name").strip("`")
        return self.comparison(find_name(name, self.names) or name)

    def comparison(self, column: str) -> Comparison:
        values: list[float | str] = []
        if self.skip("is"):
            sign = "is not missing" if self.skip("not") else "is missing"
            self.need("missing")
        elif found := self.skip("==", "=", "!=", *ORDERINGS):
            sign, values = "==" if found == "=" else found, [self.value()]
        else:
            sign = "not in" if self.skip("not") else "in"
            if not self.skip("in"):
                raise self.expected("a comparison such as ==, >, in or is missing")
            closing = ")" if self.need("(", "[") == "(" else "]"
            while not values or self.skip(","):
                values.append(self.value())
            self.need(closing)
        return Comparison(column=column, operator=cast(Any, sign), values=tuple(values))

    def value(self) -> float | str:
        token = self.take("a number or quoted text", "number", "text")
        return token[1:-1] if token[0] in "'\"" else float(token)

    def take(self, wanted: str, *kinds: str) -> str:
        token = _TOKEN.match(self.text, self.position)
        if not token or token.lastgroup not in kinds:
            raise self.expected(wanted)
        self.position = token.end()
        return token[0].lstrip()

    def skip(self, *words: str) -> str:
        token = _TOKEN.match(self.text, self.position)
        if not token or (word := token[0].lstrip().lower()) not in words:
            return ""
        self.position = token.end()
        return word

    def need(self, *words: str) -> str:
        if word := self.skip(*words):
            return word
        raise self.expected(f"`{words[0]}`")

    def expected(self, wanted: str) -> WardsumError:
        place = f"expected {wanted} at character {self.position + 1}"
        return WardsumError(f"Cannot read the condition {listed([self.text])}: {place}.", _REMEDY)


def parse_label(label: str, names: Collection[str]) -> tuple[str, Comparison | None]:
    """The column that a label reads, and its comparison if it is one."""
    if (name := find_name(label, names)) or not re.search(
        r"[<>=]| in ?[(\[]| is (not )?missing$", label
    ):
        return name or label, None
    comparison = parse_condition(label, names)
    if not isinstance(comparison, Comparison):
        raise WardsumError(
            f"The label {listed([label])} has several comparisons.",
            """Give one column or one comparison, such as "num > 0" or "stage in (3, 4)".""",
        )
    return comparison.column, comparison
