"""`wardsum simulate`: the study that `submit` would send, on data that the user holds."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wardsum.data.readers.sources import Source
from wardsum.errors import WardsumError
from wardsum.learning.encoding import select_rows
from wardsum.learning.task import Task, resolve_task
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.watching import Bar, Watcher
from wardsum.sandbox.choosing import own_sandbox
from wardsum.simulator import population, privacy_audit
from wardsum.simulator.bench import Bench
from wardsum.simulator.cohort import Host, LocalSites
from wardsum.simulator.population import Population, Split
from wardsum.simulator.site import usual_policy
from wardsum.study.choices import with_choices
from wardsum.study.definition import Study
from wardsum.study.policy import Policy

_SITES = 3


@dataclass(frozen=True, repr=False)
class Simulation:
    """The figures are exact. With noise, `summary["released"]` has those that a researcher sees."""

    result: Result
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"<Simulation {self.summary}>"


def simulate(
    study: Study | None = None,
    *,
    data: Sequence[Source] | Source,
    label: str | None = None,
    schema: Path | str | None = None,
    mapping: Path | str | None = None,
    labels: Path | None = None,
    recipe: str | None = None,
    cohort: Path | str | None = None,
    patient_id: str | None = None,
    independent_rows: bool = False,
    site_column: str | None = None,
    drop: Collection[str] = (),
    sites: int | None = None,
    split: Split = "even",
    model: str | None = None,
    rounds: int | None = None,
    encryption: str | None = None,
    epsilon: float | None = None,
    folds: int | None = None,
    holdout: float | None = None,
    seed: int | None = None,
    policy: Path | str | None = None,
    baselines: bool = False,
    audit: bool = False,
    plot: Path | None = None,
    ray: str | None = None,
    save: Path | str | None = None,
    quiet: bool = False,
) -> Simulation:
    """The arguments are the options of `wardsum simulate`."""
    sources = [data] if isinstance(data, Source) else list(data)
    public = population.named_set(sources) if sources else None
    if not (label := label or (study.label if study else public.label if public else None)):
        raise WardsumError("The outcome is not named.", "Give --label COLUMN, or a study file.")
    rules = Policy.load(policy) if policy else usual_policy()
    with ExitStack() as stack:
        sandbox = stack.enter_context(own_sandbox())
        kept = [label, *filter(None, [site_column]), *(study.named_columns if study else ())]
        tables = population.load(
            sources,
            schema=schema,
            mapping=mapping,
            patient_id=patient_id,
            independent_rows=independent_rows,
            drop=drop,
            keep=kept,
            labels=labels,
            recipe=recipe,
            cohort=cohort,
            outcome=label,
        )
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
        task = resolve_task({"the data": everyone.table.schema}, label, study.features, study.where)
        own_split = study.holdout if holdout is None and not study.folds else None
        everyone = _arranged(
            everyone.drawn(task, study.seed, own_split), task, sites, split, study.seed
        )
        host: Host = partial(LocalSites, sandbox=sandbox)
        if ray:
            from wardsum.simulator.cluster import cluster

            host = stack.enter_context(cluster(ray))
        bench = Bench(sandbox, host, (lambda title: Watcher()) if quiet else Bar, rules)
        result, summary = _measure(bench, study, everyone)
        summary |= {
            "sites": len(np.unique(everyone.sites)),
            "notes": [*(note for table in tables for note in table.notes), *result.notes],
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


def _arranged(
    everyone: Population, task: Task, sites: int | None, split: Split, seed: int
) -> Population:
    if not select_rows(task, everyone.table).any():
        raise WardsumError(
            "No row passes the filter with a known outcome.", "Check the label and `where`."
        )
    if everyone.sites.any() and sites in (None, everyone.sites.max() + 1) and split == "even":
        return everyone
    return everyone.dealt(task, _SITES if sites is None else sites, split, seed)


def _measure(bench: Bench, study: Study, everyone: Population) -> tuple[Result, dict[str, Any]]:
    run = bench.run(study, everyone, study.name, rehearse=True)
    if run.exact is None:
        return run.result, run.result.summary()
    exact = replace(run.result, metrics=run.exact)
    summary = exact.summary() | {"folds": study.folds}
    if study.privacy:
        summary["released"] = exact.figures(run.result.metrics)
    return exact, summary
