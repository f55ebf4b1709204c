"""Using a trained model with its code kept in the sandbox."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.errors import WardsumError
from wardsum.sandbox import Limits, Sandbox
from wardsum.study.trained import Run, TrainedModel

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.data.schema import Mapping as FileMapping
    from wardsum.data.table import Table

_SECONDS, _MEMORY_BYTES = 3600, 8 << 30


def predict(
    model: TrainedModel,
    source: "Path | str | Table",
    sandbox: Sandbox,
    mapping: "FileMapping | None",
) -> "pd.DataFrame":
    return model.predict(source, mapping, confined(sandbox))


def confined(sandbox: Sandbox) -> Run:
    def run(parts: Mapping[str, bytes], limit: int) -> bytes:
        outcome = sandbox.run(parts, Limits(_SECONDS, _MEMORY_BYTES, limit))
        if outcome.output is None:
            raise WardsumError(
                f"The model {outcome.failure}: {outcome.log[-2000:]}",
                "Tell the study's researcher.",
            )
        return outcome.output

    return run
