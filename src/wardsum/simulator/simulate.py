"""`wardsum simulate`: the study that `submit` would send, on data that the user holds."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from wardsum.data.readers.sources import Source
from wardsum.data.recipes.cohort import Cohort
from wardsum.data.schema import Column, find_name
from wardsum.data.table import Table
from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.learning.encoding import select_rows
from wardsum.learning.outcomes.label import Label, Segmentation, texts_of
from wardsum.learning.task import Task, resolve_task
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.watching import Bar, Watcher
from wardsum.sandbox import Sandbox
from wardsum.sandbox.choosing import own_sandbox
from wardsum.simulator import population, privacy_audit
from wardsum.simulator.bench import Bench
from wardsum.simulator.cohort import Host, LocalSites
from wardsum.simulator.options import check_extras, refuse_unused
from wardsum.simulator.population import Population, Split
from wardsum.simulator.site import usual_policy
from wardsum.study.choices import with_choices
from wardsum.study.definition import Study
from wardsum.study.policy import Policy
from wardsum.text import counted

_SITES = 3
_NO_OUTCOME = "The outcome is not named.", "Give --label COLUMN, or a study file."


@dataclass(frozen=True, repr=False)
class Simulation:
    """The figures are exact. With noise, `summary["released"]` has those that a researcher sees."""

    result: Result
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return repr(self.result) if self.result.analysis else f"<Simulation {self.summary}>"

    def _repr_html_(self) -> str:
        return html("simulation", self)


def simulate(
    study: Study | None = None,
    *,
    data: Sequence[Source] | Source,
    label: Label | None = None,
    schema: Path | str | None = None,
    mapping: Path | str | None = None,
    labels: Path | None = None,
    recipe: str | None = None,
    cohort: Path | str | None = None,
    patient_id: str | None = None,
    independent_rows: bool = False,
    site_column: str | None = None,
    drop: Collection[str] = (),
    keep: Collection[str] = (),
    sites: int | None = None,
    split: Split = "even",
    model: str | None = None,
    rounds: int | None = None,
    encryption: str | None = None,
    epsilon: float | None = None,
    folds: int | Literal["sites"] | None = None,
    holdout: float | None = None,
    seed: int | None = None,
    policy: Path | str | None = None,
    baselines: bool = False,
    audit: bool = False,
    plot: Path | None = None,
    ray: str | None = None,
    save: Path | str | None = None,
    quiet: bool = False,
    sandbox: Sandbox | None = None,
) -> Simulation:
    """Run the study that `submit` would send, on data that you hold, through the sites' own code.

    Example:
        >>> ws.simulate(data=patients, label="died", sites=5, epsilon=1).summary["auc"]

    Args:
        study: What to run. Without one, a ready model is trained.
        data: A DataFrame, a file, a folder or the name of a public set. Several are a site each.
        label: The outcome, in place of the study's: a column, or a comparison such as "num > 0".
            Images with masks need none.
        schema: A TOML file of the columns that all sites declare. Without it, each drafts its own.
        mapping: A TOML file of the data's own names, units and codes.
        labels: For images, the table that gives each file's label.
        recipe: The name of a built-in recipe that makes one table from an export.
        cohort: A cohort file, which says which patients and columns a recipe takes.
        patient_id: The column that tells which rows are one patient's.
        independent_rows: Each row is a patient of its own, though an id seems to repeat.
        site_column: The column that names each row's site.
        drop: Columns that no site registers.
        keep: Columns that each site's draft keeps with every level, however rare.
        sites: Deal the patients to this many. One source is dealt to the study's sites, or to 3.
        split: Deal the outcomes "even", or "skewed" by a Dirichlet(0.5) draw.
        model: A ready model's name, such as "mlp". By default "logistic", "cnn" or "unet".
        rounds: Of training, in place of the study's.
        encryption: "paillier", "masks", "ckks" or "shares", in place of the study's.
        epsilon: The budget of the study's own kind of noise, or else of DP-SGD.
        folds: Cross-validate with this many folds or by "sites", and then fit on everyone.
        holdout: Hold out this share at random. By default the study's, or a set's own test split.
        seed: Fixes splits and starting weights, never noise.
        policy: The sites' policy, by file or by name. By default, the usual rules on small groups.
        baselines: Also train without noise on the pooled rows, and at each site alone.
        audit: Attack the study, to bound its ε from below.
        plot: An SVG file for the held-out figures at six values of ε.
        ray: The HOST:PORT of a Ray cluster to run the sites on. Their rows go to its nodes.
        save: A folder for the model.
        quiet: Show no progress bar.
        sandbox: Where the sites run code. By default, in a new one.

    Returns:
        Its `result`, as `run` gives one, and its `summary`, as `--json` prints it.

    Raises:
        WardsumError: If the data or the study is refused, or an argument would be ignored.
    """
    sources = [data] if isinstance(data, Source) else list(data)
    public = population.named_set(sources) if sources else None
    label = label or (study.label if study else public.label if public else None)
    if not (label or all(isinstance(s, str | Path) and Path(s).is_dir() for s in sources)):
        raise WardsumError(*_NO_OUTCOME)
    is_named, label = bool(label), label or Segmentation()
    refuse_unused(
        {
            "--patient-id": independent_rows and patient_id and "--independent-rows says otherwise",
            "--site-column": site_column and len(sources) > 1 and "each --data is a site",
            "--sites": site_column and sites is not None and "--site-column names the sites",
            "--split": site_column and split != "even" and "--site-column names the sites",
        }
    )
    if split not in get_args(Split):
        raise WardsumError(f"There is no split {split!r}.", 'Choose "even" or "skewed".')
    rules = Policy.load(policy) if policy else usual_policy()
    with ExitStack() as stack:
        sandbox = sandbox or stack.enter_context(own_sandbox())
        kept = [
            *(study.stored_columns(label) if study else texts_of(label)),
            *filter(None, [site_column]),
        ]
        if isinstance(label, Segmentation):  # Masks bring this column; other data must lack it.
            kept = [name for name in kept if name not in label.texts]
        tables, extracts = population.load(
            sources,
            schema=schema,
            mapping=mapping,
            patient_id=patient_id,
            independent_rows=independent_rows,
            drop=drop,
            keep=keep,
            named=kept,
            labels=labels,
            recipe=recipe,
            cohort=Cohort.load(cohort) if cohort else None,
            outcome=" ".join(texts_of(label)),
        )
        if not (is_named or tables[0].schema.mask):
            raise WardsumError(*_NO_OUTCOME)
        everyone = Population.of(tables)
        everyone = everyone.by_column(site_column) if site_column else everyone
        settings = {
            "label": label,
            "rounds": rounds,
            "folds": folds,
            "holdout": holdout,
            "seed": seed,
        }
        study = with_choices(
            study, bool(everyone.table.schema.image), model, encryption, epsilon, **settings
        )
        schemas = {"the data": everyone.table.schema}
        task = resolve_task(schemas, label, study.features, study.where, study.derived)
        own_split = study.holdout if holdout is None and not study.folds else None
        check_extras(study, task, baselines, audit, plot)
        study = study if sites is None else _for_sites(study, sites)
        natural = everyone.drawn(task, study.seed, own_split)
        everyone = _arranged(natural, task, sites, split, study)
        if extracts:
            # Sites that exist only by dealing have no owners, so they agree on the outcome.
            agreed = [] if everyone is natural else _outcome_columns(task, everyone)
            site_name = find_name(site_column, tables[0].schema.names) if site_column else None
            everyone = everyone.registered(extracts, agreed, site_name)
        host: Host = partial(LocalSites, sandbox=sandbox)
        if ray:
            from wardsum.simulator.cluster import cluster

            host = stack.enter_context(cluster(ray))
        bench = Bench(sandbox, host, (lambda title: Watcher()) if quiet else Bar, rules)
        result, summary = _measure(bench, study, everyone)
        uses_own_split = own_split is not None and everyone.table.held_out is not None
        result = replace(result, simulated="own-split" if uses_own_split else "drawn")
        summary |= {
            "sites": len(np.unique(everyone.sites)),
            "notes": [*_notes([*tables, *everyone.own_tables]), *result.notes],
        }
        if baselines:
            summary["baselines"] = bench.baselines(study, everyone)
        if audit:
            summary["audit"] = privacy_audit.audit(bench, study, everyone, task)
        if plot:
            summary["curve"] = privacy_audit.plot(bench, study, everyone, Path(plot))
    if save:
        result.save(save)
    return Simulation(result, summary)


def _for_sites(study: Study, count: int) -> Study:
    """--sites takes the place of another number of sites that the study names."""
    return study if len(study.sites or ()) == count else study.changed(sites=None)


def _outcome_columns(task: Task, everyone: Population) -> list[Column]:
    needed = {column.name for column in task.needed_to_predict}
    names = {column.name for column in task.stored} - needed
    return [column for column in everyone.table.schema.columns if column.name in names]


def _notes(tables: Sequence[Table]) -> list[str]:
    return list(dict.fromkeys(note for table in tables for note in table.notes))


def _arranged(
    everyone: Population, task: Task, sites: int | None, split: Split, study: Study
) -> Population:
    if not select_rows(task, everyone.table).any():
        raise WardsumError(
            "No row passes the filter with a known outcome.", "Check the label and `where`."
        )
    natural, named = len(np.unique(everyone.sites)), len(study.sites or ())
    if sites is None and natural > 1 and named not in (0, natural):
        raise WardsumError(
            f"The study names {counted(named, 'site')}, and the data has {natural}.",
            "Give the data of each, or deal the patients anew with --sites.",
        )
    if natural > 1 and sites in (None, natural) and split == "even":
        return everyone
    return everyone.dealt(task, (named or _SITES) if sites is None else sites, split, study.seed)


def _measure(bench: Bench, study: Study, everyone: Population) -> tuple[Result, dict[str, Any]]:
    run = bench.run(study, everyone, study.name, as_written=True)
    if run.exact is None:
        return run.result, run.result.summary()
    exact = replace(run.result, metrics=run.exact)
    summary = exact.summary() | {"folds": study.folds}
    if study.privacy:
        summary["released"] = exact.figures(run.result.metrics)
    return exact, summary
