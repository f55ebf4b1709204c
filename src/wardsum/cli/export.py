"""`wardsum export`."""

from pathlib import Path
from typing import Annotated

import typer

from wardsum.cli.options import Json, answer
from wardsum.errors import WardsumError


def export(
    model: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that --save wrote.")],
    onnx: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The ONNX file to write.")
    ] = None,
    xgboost: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For boosted trees, XGBoost's JSON file.")
    ] = None,
    formula: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For a regression, its formula as text.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model that takes columns in their own units, and runs without Wardsum.

    \b
    Example: wardsum export heart-model --onnx heart.onnx
    """
    from wardsum.sandbox.choosing import own_sandbox
    from wardsum.sandbox.predicting import confined
    from wardsum.study.trained import TrainedModel

    if not (onnx or xgboost or formula):
        raise WardsumError("There is no file to write.", "Give --onnx, --xgboost or --formula.")
    trained, written, lines = TrainedModel.load(model), {}, []
    if formula:
        trained.export_formula(formula)
        written["formula"] = formula
        lines.append(f"Wrote {formula}.")
    if xgboost:
        trained.export_xgboost(xgboost)
        written["xgboost"] = xgboost
        lines.append(f"Wrote {xgboost}. docs/trees.md says how XGBoost must be given the columns.")
    if onnx:
        with own_sandbox() as sandbox:
            trained.export(onnx, confined(sandbox))
        written["onnx"] = onnx
        lines.append(f"Wrote {onnx}. On made-up rows it answers as `predict` does.")
    answer(as_json, written, "\n".join(lines))
