"""Running studies on a population, and judging their models exactly."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError
from wardsum.learning.encoding import select_rows, with_derived
from wardsum.learning.findings import Metrics
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.outcomes.outcome import FINE_BINS
from wardsum.researcher.running.watching import Watcher
from wardsum.sandbox import Sandbox
from wardsum.sandbox.predicting import confined
from wardsum.simulator.cohort import Host, Run, run_study, site_names
from wardsum.simulator.population import Population
from wardsum.simulator.site import open_policy
from wardsum.study.definition import Study
from wardsum.study.policy import Policy
from wardsum.study.settings import Masks
from wardsum.study.trained import TrainedModel


@dataclass(frozen=True)
class Bench:
    sandbox: Sandbox
    host: Host
    watcher: Callable[[str], Watcher]
    policy: Policy

    def run(
        self, study: Study, everyone: Population, title: str, *, as_written: bool = False
    ) -> Run:
        """A study `as_written` is checked as `submit` checks it, unlike a variation of it."""
        rehearse_in = (lambda: nullcontext(self.sandbox)) if as_written else None
        parts = everyone.as_registered()
        named = dict(zip(study.sites or site_names(len(parts)), parts, strict=True))
        with self.watcher(title) as watcher:
            run = run_study(study, named, self.host, watcher, self.policy, rehearse_in, as_written)
        if run.failed_shards and "Traceback" in run.log:
            raise WardsumError(
                f"The code failed on a shard:\n{run.log}", "It must accept any rows, even none."
            )
        return run

    def outputs(self, model: TrainedModel, rows: Population) -> NDArray[Any]:
        return model.outputs(rows.table, confined(self.sandbox, own_code=True))

    def baselines(self, study: Study, everyone: Population) -> dict[str, Any]:
        """The same model with no noise: on all rows pooled, and at each site alone."""
        alone = dict.fromkeys(("privacy", "loss", "sites", "min_sites", "sites_per_round"))
        plain = {"evaluations": 1, "site_figures": False, "subgroups": (), "importance": False}
        study = study.changed(encryption=Masks(), **plain, **alone)
        bench = replace(self, policy=open_policy())

        def trained_on(rows: Population, title: str) -> dict[str, float | None]:
            return self._judge(bench.run(study, rows.pooled(), title), everyone).figures()

        singles = [
            trained_on(own, f"site {n} alone") for n, own in enumerate(everyone.by_site(), 1)
        ]
        return {"pooled": trained_on(everyone, "pooled"), "single_site": singles}

    def _judge(self, run: Run, everyone: Population) -> Metrics:
        """Each fit's model on all the patients whom that fit holds out."""
        manifest = run.result.manifest
        outcome, usable = manifest.task.outcome, select_rows(manifest.task, everyone.table)
        scorer = outcome.scorer(FINE_BINS)
        sums = np.zeros(scorer.size)
        for fit, model in run.evaluated.items():
            rows = everyone.take(manifest.split.held_out(everyone.split_points, fit, "") & usable)
            y = outcome.targets(with_derived(manifest.task, rows.table))
            outputs, chosen = outcome.judged(self.outputs(model, rows), y, rows.patients)
            sums += scorer.count(outputs, y[chosen], np.full(len(outputs), EXACT_UNIT)) / EXACT_UNIT
        return scorer.metrics(sums)
