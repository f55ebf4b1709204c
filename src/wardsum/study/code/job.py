"""The instructions for one run in the sandbox."""

import ast
from typing import Literal, Self

from wardsum.learning.outcomes.registry import AnyOutcome
from wardsum.privacy.graph.spec import Graph
from wardsum.record import Record
from wardsum.study.code.source import Code
from wardsum.study.manifest import Manifest


class Job(Record):
    """It travels beside the parts "weights", "rows" and, for training, "frame"."""

    action: Literal["train", "pretrain", "predict", "gradient", "script"]
    code: Code | None = None
    graph: Graph | None = None
    script: str = ""
    input_shape: tuple[int, ...] = ()
    outcome: AnyOutcome | None = None
    dataset: str = ""
    site: str = ""
    tensors: tuple[str, ...] = ()
    layer: int = 0
    round: int = 1
    rounds: int = 1
    seed: int | None = None
    proximal: float = 0
    gpu: bool = False
    clip: float = 1
    unit: int = 1

    @classmethod
    def of(cls, manifest: Manifest, action: str, **fields: object) -> Self:
        """Submitted code is left out wherever the traced graph can do the work."""
        model = manifest.model
        assert model
        traced = action in ("gradient", "predict") and model.graph
        return cls.model_validate(
            {
                "action": action,
                **({"graph": model.graph} if traced else {"code": model.code}),
                "input_shape": manifest.task.input_shape,
                "outcome": manifest.task.outcome,
                # A shard has no files, so Syft cannot offer it its rows.
                "dataset": "" if manifest.privacy else manifest.dataset,
                **fields,
            }
        )


def imported_modules(source: str) -> list[str]:
    """Every module that the source names. Reading it runs none of it."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return list(dict.fromkeys(modules))
