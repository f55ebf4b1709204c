"""`wardsum researcher try`: a study on the sites' mock data, before any owner is asked."""

import math
from functools import partial

import numpy as np

from wardsum.data.schema.mock import mock_table
from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.learning.methods.releases import RowSums
from wardsum.record import Record
from wardsum.researcher.client import Researcher
from wardsum.researcher.planning import calibration
from wardsum.researcher.running.watching import Watcher
from wardsum.sandbox.choosing import own_sandbox
from wardsum.simulator.cohort import LocalSites, run_study
from wardsum.simulator.population import Population
from wardsum.simulator.site import open_policy
from wardsum.study.definition import Study
from wardsum.study.request import StudyRequest
from wardsum.text import visible

_MOCK_ROWS, _ROUNDS = 200, 2
# Of large scans there are fewer, but enough to hold some out.
_MOCK_VALUES, _FEWEST_MOCK_ROWS = 1 << 24, 10


class Trial(Record):
    """What the real study would release and cost, and what its code printed on mock rows."""

    sites: list[str]
    parameters: int
    rounds: int
    upload_bytes_per_site: int
    epsilon: dict[str, float] | None
    expected_noise: dict[str, float]
    lines: list[str]
    log: str

    def __str__(self) -> str:
        printed = ["The code printed:", self.log] if self.log else []
        return visible("\n".join([*printed, *self.lines]), lines=True)

    def _repr_html_(self) -> str:
        return html("trial", self)


def try_study(researcher: Researcher, study: Study) -> Trial:
    with own_sandbox() as sandbox:
        offers = researcher.offers(study.dataset, study.sites)
        request = researcher.plan(study, sandbox=sandbox).request
        manifest = request.manifest
        parts = {}
        for seed, (site, offer) in enumerate(offers.items()):
            fitting = max(_MOCK_VALUES // math.prod(offer.columns.image or ()), _FEWEST_MOCK_ROWS)
            table = mock_table(offer.columns, min(offer.rows, _MOCK_ROWS, fitting), seed)
            parts[site] = Population(
                table, np.zeros(len(table), np.int64), np.linspace(0, 1, len(table), False)
            )
        short = study.changed(rounds=min(_ROUNDS, manifest.main.rounds), folds=None, evaluations=1)
        host = partial(LocalSites, sandbox=sandbox)
        run = run_study(short, parts, host, Watcher(), open_policy())
    if failed := run.failed_shards:
        raise WardsumError(
            f"{failed} shards failed, and at a site each would silently count as zero:\n{run.log}",
            "The code must accept any number of rows, even none, within shard_seconds.",
        )
    epsilon = {site: request.epsilon(site) or 0 for site in offers} if manifest.privacy else None
    noise = _expected_noise(request) if manifest.privacy else {}
    return Trial(
        sites=list(offers),
        parameters=request.parameters,
        rounds=manifest.main.rounds,
        upload_bytes_per_site=request.upload_bytes,
        epsilon=epsilon,
        expected_noise=noise,
        lines=[
            "It runs on mock data, and the sites' policies allow it. This would leave each site:",
            *(f"  {line}" for line in request.what_leaves()),
            *request.protection(),
            *request.limits_on_rows(),
            *(f"It costs ε = {value:.3g} at {site}." for site, value in (epsilon or {}).items()),
            *(f"Expected noise {_WORDS[name]}: ±{value:.3g}." for name, value in noise.items()),
        ],
        log=run.log,
    )


_WORDS = {
    "update": "on each value of a round's mean update, as a share of the clip",
    "signal": "over all rounds, as a multiple of the largest possible mean update",
    "count": "on each count, in patients",
}


def _expected_noise(request: StudyRequest) -> dict[str, float]:
    noise, main, last = {}, request.main_stage, request.stages[-1]
    if not isinstance(main.release, RowSums):
        noise["update"] = calibration.relative_noise(main)
        noise["signal"] = noise["update"] * (request.parameters / main.rounds) ** 0.5
    if last is not main or not noise:
        noise["count"] = last.total_noise(request.manifest.cohort)
    return noise
