"""`wardsum predict`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from wardsum.cli.options import Json, MappingFile, say

_HELD_BYTES = 16 << 20


def predict(
    model: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that --save wrote.")],
    patients: Annotated[
        Path, typer.Argument(metavar="FILE", help="A table, an image or a folder of images.")
    ],
    id_column: Annotated[
        str | None,
        typer.Option("--id", metavar="COLUMN", help="Put these ids beside the answers."),
    ] = None,
    masks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a segmentation model's masks here.")
    ] = None,
    mapping: MappingFile = None,
    as_json: Json = False,
) -> None:
    """Print each row's answer, or why it has none, as CSV. For research only.

    \b
    Example: wardsum predict heart-model patients.csv --id mrn > predictions.csv
    """
    from wardsum.sandbox.choosing import model_sandbox

    # Nothing is printed before the last answer, since some rows would pass for all of them.
    with (
        model_sandbox() as sandbox,
        tempfile.SpooledTemporaryFile(_HELD_BYTES, "w+", encoding="utf-8", newline="") as held,
    ):
        from wardsum.data.schema import Mapping
        from wardsum.data.scratch import needing_room
        from wardsum.learning.answers import Remarks, to_csv
        from wardsum.sandbox.predicting import confined
        from wardsum.study.trained import TrainedModel

        trained, layout = TrainedModel.load(model), Mapping.load(mapping) if mapping else None
        batches = trained.predict_in_batches(
            patients, layout, confined(sandbox), id=id_column, masks=masks
        )
        remarks = Remarks()
        opening = f'{{"classes": {json.dumps(trained.manifest.task.classes)}, "predictions": ['
        for number, answers in enumerate(batches):
            remarks.add(answers)
            if as_json:
                records = answers.to_json(orient="records")[1:-1]
                text = ("," if number else opening) + records
            else:
                text = to_csv(answers, header=not number)
            with needing_room(None):
                held.write(text)
                held.flush()
        held.seek(0)
        shutil.copyfileobj(held, sys.stdout)
    if as_json:
        print("]}")
    for remark in remarks.lines():
        say(remark)
    if trained.task.outcome.kind == "mask" and not masks:
        say("Add --masks DIR to keep the masks themselves.")
