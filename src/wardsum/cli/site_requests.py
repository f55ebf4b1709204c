"""A hospital's commands for reading requests and deciding on them."""

from datetime import datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.cli.options import (
    SITE_HOME,
    Home,
    Id,
    Json,
    Yes,
    answer,
    confirm,
    open_site,
    say,
    table,
)
from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.datasite.store.requests import Entry

app = typer.Typer()

_SHOWN_BYTES = 20_000


def _described(entry: "Entry") -> dict[str, object]:
    return entry.model_dump(mode="json", exclude={"failed", "changes"})


def _decided(entry: "Entry", as_json: bool) -> None:
    answer(as_json, _described(entry), f"{entry.id} is {entry.state}.")


@app.command()
def requests(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """List the requests, the latest first. They arrive while `serve` runs.

    \b
    Example: wardsum site requests
    """
    entries = open_site(home).requests()
    rows = [(e.id, e.state, e.researcher, e.dataset, e.cost, e.name) for e in entries]
    text = (
        table(["Id", "State", "Researcher", "Dataset", "Cost", "Name"], rows)
        if rows
        else "There are no requests."
    )
    answer(as_json, {"requests": list(map(_described, entries))}, text)


@app.command()
def show(study: Id, home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Say in plain words what a request would release and cost, and show its code.

    \b
    Example: wardsum site show 3fa8c21b
    """
    review = open_site(home).review(study)
    answer(as_json, _described(review.entry) | review.model_dump(exclude={"entry"}), review.text())


@app.command("try")
def try_request(study: Id, home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Run a request in the sandbox, on mock rows.

    \b
    Example: wardsum site try 3fa8c21b
    """
    trial = open_site(home).try_request(study)
    text = "\n".join(filter(None, [trial.log, *trial.lines]))
    if not trial.passed:
        raise WardsumError(f"It fails on mock rows.\n{text}", "You may deny it, and say so.")
    answer(as_json, trial.model_dump(), text or "It ran, and wrote no files.")


@app.command()
def logs(study: Id, home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Show what a study's code printed, and this site's own figures. They may hold records.

    \b
    Example: wardsum site logs 3fa8c21b
    """
    journal = open_site(home).journal(study)
    log, own = journal.read(), journal.figures()
    figures = {"rows": own.rows, **own.headline()} if own else {}
    lines = [
        f"This site's held-out {name}: {v:.3g}" for name, v in figures.items() if v is not None
    ]
    answer(
        as_json,
        {"log": log, "figures": figures},
        "\n".join([log or "Nothing was printed.", *lines]),
    )


@app.command()
def approve(
    study: Id,
    note: Annotated[
        str, typer.Option(help="For the audit log; the researcher does not see it.")
    ] = "",
    until: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help="The last day that it may run."),
    ] = None,
    share_figures: Annotated[
        bool,
        typer.Option("--share-figures", help="If it asks, let it see this site's own figures."),
    ] = False,
    override: Annotated[
        str, typer.Option(metavar="REASON", help="Approve it though `show` says it needs this.")
    ] = "",
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Approve exactly the request that `show` describes.

    \b
    Example: wardsum site approve 3fa8c21b --note "Board decision 14" --until 2027-12-31
    """
    end = until and datetime.combine(until, time.max)
    _decided(
        open_site(home).approve(
            study, note=note, until=end, share_figures=share_figures, override=override
        ),
        as_json,
    )


@app.command()
def deny(
    study: Id,
    reason: Annotated[str, typer.Option(help="The researcher will read this.")],
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Refuse a request.

    \b
    Example: wardsum site deny 3fa8c21b --reason "Please add noise"
    """
    _decided(open_site(home).deny(study, reason), as_json)


@app.command()
def revoke(
    study: Id,
    reason: Annotated[str, typer.Option(help="The researcher will read this.")] = "",
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Withdraw an approval, at once and for good.

    \b
    Example: wardsum site revoke 3fa8c21b
    """
    _decided(open_site(home).revoke(study, reason), as_json)


@app.command()
def release(
    study: Id,
    copy_to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Only copy the files here, to read them first."),
    ] = None,
    yes: Yes = False,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Show the files that a one-off script wrote, and let them leave.

    \b
    Example: wardsum site release 3fa8c21b
    """
    site = open_site(home)
    files = site.outputs(study) or {}
    if copy_to:
        copy_to.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            write_durably(copy_to / name, content)
        return answer(
            as_json,
            {"copied": list(files)},
            f"Copied {counted(len(files), 'file')}. None has left.",
        )
    for name, content in files.items():
        lines = content[:_SHOWN_BYTES].decode(errors="replace").splitlines()
        cut = ["It goes on. Read all of it with --copy-to DIR."] if content[_SHOWN_BYTES:] else []
        say(
            "\n".join(
                [
                    f"{name}, {counted(len(content), 'byte')}:",
                    *(f"| {line}" for line in lines),
                    *cut,
                ]
            )
        )
    if files:
        confirm("Send these files to the researcher as they are?", yes)
    released = site.release(study)
    return answer(as_json, {"released": released}, f"Released {counted(len(released), 'file')}.")


@app.command()
def pause(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Let nothing leave until `resume`. Studies wait, and keep their approvals.

    \b
    Example: wardsum site pause
    """
    open_site(home).pause()
    answer(as_json, {"paused": True}, "Paused. `wardsum site resume` carries on.")


@app.command()
def resume(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Carry on after `pause`.

    \b
    Example: wardsum site resume
    """
    open_site(home).pause(False)
    answer(as_json, {"paused": False}, "Resumed.")
