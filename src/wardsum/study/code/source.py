"""A study's code as text: what the owner reads, and what the sandbox runs."""

import ast
from typing import Annotated, Self

from pydantic import Field, model_validator

from wardsum.record import Record

MAX_CHARACTERS = 1 << 20
MAX_FILES = 200

_PATH_BYTES = 200
_NAME = r"[^\W\d]\w{0,99}"
_Entry = Annotated[str, Field(pattern=rf"^{_NAME}$")]
_Path = Annotated[str, Field(pattern=rf"^({_NAME}/)*{_NAME}\.py$")]


class Code(Record):
    """The main file, the names in it of the model's factory and of the training function, and
    the files that it imports."""

    source: str = Field(max_length=MAX_CHARACTERS)
    model: _Entry
    train: _Entry
    files: dict[_Path, str] = Field(default_factory=dict, max_length=MAX_FILES)

    @model_validator(mode="after")
    def _is_one_tree(self) -> Self:
        if sum(map(len, self.listing.values())) > MAX_CHARACTERS:
            raise ValueError(f"the files hold over {MAX_CHARACTERS:,} characters")
        if any(len(path.encode()) > _PATH_BYTES for path in self.files):
            raise ValueError(f"a file's path takes over {_PATH_BYTES} bytes")
        if len({module_of(path).casefold() for path in self.files}) < len(self.files):
            raise ValueError("two files are the same module")
        return self

    @property
    def main(self) -> str:
        """The main file's name."""
        name = "main.py"
        while name in map(str.casefold, self.files):
            name = f"_{name}"
        return name

    @property
    def listing(self) -> dict[str, str]:
        """Every file's text by its path, the main one first."""
        return {self.main: self.source, **self.files}

    @property
    def imports(self) -> list[str]:
        """The modules that it expects a site to have."""
        own = {module_of(path).partition(".")[0] for path in self.files}
        named = (name for text in self.listing.values() for name in imported_modules(text))
        return list(dict.fromkeys(name for name in named if name.partition(".")[0] not in own))


def module_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imported_modules(source: str) -> list[str]:
    """Every module that the source names in full. Reading it runs none of it."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return list(dict.fromkeys(modules))
