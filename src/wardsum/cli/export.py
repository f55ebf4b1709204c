"""`wardsum export`."""

from pathlib import Path
from typing import Annotated

import typer

from wardsum.cli.options import Json, answer


def export(
    model: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that --save wrote.")],
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    as_json: Json = False,
) -> None:
    """Write a model that takes columns in their own units, and runs without Wardsum.

    \b
    Example: wardsum export heart-model --onnx heart.onnx
    """
    from wardsum.sandbox.choosing import own_sandbox
    from wardsum.sandbox.predicting import confined
    from wardsum.study.trained import TrainedModel

    trained = TrainedModel.load(model)
    with own_sandbox() as sandbox:
        trained.export(onnx, confined(sandbox))
    answer(as_json, {"onnx": onnx}, f"Wrote {onnx}. On made-up rows it answers as `predict` does.")
