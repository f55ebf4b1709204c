"""Where a function, class or module comes from: an installed package, or the researcher's text."""

import __future__

import ast
import dis
import inspect
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from wardsum.study.code.importing import LOADED

Namespace = dict[str, Any]
Node = ast.FunctionDef | ast.ClassDef | ast.Lambda

_INSTALLED = [Path(__file__).parents[2], Path(sysconfig.get_path("stdlib"))]
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_WITH_OPERANDS = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hascompare}
_WITH_OPERANDS.add(dis.opmap["BINARY_OP"])


@lru_cache(maxsize=1024)
def _is_installed_file(file: str) -> bool:
    in_packages = bool({"site-packages", "dist-packages"} & set(Path(file).parts))
    return in_packages or any(Path(file).is_relative_to(folder) for folder in _INSTALLED)


def is_installed(module: ModuleType) -> bool:
    if is_script(vars(module)):
        return False
    file = vars(module).get("__file__")
    return all(map(_is_installed_file, [file] if file else vars(module).get("__path__", [])))


def is_own_package(name: str) -> bool:
    """Whether `import name` would find one of the researcher's files. It imports nothing."""
    if name in sys.modules:
        return not is_installed(sys.modules[name]) and not is_script(vars(sys.modules[name]))
    spec = find_spec(name)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return not all(map(_is_installed_file, places))


def assigned_names(namespace: Namespace) -> set[str]:
    """The names that a module's own text assigns, and does not merely import."""
    try:
        table = symtable.symtable(_source(namespace.get("__file__") or ""), "", "exec")
    except SyntaxError:
        return set()
    return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()}


def is_script(namespace: Namespace) -> bool:
    """Whether this is a script's or a notebook's, which no other file can import."""
    name = namespace.get("__name__", "")
    importable = name in sys.modules and all(map(str.isidentifier, name.split(".")))
    return not importable or name == "__main__" or name.startswith(LOADED)


def is_own(value: object) -> bool:
    """Whether the researcher wrote this function or class."""
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
        installed = _is_installed_file(file) or file.startswith("<frozen")
        return not installed or is_script(value.__globals__)
    if not isinstance(value, type):
        return False
    module = sys.modules.get(value.__module__)
    return module is None or not is_installed(module)


def public_home(value: object) -> str | None:
    """The shortest installed module from which a function or class can be imported."""
    if not callable(value):
        return None
    parts = str(getattr(value, "__module__", "")).split(".")
    for path in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        module = sys.modules.get(path)
        name = str(getattr(value, "__name__", ""))
        if module and is_installed(module) and getattr(module, name, None) is value:
            return path
    return None


def closure_of(function: FunctionType) -> Namespace:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    found.pop("__class__", None)
    return found


@dataclass(frozen=True)
class Definition:
    """A `def`, `class` or `lambda` in a file or cell, with the live functions made from it."""

    source: str
    node: Node
    namespace: Namespace
    functions: list[FunctionType]

    @cached_property
    def scope(self) -> Namespace:
        """The names that it can see."""
        enclosed = (item for function in self.functions for item in closure_of(function).items())
        return self.namespace | dict(enclosed)

    @property
    def has_lazy_annotations(self) -> bool:
        return self.namespace.get("annotations") is __future__.annotations

    @property
    def text(self) -> str:
        if isinstance(self.node, ast.Lambda):
            return ast.unparse(self.node)
        lines = self.source.split("\n")[_first_line(self.node) - 1 : self.node.end_lineno]
        text = textwrap.dedent("\n".join(lines))
        # Dedenting fails on, or alters, a string of several lines.
        intact = not text[0].isspace() and _meaning(ast.parse(text).body[0]) == _meaning(self.node)
        return text if intact else ast.unparse(self.node)

    @property
    def is_current(self) -> bool:
        """False if the file was edited after this process ran it."""
        flags = _LAZY_ANNOTATIONS * self.has_lazy_annotations
        written = _compiled(self.source, flags)
        return all(
            any(_operands(code) == _operands(function.__code__) for code in written)
            for function in self.functions
            # An import hook, such as pytest's for `assert`, adds names that no source can have.
            if not any(name.startswith("@") for name in _operands(function.__code__))
        )


