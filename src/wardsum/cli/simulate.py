"""`wardsum simulate`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, cast

import typer

from wardsum.cli import options
from wardsum.cli.options import Json, answer, names, say
from wardsum.cli.outcome import described


class Split(StrEnum):
    even = "even"
    skewed = "skewed"


def simulate(
    data: Annotated[
        list[str],
        typer.Option(
            metavar="FILE", help="A file, a folder or a public set. Several are a site each."
        ),
    ],
    study_file: Annotated[Path | None, typer.Argument(metavar="[STUDY.py]")] = None,
    label: Annotated[
        str | None, typer.Option(help='The outcome: a column, or one like "num > 0".')
    ] = None,
    schema: options.SchemaFile = None,
    mapping: options.MappingFile = None,
    labels: options.LabelsFile = None,
    recipe: options.Recipe = None,
    cohort: options.CohortFile = None,
    patient_id: options.PatientId = None,
    independent_rows: options.IndependentRows = False,
    site_column: Annotated[
        str | None, typer.Option(help="The column that names each row's site.")
    ] = None,
    drop: options.Drop = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMNS", help="Each site's draft keeps these, with every level."),
    ] = None,
    sites: Annotated[
        int | None, typer.Option(min=1, help="Deal the patients to this many; 3 by default.")
    ] = None,
    split: Annotated[Split, typer.Option(help="Deal the outcomes evenly, or skewed.")] = Split.even,
    model: options.Model = None,
    rounds: options.Rounds = None,
    encryption: options.Encryption = None,
    epsilon: options.Epsilon = None,
    folds: Annotated[
        str | None, typer.Option(help='Cross-validate with so many folds, or by "sites".')
    ] = None,
    holdout: Annotated[
        float | None,
        typer.Option(help="Hold out this share at random; else 0.2 or the set's own split."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Fixes splits and starting weights, never noise.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="The sites' policy, by file or by name.")
    ] = None,
    baselines: Annotated[
        bool, typer.Option("--baselines", help="Also train pooled and site by site.")
    ] = False,
    audit: Annotated[
        bool, typer.Option("--audit", help="Attack the study, to bound ε from below.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Plot accuracy against ε.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the sites on a Ray cluster.")
    ] = None,
    save: options.Save = None,
    as_json: Json = False,
) -> None:
    """Try a study on data you hold, through the sites' own sandbox, gate and cryptography.

    \b
    Example: wardsum simulate --data patients.csv --label outcome --sites 5 --epsilon 1
    """
    from wardsum.sandbox.choosing import own_sandbox

    with own_sandbox() as sandbox, options.stdout_kept_clear():  # It warms up during the imports.
        from wardsum.simulator.simulate import simulate
        from wardsum.study.definition import load_study

        simulation = simulate(
            load_study(study_file) if study_file else None,
            data=data,
            label=label,
            schema=schema,
            mapping=mapping,
            labels=labels,
            recipe=recipe,
            cohort=cohort,
            patient_id=patient_id,
            independent_rows=independent_rows,
            site_column=site_column,
            drop=names(drop),
            keep=names(keep),
            sites=sites,
            split="skewed" if split is Split.skewed else "even",
            model=model,
            rounds=rounds,
            encryption=encryption,
            epsilon=epsilon,
            folds=int(folds)
            if folds and folds.isdecimal()
            else cast("Literal['sites'] | None", folds),
            holdout=holdout,
            seed=seed,
            policy=policy,
            baselines=baselines,
            audit=audit,
            plot=plot,
            ray=ray,
            save=save,
            sandbox=sandbox,
        )
    for note in simulation.summary["notes"]:
        if note not in simulation.result.notes:
            say(note)
    answer(as_json, simulation.summary, described(simulation.result, simulation.summary))
