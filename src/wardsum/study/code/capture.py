"""From a researcher's functions to one module of source that an owner can read.

Only what the functions reach is taken, from a file or a notebook alike, so the rest of the
researcher's script is neither shown nor run.
"""

import ast
import builtins
import inspect
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from wardsum.errors import WardsumError
from wardsum.study.code.source import Code

_INSTALLED = [Path(__file__).parents[2], Path(sysconfig.get_path("stdlib"))]
_Definition = ast.FunctionDef | ast.ClassDef | ast.Lambda


def capture(model: Callable[..., Any], train: Callable[..., Any]) -> Code:
    module = _Module()
    names = module.entry(model, "build_model"), module.entry(train, "train_model")
    imports = "\n".join(sorted(module.imports, key=lambda line: (line.startswith("from"), line)))
    source = "\n\n\n".join(filter(None, [imports, *module.statements])) + "\n"
    return Code(source=source, model=names[0], train=names[1])


class _Module:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.statements: list[str] = []
        self._bound: dict[str, object] = {}

    def entry(self, value: object, fallback: str) -> str:
        name = str(getattr(value, "__name__", ""))
        name = name if name.isidentifier() else fallback
        self._bind(name, value)
        return name

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise WardsumError(f"The code uses {name!r} for two things.", "Rename one of them.")
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._import_module(name, value)
        elif (literal := _literal(value)) is not None:
            self.statements.append(f"{name} = {literal}")
        elif home := _public_home(value):
            alias = "" if name == value.__name__ else f" as {name}"
            self.imports.add(f"from {home} import {value.__name__}{alias}")
        elif isinstance(value, partial):
            self._bind_partial(name, value)
        elif inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
            self._bind_definition(name, value)
        else:
            raise WardsumError(
                f"The code uses {name!r}, a {type(value).__name__}, which cannot travel as source.",
                "Create it inside the function. Plain numbers, text, lists and dicts may stay out.",
            )

    def _import_module(self, name: str, module: ModuleType) -> None:
        if not _is_installed(module):
            raise WardsumError(
                f"The code uses your module {module.__name__!r}, which sites do not have.",
                f"Import what it needs by name: `from {module.__name__} import ...`.",
            )
        self.imports.add(f"import {module.__name__}" + f" as {name}" * (name != module.__name__))

    def _bind_partial(self, name: str, value: partial[Any]) -> None:
        def spelled(argument: object, fallback: str) -> str:
            return _literal(argument) or self.entry(argument, f"{name}_{fallback}")

        arguments = [spelled(a, str(i)) for i, a in enumerate([value.func, *value.args])]
        arguments += [f"{key}={spelled(a, key)}" for key, a in value.keywords.items()]
        self._bind("partial", partial)
        self.statements.append(f"{name} = partial({', '.join(arguments)})")

    def _bind_definition(self, name: str, value: Any) -> None:
        file_source, node, scope = _locate(value)
        if isinstance(node, ast.Lambda):
            text = f"{name} = {ast.unparse(node)}"
        else:
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            text = textwrap.dedent("\n".join(file_source.split("\n")[first - 1 : node.end_lineno]))
            if text[0].isspace():  # A string inside it is indented less than the definition.
                text = ast.unparse(node)
            if node.name != name:
                self._bind(node.name, value)
                self.statements.append(f"{name} = {node.name}")
                return
        for used in dict.fromkeys(_global_names(symtable.symtable(text, "study.py", "exec"))):
            if used != name and used in scope and not used.startswith("__"):
                self._bind(used, scope[used])
            elif used != name and not hasattr(builtins, used):
                raise WardsumError(
                    f"{name} uses {used!r}, which is not defined beside it.",
                    "Define or import it at the top level of the file or notebook.",
                )
        self._import_submodules(node, scope)
        self.statements.append(text)

    def _import_submodules(self, node: ast.AST, scope: Mapping[str, Any]) -> None:
        """`import sklearn` alone would not bring `sklearn.svm`."""
        for attribute in ast.walk(node):
            if isinstance(attribute, ast.Attribute):
                root, _, rest = (path := ast.unparse(attribute)).partition(".")
                if rest and path in sys.modules and scope.get(root) is sys.modules.get(root):
                    self.imports.add(f"import {path}")


def _literal(value: object) -> str | None:
    if type(value) not in (bool, int, float, str, bytes, tuple, list, dict, set, type(None)):
        return None
    try:
        return repr(value) if ast.literal_eval(repr(value)) == value else None
    except (ValueError, SyntaxError):
        return None


def _is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if module.__name__ == "__main__" or file is None:
        return module.__name__ != "__main__"
    in_packages = bool({"site-packages", "dist-packages"} & set(Path(file).parts))
    return in_packages or any(Path(file).is_relative_to(folder) for folder in _INSTALLED)


def _public_home(value: Any) -> str | None:
    """The shortest installed module from which a function or class can be imported."""
    parts = str(getattr(value, "__module__", "")).split(".")
    for path in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        module = sys.modules.get(path)
        name = str(getattr(value, "__name__", ""))
        if module and _is_installed(module) and getattr(module, name, None) is value:
            return path
    return None


def _locate(value: Any) -> tuple[str, _Definition, dict[str, Any]]:
    """The source file or cell, the definition in it, and the names that it can see."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    unwrapped = [inspect.unwrap(member) for member in members if callable(member)]
    # A class does not know its cell, but its methods do.
    functions = [function for function in unwrapped if isinstance(function, FunctionType)]
    places = [(f.__code__.co_filename, f.__code__.co_firstlineno, f) for f in functions]
    for file, line, function in places:
        linecache.checkcache(file)
        source = "".join(linecache.getlines(file, function.__globals__))
        found = [
            node
            for node in ast.walk(ast.parse(source))
            if isinstance(node, _Definition)
            and getattr(node, "name", "<lambda>") == value.__name__
            and _first_line(node) <= line <= (node.end_lineno or 0)
        ]
        if len(found) == 1:
            scope = dict(function.__globals__)
            for method in functions:
                cells = zip(method.__code__.co_freevars, method.__closure__ or (), strict=True)
                scope |= {free: cell.cell_contents for free, cell in cells}
            return source, found[0], scope
    raise WardsumError(
        f"Cannot find the source of {value.__name__}.",
        "Define it with `def`, or as a class with a method, in a file or a notebook cell.",
    )


def _first_line(node: _Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)