def locate(value: object, scripts: Iterable[Namespace] = ()) -> Definition | None:
    """A class without methods does not know its script, so it is sought in `scripts`."""
    if isinstance(value, type):
        return _locate_class(value, scripts) if is_own(value) else None
    for function in _wrapped(value):
        found = locate_function(function)
        made_by_decorators = found and getattr(found.node, "decorator_list", None)
        named = function.__globals__.get(function.__code__.co_name) is value
        if made_by_decorators and (named or inspect.unwrap(value) is function):  # type: ignore[arg-type]
            return found
    return locate_function(value) if isinstance(value, FunctionType) else None


def locate_function(function: FunctionType) -> Definition | None:
    if not is_own(function):
        return None
    code = function.__code__
    source = _source(code.co_filename)
    nodes = [
        node
        for node in _nodes(source)
        if getattr(node, "name", "<lambda>") == code.co_name
        and _first_line(node) == code.co_firstlineno
        and (not isinstance(node, ast.Lambda) or _spans(node.body, code))
    ]
    return Definition(source, nodes[-1], function.__globals__, [function]) if nodes else None


def _locate_class(kind: type, scripts: Iterable[Namespace]) -> Definition | None:
    methods = [
        function
        for member in vars(kind).values()
        for function in _wrapped(member)
        if function.__code__.co_qualname.startswith(f"{kind.__qualname__}.")
    ]
    for method in methods:
        source, line = _source(method.__code__.co_filename), method.__code__.co_firstlineno
        for node in _classes(source, kind):
            if node.lineno <= line <= (node.end_lineno or 0):
                return Definition(source, node, method.__globals__, methods)
    module = sys.modules.get(kind.__module__)
    for namespace in [vars(module)] if module else scripts:
        # IPython keeps the cells that it has run in `In`.
        cells = namespace.get("In", [])
        for source in [*reversed(cells), _source(namespace.get("__file__", ""))]:
            if nodes := _classes(source, kind):
                return Definition(source, nodes[-1], namespace, methods)
    return None


def _classes(source: str, kind: type) -> list[ast.ClassDef]:
    enclosing = [name for name in kind.__qualname__.split(".")[:-1] if name != "<locals>"]
    return [
        node
        for node, outer in _nodes(source).items()
        if isinstance(node, ast.ClassDef) and node.name == kind.__name__ and outer == enclosing
    ]


def _wrapped(value: object, depth: int = 0) -> Iterator[FunctionType]:
    """The researcher's functions in a value: itself, and those that a decorator put inside it."""
    if not (callable(value) or hasattr(type(value), "__get__")):
        return
    inside = [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
    if isinstance(value, FunctionType):
        if is_own(value):
            yield value
        inside += [item for item in closure_of(value).values() if isinstance(item, FunctionType)]
    for item in inside:
        if callable(item) and depth < 5:
            yield from _wrapped(item, depth + 1)


def _source(file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


@lru_cache(maxsize=64)
def _nodes(source: str) -> dict[Node, list[str]]:
    """Every definition in order, with the names of those around it."""

    def walk(parent: ast.AST, outer: list[str]) -> Iterator[tuple[Node, list[str]]]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, Node):
                yield node, outer
            named = isinstance(node, ast.FunctionDef | ast.ClassDef)
            yield from walk(node, [*outer, node.name] if named else outer)  # type: ignore[attr-defined]

    try:
        return dict(walk(ast.parse(source), []))
    except SyntaxError:
        return {}


def _first_line(node: Node) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _spans(body: ast.expr, code: CodeType) -> bool:
    """Tells the lambdas on one line apart."""
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line or 0, column or 0) and (last_line or 0, last_column) <= end
        for line, last_line, column, last_column in code.co_positions()
        if last_column
    )


def _meaning(node: ast.AST) -> list[object]:
    """Its text constants, apart from docstrings."""
    docstrings = {part.value for part in ast.walk(node) if isinstance(part, ast.Expr)}
    return [p.value for p in ast.walk(node) if isinstance(p, ast.Constant) and p not in docstrings]


@lru_cache(maxsize=16)
def _compiled(source: str, flags: int) -> list[CodeType]:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    found = [compile(source, "", "exec", flags, dont_inherit=True)]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


@lru_cache(maxsize=4096)
def _operands(code: CodeType) -> list[str]:
    """Its names, constants and operators in order. Opcodes depend on what else was compiled."""
    found = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            found += _operands(step.argval)
        elif isinstance(step.argval, frozenset):
            found += sorted(map(repr, step.argval))
        elif step.opcode in _WITH_OPERANDS:
            found.append(str(step.argval))
    return found
