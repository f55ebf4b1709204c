"""A PySyft job on the researcher's disk: a file or a folder, and the dataset that it reads."""

import ast
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

from wardsum.errors import WardsumError
from wardsum.files import read_folder
from wardsum.study.terms import MAX_SCRIPT_CHARACTERS

NO_INSTALLING = (
    "A site installs nothing: a package's own set-up code would run unreviewed, and the sandbox "
    "has no network."
)
USE_INSTALLED = (
    "Leave the dependencies out. Every site has numpy, pandas, scipy, scikit-learn, torch and "
    "syft, and plain Python modules can go in the job's folder."
)

_RESOLVERS = {"resolve_dataset_file_path", "resolve_dataset_files_path"}
_LEFT_BY_RUNS = ("__pycache__", "outputs")


@dataclass(frozen=True)
class ScriptFiles:
    name: str
    entrypoint: str
    texts: dict[str, str]

    @classmethod
    def read(cls, source: Path | str, entrypoint: str | None = None) -> Self:
        """A folder starts at `entrypoint`, else at main.py or its only Python file, as in Syft."""
        source, texts = Path(source).expanduser(), {}
        for path, content in read_folder(source, MAX_SCRIPT_CHARACTERS, _LEFT_BY_RUNS).items():
            try:
                texts[path] = content.decode("utf-8-sig").replace("\r\n", "\n")
                if path.endswith(".py"):
                    compile(texts[path], path, "exec", dont_inherit=True)
            except (ValueError, SyntaxError) as error:
                raise WardsumError(
                    f"Cannot read {path}: {error}",
                    "Give Python files and other UTF-8 text, all of which an owner can review.",
                ) from None
        _refuse_dependencies(texts.get("pyproject.toml", ""))
        top = [path for path in texts if path.endswith(".py") and "/" not in path]
        usual = top[0] if len(top) == 1 else "main.py"
        start = PurePath(entrypoint or usual).as_posix()
        if start not in texts or not start.endswith(".py"):
            raise WardsumError(
                f"{source} has no Python file {start} to start from.",
                "Give a Python file, or a folder with main.py, or name its entry point.",
            )
        return cls(source.resolve().stem, start, texts)

    def dataset(self, offered: Collection[str]) -> str:
        """The one that it resolves; else the one that it names; else the only one on offer."""
        trees = [ast.parse(text) for path, text in self.texts.items() if path.endswith(".py")]
        nodes = [node for tree in trees for node in ast.walk(tree)]
        resolved = {name for node in nodes if (name := _resolved(node))}
        named = {node.value for node in nodes if isinstance(node, ast.Constant)}
        found = sorted(resolved or [name for name in offered if name in named] or offered)
        if len(found) == 1:
            return found[0]
        if resolved:
            raise WardsumError(
                f"A job reads one dataset, and this one reads {', '.join(found)}.",
                "Submit a job for each.",
            )
        raise WardsumError(
            "The code does not show which dataset it reads.",
            f"Name it. Published to you: {', '.join(offered) or 'nothing'}.",
        )

    def fields(self) -> dict[str, Any]:
        """Of a `Script`."""
        beside = {path: text for path, text in self.texts.items() if path != self.entrypoint}
        return {
            "source": self.texts[self.entrypoint],
            "entrypoint": self.entrypoint,
            "beside": beside,
        }


def _resolved(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)) if (
            called in _RESOLVERS
        ):
            named = [word.value for word in node.keywords if word.arg == "dataset_name"]
            match [*node.args, *named]:
                case [ast.Constant(value=str(name)), *_]:
                    return name
    return None


def _refuse_dependencies(pyproject: str) -> None:
    try:
        wanted = tomllib.loads(pyproject).get("project", {}).get("dependencies")
    except (ValueError, AttributeError) as error:
        raise WardsumError(f"Cannot read pyproject.toml: {error}", "Leave it out.") from None
    if wanted:
        raise WardsumError(f"pyproject.toml lists dependencies. {NO_INSTALLING}", USE_INSTALLED)
