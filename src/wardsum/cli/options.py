"""Options and output that every command shares."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.errors import WardsumError
from wardsum.files import default_home as default_home
from wardsum.text import aligned, visible

if TYPE_CHECKING:
    from wardsum.datasite.site import Site

Home = Annotated[
    Path,
    typer.Option(
        "--home", envvar="WARDSUM_HOME", metavar="DIR", help="The folder with this party's state."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


Id = Annotated[str, typer.Argument(metavar="ID", help="The request's id, or its start.")]
Save = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the model and its card here.")
]
SchemaFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The schema; else one is drafted.")
]
MappingFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The file's own names, units and missing codes.")
]
LabelsFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A table of labels, for a folder of images.")
]
Recipe = Annotated[
    str | None, typer.Option(help="omop, fhir, synthea or mimic: one row a patient.")
]
CohortFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A recipe's index date, features and outcomes.")
]
PatientId = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The column that identifies a patient.")
]
IndependentRows = Annotated[
    bool,
    typer.Option("--independent-rows", help="Each row is another patient, though an id repeats."),
]
Drop = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMNS", help="Leave these out; separate them by commas."),
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="linear, mlp, boosted-trees, cnn, unet, vae-forest and others."
    ),
]
Rounds = Annotated[int | None, typer.Option(min=1, help="Rounds of training.")]
Encryption = Annotated[
    str | None, typer.Option(metavar="NAME", help="paillier, masks, ckks or shares.")
]
Epsilon = Annotated[float | None, typer.Option(metavar="E", help="Train with DP-SGD at this ε.")]

SITE_HOME = default_home("site")


def open_site(home: Path) -> "Site":
    from wardsum.datasite.site import Site

    return Site(home)


def names(given: Sequence[str] | None) -> list[str]:
    """From an option that is repeated, or lists several with commas."""
    return [name.strip() for part in given or () for name in part.split(",") if name.strip()]


def stdout_kept_clear() -> AbstractContextManager[object]:
    """Whatever a study's own code prints must not end up in the result."""
    return redirect_stdout(sys.stderr)


def commands(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def answer(as_json: bool, result: Mapping[str, object], text: str) -> None:
    """Print a command's result."""
    print(json.dumps(result, default=str) if as_json else visible(text, lines=True), flush=True)


def say(text: str) -> None:
    """Print progress or a preview, which never belongs in the result."""
    print(visible(text, lines=True), file=sys.stderr, flush=True)


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    try:
        agreed = typer.confirm(question, err=True)
    except typer.Abort:
        agreed = False
    if not agreed:
        raise WardsumError("Not confirmed, so nothing was changed.", "Answer y, or pass --yes.")


table = aligned
