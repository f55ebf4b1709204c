"""The instructions for one run in the sandbox."""

import ast
from typing import Literal

from wardsum.privacy.graph.spec import Graph
from wardsum.record import Record
from wardsum.study.manifest import Code


class Job(Record):
    """It travels beside the parts "weights", "rows" and, for training, "frame"."""

    action: Literal["train", "pretrain", "predict", "gradient"]
    code: Code | None = None
    graph: Graph | None = None
    input_shape: tuple[int, ...]
    classes: tuple[str, ...]
    dataset: str = ""
    site: str = ""
    tensors: tuple[str, ...] = ()
    layer: int = 0
    round: int = 1
    rounds: int = 1
    seed: int | None = None
    proximal: float = 0
    clip: float = 1
    unit: int = 1


def imported_modules(code: Code) -> list[str]:
    """Every module that the source names. Reading it runs none of it."""
    try:
        nodes = list(ast.walk(ast.parse(code.source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return list(dict.fromkeys(modules))
