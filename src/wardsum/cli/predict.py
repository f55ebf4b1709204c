"""`wardsum predict`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from wardsum.cli.options import Json, MappingFile, say


def predict(
    model: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that --save wrote.")],
    patients: Annotated[
        Path, typer.Argument(metavar="FILE", help="A table, an image or a folder of images.")
    ],
    mapping: MappingFile = None,
    as_json: Json = False,
) -> None:
    """Print each row's class and probability, as CSV. For research only.

    \b
    Example: wardsum predict heart-model patients.csv > predictions.csv
    """
    from wardsum.sandbox.choosing import own_sandbox

    with own_sandbox() as sandbox:
        from wardsum.data.schema import Mapping
        from wardsum.learning.encoding import load_for_prediction
        from wardsum.sandbox import predicting
        from wardsum.study.trained import TrainedModel
        from wardsum.text import inert

        trained = TrainedModel.load(model)
        table = load_for_prediction(
            trained.manifest.task, patients, Mapping.load(mapping) if mapping else None
        )
        frame = predicting.predict(trained, table, sandbox, None)
    for note in table.notes:
        say(note)
    task = trained.manifest.task
    if outside := int(frame["class"].isna().sum()):
        say(f"{outside} rows get no prediction: the study covers {task.describe_rows()}.")
    if as_json:
        predictions = frame.to_json(orient="records")
        print(f'{{"classes": {json.dumps(task.classes)}, "predictions": {predictions}}}')
        return
    for column in ("row", "class"):
        frame[column] = frame[column].map(
            {v: inert(str(v)) for v in frame[column].dropna().unique()}
        )
    frame.rename(columns=inert).to_csv(sys.stdout, index=False, float_format="%.6g")
