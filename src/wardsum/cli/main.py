"""The `wardsum` command."""

import gc
import io
import json
import os
import signal
import sqlite3
import sys
from typing import Annotated

import typer

from wardsum.cli import aggregator, demo, export, predict, researcher, simulate, site
from wardsum.cli.options import commands, say
from wardsum.errors import WardsumError

app = commands(
    "Hospitals train one model together, and each enforces the privacy of its own records.\n\n"
    "Example: wardsum demo"
)
for command in (demo.demo, simulate.simulate, predict.predict, export.export):
    app.command()(command)
for name, role in {"site": site, "researcher": researcher, "aggregator": aggregator}.items():
    app.add_typer(role.app, name=name)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("wardsum"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    return


def main() -> None:
    # Imports make many objects and no garbage, yet collecting would take a third of a start.
    gc.set_threshold(50_000)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # Finding none reads every package.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows's code pages have no ε.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Unwinding, rather than dying, lets every command end what it started.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        app(prog_name="wardsum")
    except WardsumError as error:
        _fail(error)
    except (OSError, sqlite3.Error) as error:
        _fail(WardsumError(f"{error}.", "Check the path, its permissions and the free disk space."))
    finally:
        gc.freeze()  # Nor is there any use in collecting at exit.


def _fail(error: WardsumError) -> None:
    say(f"Error: {error}")
    if "--json" in sys.argv:
        print(json.dumps({"error": error.cause, "remedy": error.remedy}))
    sys.exit(1)
