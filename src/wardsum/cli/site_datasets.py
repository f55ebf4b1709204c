"""A hospital's commands for its datasets and policies."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.cli import options
from wardsum.cli.options import (
    SITE_HOME,
    Home,
    Json,
    Yes,
    answer,
    commands,
    confirm,
    names,
    open_site,
    say,
    table,
)
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.datasite.datasets.dataset import Dataset
    from wardsum.study.messages import OwnMock
    from wardsum.study.policy import Policy

app = typer.Typer()
policy = commands("Show or set the rules that every request must meet.")
app.add_typer(policy, name="policy")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The dataset's name.")]
Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A file, a folder or a database URL.")
]
ForDataset = Annotated[str | None, typer.Option(metavar="NAME", help="For this dataset only.")]


def _described(dataset: "Dataset") -> dict[str, object]:
    return dataset.model_dump(mode="json", exclude={"format", "file", "sha256", "reading"}) | {
        "unit": dataset.unit
    }


def fit_to_publish(dataset: "Dataset", yes: bool, own_mock: "OwnMock | None" = None) -> bool:
    from wardsum.datasite.datasets.preview import preview, question

    say(preview(dataset, own_mock))
    confirm(question(own_mock), yes)
    return True


def _stored(dataset: "Dataset", as_json: bool, then: str) -> None:
    from wardsum.datasite.datasets.preview import public_part

    answer(as_json, _described(dataset), "\n".join([public_part(dataset), *dataset.notes, then]))


@app.command("add-dataset")
def add_dataset(
    name: Name,
    source: Source,
    schema: options.SchemaFile = None,
    mapping: options.MappingFile = None,
    patient_id: options.PatientId = None,
    independent_rows: options.IndependentRows = False,
    drop: options.Drop = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMNS", help="Keep these in the draft, with every level."),
    ] = None,
    labels: options.LabelsFile = None,
    query: Annotated[
        str | None, typer.Option(metavar="SQL", help="The query, for a database.")
    ] = None,
    recipe: options.Recipe = None,
    cohort: options.CohortFile = None,
    outcome: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Without --cohort, end features before this one."),
    ] = None,
    summary: Annotated[str, typer.Option(help="A description for researchers.")] = "",
    same_patients_as: Annotated[
        str | None, typer.Option(metavar="NAME", help="Share that dataset's privacy budget.")
    ] = None,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Register a dataset. Nobody sees anything of it until you publish it.

    \b
    Example: wardsum site add-dataset heart patients.csv --schema heart.toml --patient-id mrn
    """
    dataset = open_site(home).add_dataset(
        name,
        source,
        schema=schema,
        mapping=mapping,
        patient_id=patient_id,
        independent_rows=independent_rows,
        drop=names(drop),
        keep=names(keep),
        labels=labels,
        query=query,
        recipe=recipe,
        cohort=cohort,
        outcome=outcome,
        summary=summary,
        same_patients_as=same_patients_as,
    )
    _stored(dataset, as_json, f"Next: check this schema, then run `wardsum site publish {name}`.")


@app.command()
def publish(
    name: Name,
    to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RESEARCHER", help="Only to this address; else to every pinned researcher."
        ),
    ] = None,
    yes: Yes = False,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Show researchers a dataset's schema, rough size and mock rows, after a preview.

    \b
    Example: wardsum site publish heart --to heart@university.example
    """
    site = open_site(home)
    fit_to_publish(site.datasets.get(name), yes, site.datasets.own_mock(name))
    dataset = site.publish(name, names(to))
    answer(
        as_json,
        _described(dataset),
        f"Published {name} to {', '.join(names(to)) or 'every pinned researcher'}.",
    )


@app.command()
def datasets(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """List this site's datasets.

    \b
    Example: wardsum site datasets
    """
    held = open_site(home).datasets.all()
    rows = [
        (
            d.name,
            d.version,
            "files" if d.scripts_only else f"about {d.patients:,}",
            d.readers("*"),
        )
        for d in held
    ]
    text = (
        table(["Name", "Version", "Patients", "Published to"], rows)
        if rows
        else "There are no datasets."
    )
    answer(as_json, {"datasets": list(map(_described, held))}, text)


@app.command()
def schema(name: Name, home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Print a dataset's schema as a file to edit, or to share with the consortium.

    \b
    Example: wardsum site schema heart > heart.toml
    """
    columns = open_site(home).datasets.get(name).columns
    answer(as_json, columns.model_dump(mode="json"), columns.to_toml())


@app.command("update-dataset")
def update_dataset(
    name: Name,
    source: Source,
    schema: options.SchemaFile = None,
    mapping: options.MappingFile = None,
    labels: options.LabelsFile = None,
    patient_id: options.PatientId = None,
    independent_rows: options.IndependentRows = False,
    recipe: options.Recipe = None,
    cohort: options.CohortFile = None,
    yes: Yes = False,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Replace a dataset's rows. Its open studies end; its budget and opt-outs stay.

    \b
    Example: wardsum site update-dataset heart patients-2027.csv
    """
    site = open_site(home)
    if count := sum(entry.dataset == name for entry in site.requests("pending", "accepted")):
        confirm(f"This ends {counted(count, 'open request')}. Go on?", yes)
    dataset = site.update_dataset(
        name,
        source,
        schema=schema,
        mapping=mapping,
        labels=labels,
        patient_id=patient_id,
        independent_rows=independent_rows,
        recipe=recipe,
        cohort=cohort,
        confirm=lambda new: fit_to_publish(new, yes),
    )
    _stored(dataset, as_json, "Updated.")


@app.command("remove-dataset")
def remove_dataset(
    name: Name, yes: Yes = False, home: Home = SITE_HOME, as_json: Json = False
) -> None:
    """Delete a dataset and end its open studies. Its patients' spent budget is remembered.

    \b
    Example: wardsum site remove-dataset heart
    """
    site = open_site(home)
    confirm(f"Delete {site.datasets.get(name).name} from this site?", yes)
    site.remove_dataset(name)
    answer(as_json, {"removed": name}, f"Removed {name}.")


@app.command("opt-out")
def opt_out(
    name: Name,
    patients: Annotated[Path, typer.Option(metavar="FILE", help="Patient ids, one to a line.")],
    allow_absent: Annotated[
        bool, typer.Option("--allow-absent", help="The list also names patients who are not here.")
    ] = False,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Leave patients out of every study and later version. Begun studies without noise end.

    \b
    Example: wardsum site opt-out heart --patients withdrawn.txt
    """
    named, held = open_site(home).opt_out(name, patients, allow_absent=allow_absent)
    rest = (
        f" The other {named - held} are not in it now, and stay out of later versions."
        if held < named
        else ""
    )
    answer(
        as_json,
        {"named": named, "found": held},
        f"{counted(held, 'patient')} of {name} opted out.{rest}",
    )


def _show(shown: "Policy", as_json: bool) -> None:
    import tomli_w

    fields = shown.model_dump(mode="json")
    answer(as_json, fields, tomli_w.dumps(fields).rstrip())


@policy.command("show")
def show_policy(dataset: ForDataset = None, home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Print the policy as a file to edit.

    \b
    Example: wardsum site policy show > policy.toml
    """
    _show(open_site(home).policy(dataset), as_json)


@policy.command("set")
def set_policy(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Or: default, dp-only, changing-cohort.")
    ],
    dataset: ForDataset = None,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Set the policy. It binds running studies from their next round.

    \b
    Example: wardsum site policy set dp-only --dataset heart
    """
    _show(open_site(home).set_policy(file, dataset), as_json)
