"""Following a researcher's functions to all that they reach, and drafting it file by file."""

import ast
import builtins
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from wardsum.study.code.contents import fingerprint
from wardsum.study.code.draft import Draft, Statement
from wardsum.study.code.importing import MAIN
from wardsum.study.code.origins import (
    Definition,
    Namespace,
    assigned_names,
    is_installed,
    is_own,
    is_own_package,
    is_script,
    locate,
    public_home,
)
from wardsum.study.code.reach import Reach, annotation_names, dotted_names, shadowed_in_class
from wardsum.study.code.spelling import Speller, UnspellableError, is_named, made_by_call

_LAZY_ANNOTATIONS = "from __future__ import annotations"


class _InMainFileError(Exception):
    """Another file cannot import this, so the main file sets it there afterwards."""


class Gatherer:
    def __init__(self) -> None:
        self.main = Draft(MAIN, {})
        self.drafts = {MAIN: self.main}
        self.problems: list[str] = []
        self.installed: list[object] = []
        self._scripts: list[Namespace] = []
        self._homes: dict[int, tuple[Draft, str]] = {}

    def entry(self, value: object, fallback: str) -> str:
        """Put the model's factory or the training function in the main file."""
        wish = str(getattr(value, "__name__", ""))
        if found := locate(value, self._scripts):
            self._draft_of(found.namespace)
        name = self.main.name_for(value, wish if wish.isidentifier() else fallback)
        self._bind(self.main, name, value)
        return name

    def name_of(self, draft: Draft, value: Any) -> str:
        wish = str(getattr(value, "__name__", "")).rpartition(".")[2]
        if vars(builtins).get(wish) is value:
            return wish
        if draft is not self.main and not isinstance(value, ModuleType) and not public_home(value):
            found = locate(value, self._scripts)
            if found and is_script(found.namespace):
                raise _InMainFileError
        name = draft.name_for(value, wish if wish.isidentifier() else "function")
        self._bind(draft, name, value)
        return name

    def _draft_of(self, namespace: Namespace) -> Draft:
        if is_script(namespace):
            if not any(namespace is script for script in self._scripts):
                self._scripts.append(namespace)
                self.main.namespace = namespace | self.main.namespace
            return self.main
        module = namespace["__name__"]
        if (package := module.rpartition(".")[0]) in sys.modules:
            self._draft_of(vars(sys.modules[package]))
        elif package:
            self.drafts.setdefault(package, Draft(package, {"__path__": []}))
        return self.drafts.setdefault(module, Draft(module, namespace))

    def _bind(self, draft: Draft, name: str, value: Any) -> None:
        if name in draft.bound:
            held = draft.bound[name]
            if held is not value and (is_named(value) or fingerprint(held) != fingerprint(value)):
                self.problems.append(
                    f"The code uses {name!r} for two things. Rename one of them, "
                    "or in a notebook run again the cells that use the older one."
                )
            return
        draft.bound[name] = value
        try:
            if isinstance(value, ModuleType):
                self._import_module(draft, name, value)
            elif home := public_home(value):
                self.installed.append(value)
                draft.imports.add(_import_line(home, value.__name__, name))
            elif is_named(value):
                self._bind_definition(draft, name, value)
            else:
                self._bind_value(draft, name, value)
        except _InMainFileError:
            draft.statements[name] = Statement(_stand_in(name, value) or f"{name} = None")
        except UnspellableError as error:
            self.problems.append(cannot_travel(name, error))

    def _import_module(self, draft: Draft, name: str, module: ModuleType) -> None:
        if not is_installed(module):
            if is_script(vars(module)):
                raise UnspellableError("the script itself")
            self._draft_of(vars(module))
        package, _, last = module.__name__.rpartition(".")
        if package and getattr(sys.modules.get(package), last, None) is module:
            draft.imports.add(_import_line(package, last, name))
        else:
            draft.imports.add(f"import {module.__name__}" + _alias(module.__name__, name))

    def _refer(self, draft: Draft, name: str, home: Draft, original: str) -> None:
        """Make `name` mean what `original` means in `home`."""
        if home is draft:
            if name != original:
                draft.statements[name] = Statement(f"{name} = {original}", (original,))
        elif home is self.main:
            raise _InMainFileError
        else:
            draft.imports.add(_import_line(home.module, original, name))

    def _bind_value(self, draft: Draft, name: str, value: object) -> None:
        """An object that several files share is made once, in the file that assigns it."""
        if not isinstance(value, int | float | str | bytes | tuple | None):
            home, original = self._homes.get(id(value)) or self._owner(value) or (draft, name)
            if home is not self.main or draft is self.main:
                self._homes[id(value)] = home, original
                if (home.module, original) != (draft.module, name):
                    self._bind(home, original, value)
                    self._refer(draft, name, home, original)
                    return
        needs: list[str] = []

        def name_of(other: object) -> str:
            needs.append(self.name_of(draft, other))
            return needs[-1]

        text = f"{name} = {Speller(name_of)(value)}"
        draft.statements[name] = Statement(text, tuple(needs), stand_in=_stand_in(name, value))

    def _owner(self, value: object) -> tuple[Draft, str] | None:
        for namespace in _own_namespaces():
            for name, held in namespace.items():
                if held is value and name in assigned_names(namespace):
                    return self._draft_of(namespace), name
        return None

    def _bind_definition(self, draft: Draft, name: str, value: Any) -> None:
        if id(value) in self._homes:
            return self._refer(draft, name, *self._homes[id(value)])
        found = locate(value, self._scripts)
        if not found:
            spell = Speller(partial(self.name_of, draft))
            if text := isinstance(value, type) and is_own(value) and made_by_call(value, spell):
                self._homes[id(value)] = draft, name
                draft.statements[name] = Statement(f"{name} = {text}")
            else:
                self.problems.append(
                    f"The source of {name!r} cannot be found. Define it with `def` or `class` in "
                    "a file or a notebook cell, apply any decorator with `@`, and import the file "
                    "again if you have edited it."
                )
            return None
        home = self._draft_of(found.namespace)
        wish = getattr(found.node, "name", name)
        keeps_name = home.bound.get(wish, found.scope.get(wish, value)) is value
        if keeps_name or isinstance(value, type):
            original = wish
        else:
            original = name if home is draft else home.name_for(value, wish)
        if home.bound.setdefault(original, value) is not value:
            return self._bind(home, original, value)
        self._homes[id(value)] = home, original
        self._define(home, original, found)
        return self._refer(draft, name, home, original)

    def _define(self, draft: Draft, name: str, found: Definition) -> None:
        if not found.is_current:
            self.problems.append(
                f"The file that defines {name!r} has changed since this process ran it. "
                "Reload it, or start again."
            )
        if isinstance(found.node, ast.Lambda):
            text = f"{name} = {found.text}"
        else:
            text = re.sub(rf"(?m)^def {found.node.name}\b", f"def {name}", found.text, count=1)
        if found.has_lazy_annotations:
            draft.imports.add(_LAZY_ANNOTATIONS)
        try:
            reach = Reach.of(f"{_LAZY_ANNOTATIONS}\n" * found.has_lazy_annotations + text)
        except SyntaxError:
            self.problems.append(
                f"{name} changes a variable of the function around it, and each round starts "
                "afresh. Keep the value in round.state."
            )
            return
        optional = [*annotation_names(found.node), *shadowed_in_class(found.node)]
        needs = [*reach.at_once, *(used for used in optional if used in found.scope)]
        draft.statements[name] = Statement(text, tuple(needs), tuple(reach.later))
        names = [used for used in [*needs, *reach.later] if not re.fullmatch("__.*__", used)]
        for used in names:
            if used in found.scope:
                self._bind(draft, used, found.scope[used])
            elif used not in (name, *reach.assigned) and not hasattr(builtins, used):
                self.problems.append(
                    f"{name} uses {used!r}, which is not defined beside it. "
                    "Define or import it at the top level of the file or notebook."
                )
        roots = {used: found.scope.get(used) for used in names} | dict(self._inner_imports(found))
        for root, *attributes in dotted_names(found.node):
            if isinstance(module := roots.get(root), ModuleType):
                self._follow(draft, module, attributes)
        self.problems += _environment_problems(name, found.node)

    def _inner_imports(self, found: Definition) -> Iterator[tuple[str, object]]:
        """Gather what `import` statements inside a definition take from the researcher's files."""
        for node in ast.walk(found.node):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    if module := self._own_module(alias.name):
                        top = alias.name.partition(".")[0]
                        yield alias.asname or top, module if alias.asname else sys.modules[top]
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                path = importlib.util.resolve_name(relative, found.namespace.get("__package__"))
                if module := self._own_module(path):
                    for alias in node.names:
                        if alias.name in vars(module):
                            member = vars(module)[alias.name]
                            self._bind(self._draft_of(vars(module)), alias.name, member)
                        else:
                            member = self._own_module(f"{path}.{alias.name}")
                        yield alias.asname or alias.name, member

    def _own_module(self, name: str) -> ModuleType | None:
        if not is_own_package(name.partition(".")[0]):
            return None
        try:
            module = importlib.import_module(name)
        except Exception as error:
            self.problems.append(f"Importing {name} fails: {type(error).__name__}: {error}")
            return None
        self._draft_of(vars(module))
        return module

    def _follow(self, draft: Draft, module: ModuleType, attributes: list[str]) -> None:
        """Gather what `module.a.b` takes. A module that is used whole is sent whole."""
        if is_script(vars(module)) and not is_installed(module):
            return
        if not attributes:
            if not is_installed(module):
                for name, member in list(vars(module).items()):
                    if not name.startswith("__"):
                        self._bind(self._draft_of(vars(module)), name, member)
            return
        name, *rest = attributes
        if name.startswith("__") or not hasattr(module, name):
            return
        member, path = getattr(module, name), f"{module.__name__}.{name}"
        if is_installed(module):
            self.installed.append(member)
        elif sys.modules.get(path) is member:
            self._draft_of(vars(member))
        else:
            self._bind(self._draft_of(vars(module)), name, member)
        if isinstance(member, ModuleType):
            # `import sklearn` alone would not bring `sklearn.svm`.
            if member.__name__ == path:
                self._import_submodule(draft, path)
            self._follow(draft, member, rest)

    def _import_submodule(self, draft: Draft, path: str) -> None:
        top = path.partition(".")[0]
        if draft.bound.get(top, sys.modules[top]) is sys.modules[top]:
            draft.imports.add(f"import {path}")
        else:
            self.name_of(draft, sys.modules[path])


def cannot_travel(name: str, error: UnspellableError) -> str:
    return (
        f"{name} is or holds {error}, which cannot be written as source. Make it inside the "
        "function; give large tensors as the model's buffers, with starting_weights."
    )


def _environment_problems(name: str, node: ast.AST) -> list[str]:
    read = re.findall(r"\b(?:environ\[|environ\.get\(|getenv\()'(\w+)'", ast.unparse(node))
    return [
        f"{name} reads ${variable}, which is set here and not at a site. Read it into a global."
        for variable in read
        if variable in os.environ
    ]


def _own_namespaces() -> list[Namespace]:
    modules = [m for m in list(sys.modules.values()) if type(m) is ModuleType]
    return [vars(m) for m in modules if not is_installed(m) and not is_script(vars(m))]


def _stand_in(name: str, value: object) -> str:
    empty = {"dict": "{}", "list": "[]", "set": "set()"}.get(type(value).__name__)
    return f"{name} = {empty}" if empty else ""


def _import_line(module: str, original: str, name: str) -> str:
    return f"from {module} import {original}{_alias(original, name)}"


def _alias(original: str, name: str) -> str:
    return "" if name == original else f" as {name}"
