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
    id_column: Annotated[
        str | None,
        typer.Option("--id", metavar="COLUMN", help="Put these ids beside the answers."),
    ] = None,
    mapping: MappingFile = None,
    as_json: Json = False,
) -> None:
    """Print each row's answer, or why it has none, as CSV. For research only.

    \b
    Example: wardsum predict heart-model patients.csv --id mrn > predictions.csv
    """
    from wardsum.sandbox.choosing import model_sandbox

    with model_sandbox() as sandbox:
        from wardsum.data.schema import Mapping
        from wardsum.learning.answers import remarks_on, to_csv
        from wardsum.sandbox.predicting import confined
        from wardsum.study.trained import TrainedModel

        trained, layout = TrainedModel.load(model), Mapping.load(mapping) if mapping else None
        answers = trained.predict(patients, layout, confined(sandbox), id=id_column)
    for remark in remarks_on(answers):
        say(remark)
    if as_json:
        classes = json.dumps(trained.manifest.task.classes)
        print(f'{{"classes": {classes}, "predictions": {answers.to_json(orient="records")}}}')
    else:
        sys.stdout.write(to_csv(answers))
