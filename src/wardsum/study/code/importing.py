"""Running a study's files as modules, from their text and apart from the process's own."""

import builtins
import contextlib
import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from wardsum.study.code.source import Code, module_of

MAIN = ""
LOADED = "submitted_study"


def load_libraries(code: Code) -> None:
    """Before any seed is set, since some draw random numbers as they load."""
    for name in code.imports:
        with contextlib.suppress(Exception):  # The code meets the same error, if it asks.
            import_module(name)


class Program:
    """One fresh run of a study's files. They import one another before anything installed."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.modules: dict[str, ModuleType] = {}
        self._paths = {MAIN: code.main} | {module_of(path): path for path in code.files}
        self._builtins = vars(builtins) | {"__import__": self._import}
        self.main = self.module(MAIN)
        for name in self._paths:
            self.module(name)

    def module(self, name: str) -> ModuleType:
        if name not in self._paths:
            raise ModuleNotFoundError(f"The study has no module {name!r}", name=name)
        package, _, last = name.rpartition(".")
        parent = self.module(package) if package else None
        if name not in self.modules:
            self._run(name)
            if parent:
                setattr(parent, last, self.modules[name])
        return self.modules[name]

    def _run(self, name: str) -> None:
        path = self._paths[name]
        text, file = self.code.listing[path], f"<study>/{path}"
        # Tracebacks can then quote the lines.
        linecache.cache[file] = (len(text), None, [f"{line}\n" for line in text.split("\n")], file)
        module = ModuleType(f"{LOADED}.{name}".rstrip("."))
        module.__package__ = path.rpartition("/")[0].replace("/", ".")
        vars(module)["__builtins__"] = self._builtins
        # dataclasses and pydantic look a class's module up there.
        self.modules[name] = sys.modules[module.__name__] = module
        exec(compile(text, file, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level:
            name = resolve_name("." * level + name, (globals or {}).get("__package__"))
        top = name.partition(".")[0]
        if top not in self._paths:
            return __import__(name, fromlist=fromlist)
        module = self.module(name)
        for member in fromlist or ():
            if not hasattr(module, member) and f"{name}.{member}" in self._paths:
                self.module(f"{name}.{member}")
        return module if fromlist else self.module(top)
