"""A regression's formula, such as `age * sex + log(bilirubin) + spline(creatinine, 4)`."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise, product

from wardsum.data.schema import as_number, listed, spelled
from wardsum.data.schema.condition import MAX_CHARACTERS
from wardsum.errors import WardsumError
from wardsum.learning.formulas.expression import (
    FUNCTIONS,
    Expression,
    Operation,
    Read,
    is_condition,
    text_of,
)
from wardsum.learning.formulas.parsing import QUOTED, parse_expression

FEWEST_KNOTS, MOST_KNOTS = 3, 7
_USUAL_KNOTS = 4
_MOST_EFFECTS, _MOST_BRACKETS = 1_000, 20
_REMEDY = (
    "Write it like: age * sex + log(bilirubin) + spline(creatinine, 4) + C(grade) + I(age ** 2) "
    "+ (stage > 2). Arithmetic goes inside I(), and a comparison inside brackets."
)


@dataclass(frozen=True)
class Variable:
    formula: Expression
    as_category: bool = False
    knot_count: int = 0  # of a restricted cubic spline
    knots: tuple[float, ...] = ()  # unless they are to be found from the rows

    def __str__(self) -> str:
        text = text_of(self.formula)
        if self.knot_count:
            knots = f"[{', '.join(map(spelled, self.knots))}]" if self.knots else self.knot_count
            return f"spline({text}, {knots})"
        if self.as_category:
            return f"C({text})"
        if is_condition(self.formula):
            return f"({text})"
        return text if _is_plain(self.formula) else f"I({text})"


# One variable, or the interaction of several.
Effect = tuple[Variable, ...]


def parse_terms(text: str, names: Collection[str] = ()) -> list[Effect]:
    """Main effects come first. `a:b` is an interaction, and `a * b` is `a + b + a:b`."""
    if len(text) > MAX_CHARACTERS:
        raise _unreadable(text, "they are too long")
    return [] if text.strip() == "1" else sorted(_effects(text, names), key=len)


def text_of_terms(effects: list[Effect]) -> str:
    return " + ".join(":".join(map(str, effect)) for effect in effects)


def _effects(text: str, names: Collection[str]) -> list[Effect]:
    text = text.strip()
    for sign in "+*:":
        first, *others = _split(text, sign)
        if not others:
            continue
        effects = _effects(first, names)
        for other in (_effects(piece, names) for piece in others):
            pairs = [] if sign == "+" else product(effects, other)
            crossed = [tuple(dict.fromkeys(a + b)) for a, b in pairs]
            effects = _distinct(crossed if sign == ":" else [*effects, *other, *crossed])
            if len(effects) > _MOST_EFFECTS:
                raise _unreadable(text, f"they make more than {_MOST_EFFECTS:,} terms")
        return effects
    call = re.fullmatch(r"(\w*)\s*\((.*)\)", text, re.DOTALL)
    if call and not call[1] and not _is_comparison(call[2]):
        return _effects(call[2], names)
    return [(_variable(text, call, names),)]


def _variable(text: str, call: re.Match[str] | None, names: Collection[str]) -> Variable:
    if not text:
        raise _unreadable(text, "a term is missing between two signs")
    if call and call[1] == "spline":
        subject, *knots = _split(call[2], ",")
        return _spline(text, parse_expression(subject, names), ",".join(knots).strip())
    if call and call[1] in ("I", "C", ""):
        return Variable(parse_expression(call[2], names), as_category=call[1] == "C")
    if not _is_plain(formula := parse_expression(text, names)):
        raise _unreadable(text, "a term is a column or a function")
    return Variable(formula)


def _spline(text: str, formula: Expression, knots: str) -> Variable:
    if knots.startswith("[") and knots.endswith("]"):
        numbers = [as_number(knot) for knot in knots[1:-1].split(",")]
        given = tuple(number for number in numbers if number is not None)
        if len(given) < len(numbers) or any(a >= b for a, b in pairwise(given)):
            raise _unreadable(text, "knots are rising numbers")
        count = float(len(given))
    else:
        given, count = (), as_number(knots or _USUAL_KNOTS) or 0
    if count not in range(FEWEST_KNOTS, MOST_KNOTS + 1):
        raise _unreadable(text, f"a spline has from {FEWEST_KNOTS} to {MOST_KNOTS} knots")
    return Variable(formula, knot_count=int(count), knots=given)


def _split(text: str, sign: str) -> list[str]:
    """At each sign outside brackets and quotes."""
    cuts, depth = [-1], 0
    for token in re.finditer(rf"{QUOTED}|.", text):
        depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
        if depth > _MOST_BRACKETS:
            raise _unreadable(text, "they have too many brackets")
        if token[0] == sign and not depth:
            cuts.append(token.start())
    return [text[start + 1 : end] for start, end in pairwise([*cuts, len(text)])]


def _is_comparison(text: str) -> bool:
    try:
        return is_condition(parse_expression(text))
    except WardsumError:
        return False


def _is_plain(formula: Expression) -> bool:
    is_function = isinstance(formula, Operation) and formula.operator in FUNCTIONS
    return is_function or isinstance(formula, Read)


def _distinct(effects: list[Effect]) -> list[Effect]:
    found: dict[frozenset[Variable], Effect] = {}
    for effect in effects:
        found.setdefault(frozenset(effect), effect)
    return list(found.values())


def _unreadable(text: str, reason: str) -> WardsumError:
    place = f" {listed([text])}" if text else ""
    return WardsumError(f"Cannot read the terms{place}: {reason}.", _REMEDY)
