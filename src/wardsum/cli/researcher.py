"""`wardsum researcher`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.cli import consoles
from wardsum.cli.enrolment import add_enrolment
from wardsum.cli.options import (
    Home,
    Id,
    Json,
    Save,
    answer,
    commands,
    default_home,
    say,
    stdout_kept_clear,
    table,
)
from wardsum.cli.outcome import described
from wardsum.cli.setup import set_up_researcher
from wardsum.errors import WardsumError
from wardsum.files import write_folder
from wardsum.text import counted, indented, visible

if TYPE_CHECKING:
    from wardsum.connection import Connection
    from wardsum.researcher.reporting.overview import Overview
    from wardsum.study.definition import Study

app = commands("Write studies, ask hospitals to approve them, and train.")
app.command("setup")(set_up_researcher)
add_enrolment(app, "researcher")
consoles.add_dashboard(app)

_OFFER_HEADINGS = [
    "Site",
    "Version",
    "Patients",
    "Unit",
    "Rows each, with noise",
    "Noise",
    "Fewest sites",
    "About",
]
HOME = default_home("researcher")
StudyFile = Annotated[
    Path, typer.Argument(metavar="STUDY.py", help="The file that defines the study.")
]
ScriptDataset = Annotated[
    str | None, typer.Option(help="The dataset that a script reads; else the one that it names.")
]
Entrypoint = Annotated[
    str | None, typer.Option(metavar="FILE", help="Where a folder starts; else main.py.")
]


def connect(home: Path) -> "Connection":
    from wardsum.connection import connect

    return connect(home)


def _load(path: Path) -> "Study":
    from wardsum.study.definition import load_study

    return load_study(path)


@app.command()
def datasets(
    mock: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each site's mock rows here.")
    ] = None,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """List what the sites have published: schemas, mock data and policies.

    \b
    Example: wardsum researcher datasets --mock mock
    """
    published, blocks = connect(home).datasets(), []
    for name, offers in published.items():
        rows = [
            (
                site,
                o.version,
                "for scripts only" if o.scripts_only else f"about {o.patients:,}",
                "" if o.scripts_only else o.unit,
                o.max_rows_per_patient or "-",
                "required" if o.policy.require_noise else "optional",
                o.policy.min_sites,
                o.summary,
            )
            for site, o in offers.items()
        ]
        blocks.append(f"{name}\n{table(_OFFER_HEADINGS, rows)}")
        for schema in dict.fromkeys(
            offer.columns for offer in offers.values() if not offer.scripts_only
        ):
            holders = ", ".join(site for site, offer in offers.items() if offer.columns == schema)
            blocks.append("\n  ".join([f"Columns at {holders}", *schema.describe().splitlines()]))
        if mock:
            from wardsum.data.public import table_to_csv
            from wardsum.data.schema.mock import MOCK_ROWS, mock_columns

            (mock / name).mkdir(parents=True, exist_ok=True)
            for site, offer in offers.items():
                if offer.own_mock:
                    write_folder(mock / name / site, offer.own_mock.files)
                else:
                    made_up = mock_columns(offer.columns, MOCK_ROWS)
                    table_to_csv(made_up, mock / name / f"{site}.csv")
    listed = [
        {"site": site, **offer.model_dump(mode="json", exclude={"own_mock"})}
        for offers in published.values()
        for site, offer in offers.items()
    ]
    answer(
        as_json,
        {"datasets": listed},
        "\n\n".join(blocks) or "No pinned site has published a dataset to you.",
    )


@app.command("try")
def try_study(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A study's file, or a script or its folder.")
    ],
    dataset: ScriptDataset = None,
    entrypoint: Entrypoint = None,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Run a study or a script here on mock data, with full tracebacks and the expected noise.

    \b
    Example: wardsum researcher try study.py
    """
    if dataset or entrypoint or _is_script(path):
        tried = connect(home).try_script(path, dataset, entrypoint=entrypoint)
        sizes = {name: len(content) for name, content in tried.files.items()}
        return answer(as_json, tried.model_dump() | {"files": sizes}, str(tried))
    with stdout_kept_clear():
        trial = connect(home).try_study(_load(path))
    return answer(as_json, trial.model_dump(), str(trial))


