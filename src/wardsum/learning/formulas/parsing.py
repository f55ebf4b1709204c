"""From a formula's text to its tree. Python's own parser finds the structure; nothing is run."""

import ast
import math
import re
from collections.abc import Collection

from wardsum.data.schema import find_name, listed
from wardsum.data.schema.condition import MAX_CHARACTERS, Comparison
from wardsum.errors import WardsumError
from wardsum.learning.formulas.expression import (
    FUNCTIONS,
    WORD,
    Constant,
    Expression,
    Operation,
    Read,
    is_condition,
)
from wardsum.record import explained

QUOTED = r"""'[^']*'|"[^"]*"|`[^`]+`"""
_MOST_TOKENS = 200
_TOKEN = re.compile(
    rf"(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|{QUOTED}|{WORD}|\*\*|[<>=!]=|\S"
)
_KEYWORDS = "and", "or", "not", "in", "is", "if", "else"
_SIGNS = {sign: sign for sign in (*"+-*/()[],<>", "**", "<=", ">=", "==", "!=", *_KEYWORDS)}
_SIGNS |= {"=": "==", "^": "**"}
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.And: "and",
    ast.Or: "or",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "in",
    ast.NotIn: "not in",
    ast.Is: "is missing",
    ast.IsNot: "is not missing",
}
_REMEDY = (
    "Write it like: weight / (height / 100) ** 2, or: died == 1 and `days in ward` <= 30. "
    f"The functions are {', '.join(FUNCTIONS)}."
)


def parse_expression(text: str, names: Collection[str] = ()) -> Expression:
    """A column is spelled as in `names` where it differs only in case or spacing."""
    with explained(f"The formula {listed([text])}", _REMEDY):
        return _Parser(text, names).whole()


class _Parser:
    def __init__(self, text: str, names: Collection[str]) -> None:
        self.text, self.names = text, names
        # Names and quoted text reach Python's parser only as `_0`, `_1` and so on.
        self.words: dict[str, str] = {}
        self.levels: list[str] = []

    def whole(self) -> Expression:
        tokens = list(_TOKEN.finditer(self.text[:MAX_CHARACTERS]))
        if len(self.text) > MAX_CHARACTERS or len(tokens) > _MOST_TOKENS:
            raise self.unreadable("it is too long; split it into several derived columns")
        try:
            tree = ast.parse(" ".join(map(self.spelled, tokens)), mode="eval").body
        except SyntaxError:
            raise self.unreadable("a sign, name or bracket is missing or out of place") from None
        return self.level(tree) if self.gives_text(tree) else self.value(tree)

    def spelled(self, token: re.Match[str]) -> str:
        text = token[0]
        if token["number"]:
            if not math.isfinite(float(text)):
                raise self.unreadable(f"{text} is too large")
            return repr(float(text))
        if text.lower() in _SIGNS:
            return _SIGNS[text.lower()]
        if not re.fullmatch(f"{QUOTED}|{WORD}", text):
            raise self.unreadable(f"{listed([text])} has no meaning in it")
        self.words[name := f"_{len(self.words)}"] = text
        return name

    def value(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(float(number)):
                return Constant(number)
            case ast.Name(name) if self.quoted(node) is None:
                column = self.words[name].strip("`")
                return Read(find_name(column, self.names) or column)
            case ast.UnaryOp(ast.USub(), ast.Constant(float(number))):
                return Constant(-number)
            case ast.UnaryOp(ast.USub(), part):
                return Operation("negative", (self.value(part),))
            case ast.UnaryOp(ast.Not(), part):
                return Operation("not", (self.condition(part),))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return Operation(_OPERATORS[type(sign)], (self.value(left), self.value(right)))
            case ast.BoolOp(sign, parts):
                return _joined(_OPERATORS[type(sign)], [*map(self.condition, parts)])
            case ast.Compare(first, signs, others):
                pairs = zip([first, *others], signs, others, strict=False)
                return _joined("and", [self.comparison(*pair) for pair in pairs])
            case ast.IfExp(test, yes, no):
                return Operation("if", (self.condition(test), self.value(yes), self.value(no)))
            case ast.Call(ast.Name(name), parts, []):
                return self.call(self.words[name], parts)
        raise self.unreadable("it has text or a list where a number belongs")

    def call(self, name: str, parts: list[ast.expr]) -> Expression:
        if name not in FUNCTIONS:
            raise self.unreadable(f"there is no function {listed([name])}")
        if len(parts) != FUNCTIONS[name].nin:
            raise self.unreadable(f"{name} has the wrong number of arguments")
        return Operation(name, tuple(map(self.value, parts)))

    def condition(self, node: ast.expr) -> Expression:
        if not is_condition(found := self.value(node)):
            raise self.unreadable("`and`, `or`, `not` and `if` take comparisons, such as died == 1")
        return found

    def comparison(self, left: ast.expr, sign: ast.cmpop, right: ast.expr) -> Expression:
        operator, subject = _OPERATORS[type(sign)], self.value(left)
        is_list = operator in ("in", "not in")
        given = right.elts if is_list and isinstance(right, ast.Tuple | ast.List) else [right]
        values = [self.literal(node) for node in given]
        if "missing" in operator:
            if not (isinstance(right, ast.Name) and self.words[right.id].lower() == "missing"):
                raise self.unreadable("`is` must be followed by `missing` or `not missing`")
            values = []
        if isinstance(subject, Read) and None not in values:
            fields = {"column": subject.column, "operator": operator, "values": values}
            return Comparison.model_validate(fields)
        if is_list or "missing" in operator:
            raise self.unreadable(f"`{operator}` takes a column, and only numbers or quoted text")
        return Operation(operator, (subject, self.value(right)))

    def literal(self, node: ast.expr) -> float | str | None:
        if (text := self.quoted(node)) is not None:
            return text
        found = self.value(node)
        return found.value if isinstance(found, Constant) else None

    def quoted(self, node: ast.expr) -> str | None:
        word = self.words[node.id] if isinstance(node, ast.Name) else " "
        return word[1:-1] if word[0] in "'\"" else None

    def gives_text(self, node: ast.expr) -> bool:
        if isinstance(node, ast.IfExp):
            return self.gives_text(node.body) and self.gives_text(node.orelse)
        return self.quoted(node) is not None

    def level(self, node: ast.expr) -> Expression:
        if isinstance(node, ast.IfExp):
            parts = self.condition(node.test), self.level(node.body), self.level(node.orelse)
            return Operation("if", parts)
        level = self.quoted(node) or ""
        if level not in self.levels:
            self.levels.append(level)
        return Constant(float(self.levels.index(level)), level)

    def unreadable(self, reason: str) -> WardsumError:
        return WardsumError(f"Cannot read the formula {listed([self.text])}: {reason}.", _REMEDY)


def _joined(operator: str, parts: list[Expression]) -> Expression:
    *earlier, last = parts
    return Operation(operator, (_joined(operator, earlier), last)) if earlier else last
