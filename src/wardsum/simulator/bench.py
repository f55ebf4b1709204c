"""Running studies on a population, and judging their models exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError
from wardsum.learning.encoding import encode_labels, select_rows
from wardsum.learning.metrics import Metrics, Tally
from wardsum.researcher.reporting.results import Result, figures
from wardsum.researcher.running.watching import Watcher
from wardsum.sandbox import Sandbox
from wardsum.sandbox.predicting import predict
from wardsum.simulator.cohort import Holdings, Sites, run_study, site_names
from wardsum.simulator.population import Population
from wardsum.study.definition import Study
from wardsum.study.manifest import Request
from wardsum.study.settings import Masks

Fold = tuple[float, float]


@dataclass(frozen=True)
class Bench:
    sandbox: Sandbox
    host: Callable[[Request, Holdings], Sites]
    watcher: Callable[[str], Watcher]

    def train(self, study: Study, everyone: Population, fold: Fold, title: str) -> Result:
        parts = everyone.by_site()
        named = dict(zip(site_names(len(parts)), parts, strict=True))
        with self.watcher(title) as watcher:
            result, link = run_study(study, named, self.host, watcher, fold)
        if any(link.failed_shards.values()) and "Traceback" in link.log:
            raise WardsumError(
                f"The code failed on a shard:\n{link.log}", "It must accept any rows, even none."
            )
        return result

    def scores(self, result: Result, rows: Population) -> NDArray[np.float64]:
        """Each row's probability of each class."""
        return predict(result.model, rows.table, self.sandbox, None).iloc[:, 3:].to_numpy(float)

    def judge(
        self, results: Sequence[Result], everyone: Population, folds: Sequence[Fold]
    ) -> Metrics:
        task = results[0].manifest.task
        tally, usable = Tally.fine(len(task.classes)), select_rows(task, everyone.table)
        counts = np.zeros(tally.size)
        for result, fold in zip(results, folds, strict=True):
            rows = everyone.take(everyone.held_out(fold) & usable)
            if result.manifest.kept_out:
                place = site_names(everyone.sites.max() + 1).index(result.manifest.kept_out)
                rows = everyone.take((everyone.sites == place) & usable)
            logits, labels = (
                np.log(self.scores(result, rows).clip(1e-300)),
                encode_labels(task, rows.table),
            )
            counts += tally.count_rows(logits, labels)
        return tally.metrics(counts)

    def cross_validate(
        self, study: Study, everyone: Population, folds: Sequence[Fold], title: str
    ) -> list[Result]:
        """Each fold is a study of its own, so ε is that of one model."""
        titles = [
            f"{title}, fold {n + 1} of {len(folds)}" if folds[1:] else title
            for n in range(len(folds))
        ]
        return [self.train(study, everyone, *each) for each in zip(folds, titles, strict=True)]

    def baselines(
        self, study: Study, everyone: Population, folds: Sequence[Fold]
    ) -> dict[str, Any]:
        """The same model with no noise: on all rows pooled, and at each site alone."""
        alone = dict.fromkeys(("privacy", "loss", "min_sites", "sites_per_round", "kept_out"))
        study = study.changed(encryption=Masks(), evaluations=1, site_figures=False, **alone)

        def trained_on(rows: Population, title: str) -> dict[str, float | None]:
            results = self.cross_validate(study, rows.pooled(), folds, title)
            return figures(self.judge(results, everyone, folds))

        singles = [
            trained_on(own, f"site {n} alone") for n, own in enumerate(everyone.by_site(), 1)
        ]
        return {"pooled": trained_on(everyone, "pooled"), "single_site": singles}