def _is_script(path: Path) -> bool:
    """It imports Syft and not Wardsum. Running it to find out would run it outside the sandbox."""
    from wardsum.study.code.source import imported_modules

    if not path.is_file():
        return path.is_dir()
    modules = imported_modules(path.read_text("utf-8-sig", errors="replace"))
    return {name.partition(".")[0] for name in modules} & {"syft", "wardsum"} == {"syft"}


def _submitted(study: str, as_json: bool, then: str = "run {} --save DIR") -> None:
    follow = f"wardsum researcher {then.format(study)}"
    answer(
        as_json,
        {"id": study},
        f"Submitted {study}. It awaits each owner's review.\nNext: `{follow}`.",
    )


@app.command()
def submit(study_file: StudyFile, home: Home = HOME, as_json: Json = False) -> None:
    """Ask the sites' owners to approve a study.

    \b
    Example: wardsum researcher submit study.py
    """
    with stdout_kept_clear():
        study = connect(home).submit(_load(study_file))
    _submitted(study, as_json)


@app.command()
def resubmit(
    study: Id,
    study_file: StudyFile,
    without: Annotated[
        list[str] | None, typer.Option(metavar="EMAIL", help="Leave this site out; repeatable.")
    ] = None,
    keep_weights: Annotated[
        bool, typer.Option("--keep-weights", help="Start from the weights reached so far.")
    ] = False,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Cancel a study and submit its successor. Owners are shown what changed.

    \b
    Example: wardsum researcher resubmit 3fa8c21b study.py
    """
    with stdout_kept_clear():
        successor = connect(home).resubmit(
            study, _load(study_file), without=without or (), keep_weights=keep_weights
        )
    _submitted(successor, as_json)


@app.command()
def describe(
    study_file: StudyFile,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Compare this column's levels.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Wait for the approvals, and print the table.")] = True,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Ask for the cohort's Table 1 and exclusion counts. It is approved like any study.

    \b
    Example: wardsum researcher describe study.py --by sex
    """
    study = connect(home).describe(_load(study_file), by)
    if not wait:
        return _submitted(study, as_json, "run {}")
    say(f"Submitted {study}. If you stop waiting, `wardsum researcher run {study}` carries on.")
    return run(study, None, home, as_json)


@app.command("submit-script")
def submit_script(
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT.py", help="A PySyft script, or its folder.")
    ],
    dataset: ScriptDataset = None,
    entrypoint: Entrypoint = None,
    purpose: Annotated[str, typer.Option(help="Why you ask.")] = "",
    ethics_ref: Annotated[str, typer.Option(help="Your ethics approval.")] = "",
    site: Annotated[
        list[str] | None, typer.Option(metavar="EMAIL", help="Ask only this site; repeatable.")
    ] = None,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Ask owners to run a script once, and to release the files that it writes to outputs/.

    \b
    Example: wardsum researcher submit-script count.py --dataset heart
    """
    study = connect(home).submit_script(
        script, dataset, entrypoint=entrypoint, purpose=purpose, ethics_ref=ethics_ref, sites=site
    )
    _submitted(study, as_json, "outputs {} --save DIR")


@app.command()
def outputs(
    study: Id,
    save: Annotated[
        Path, typer.Option(metavar="DIR", help="Each site's files go in a folder here.")
    ],
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Fetch the files that owners have released from a script.

    \b
    Example: wardsum researcher outputs 3fa8c21b --save results
    """
    saved = connect(home).outputs(study, save)
    if not saved:
        raise WardsumError(
            "No owner has released any files yet.", f"See `wardsum researcher status {study}`."
        )
    answer(
        as_json,
        {"files": saved},
        "\n".join(str(path) for paths in saved.values() for path in paths),
    )


@app.command("list")
def list_studies(home: Home = HOME, as_json: Json = False) -> None:
    """List your requests.

    \b
    Example: wardsum researcher list
    """
    studies = connect(home).studies()
    rows = [(s.id, s.state, f"{s.releases}/{s.out_of}", s.dataset, s.name) for s in studies]
    text = (
        table(["Id", "State", "Releases", "Dataset", "Name"], rows)
        if rows
        else "You have submitted nothing."
    )
    answer(as_json, {"studies": [s.model_dump() for s in studies]}, text)


@app.command()
def status(study: Id, home: Home = HOME, as_json: Json = False) -> None:
    """Show where a study stands, and which site it waits for.

    \b
    Example: wardsum researcher status 3fa8c21b
    """
    _show(connect(home).status(study), as_json)


def _show(overview: "Overview", as_json: bool) -> None:
    awaited = [site for site, standing in overview.sites.items() if standing.awaited]
    lines = [
        f"{visible(overview.name)} ({overview.id}) is {overview.state}, "
        f"after {overview.releases} of {counted(overview.out_of, 'release')}.",
        *(f"  {site} {indented(standing.words)}" for site, standing in overview.sites.items()),
        *([f"The latest run failed: {indented(overview.failure)}"] if overview.failure else []),
        *([f"Waiting for: {', '.join(awaited)}"] if awaited else []),
        *_ways_on(overview),
    ]
    answer(as_json, overview.model_dump() | {"waiting_for": awaited}, "\n".join(lines))


def _ways_on(overview: "Overview") -> list[str]:
    sites, study = overview.sites.items(), overview.id
    silent = [email for email, site in sites if site.awaited and site.state == "accepted"]
    left = [email for email, site in sites if site.state in ("denied", "revoked", "ended")]
    if overview.kind != "study" or overview.state in ("done", "cancelled"):
        return []
    if not (silent or overview.releases):
        return []
    without = "".join(f" --without {email}" for email in silent + left)
    return [
        "If it cannot finish, a model that has begun to train need not be lost:",
        f"  wardsum researcher save {study} DIR",
        f"  wardsum researcher report {study}",
        f"  wardsum researcher resubmit {study} STUDY.py --keep-weights{without}",
    ]


@app.command()
def save(
    study: Id,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The model and its card go here.")],
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Save a study's model as far as it has got. It needs no site.

    \b
    Example: wardsum researcher save 3fa8c21b heart-model
    """
    result = connect(home).so_far(study)
    result.save(folder)
    lines = [*map(visible, result.notes), f"Saved the model in {folder}."]
    answer(as_json, {"model": folder, "notes": result.notes}, "\n".join(lines))


@app.command()
def run(study: Id, save: Save = None, home: Home = HOME, as_json: Json = False) -> None:
    """Wait for the approvals, then train. Run it again to carry on after any interruption.

    \b
    Example: wardsum researcher run 3fa8c21b --save heart-model
    """
    result = connect(home).run(study, save)
    summary = result.summary()
    answer(as_json, summary, described(result, summary))


@app.command()
def report(
    study: Id,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, report-ID.html.")
    ] = None,
    tables: Annotated[Path | None, typer.Option(help="A folder for each table as CSV.")] = None,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Write a study's figures, curves and methods so far as one HTML file.

    \b
    Example: wardsum researcher report 3fa8c21b -o heart.html
    """
    path = connect(home).report(study, output, tables)
    answer(as_json, {"report": path}, f"Wrote {path}.")


@app.command()
def cancel(study: Id, home: Home = HOME, as_json: Json = False) -> None:
    """End a study. Its ε is returned at every site that has released nothing.

    \b
    Example: wardsum researcher cancel 3fa8c21b
    """
    from wardsum.protocol.board import Unreachable

    researcher = connect(home)
    researcher.cancel(study)
    try:
        _show(researcher.status(study), as_json)
    except Unreachable as error:
        later = "The next `status` or `list` that gets through tells the sites."
        answer(as_json, {"state": "cancelled"}, f"It is cancelled. {error.cause} {later}")
