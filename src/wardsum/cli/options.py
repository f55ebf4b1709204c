"""Options and output that every command shares."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from wardsum.errors import WardsumError
from wardsum.text import visible

Home = Annotated[
    Path,
    typer.Option(
        "--home", envvar="WARDSUM_HOME", metavar="DIR", help="The folder with this party's state."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


def default_home(role: str) -> Path:
    return Path.home() / ".wardsum" / role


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


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(headings), *([visible(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
