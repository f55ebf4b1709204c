"""Trying a request on mock rows, so that an owner can watch it before any patient meets it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from wardsum.data.table import Table
from wardsum.datasite.release.measuring import Measurement, Measurer
from wardsum.datasite.release.noised import NoisedMeasurement
from wardsum.datasite.release.refusals import RunFailed
from wardsum.datasite.release.runs import Runs
from wardsum.datasite.release.scripts import run_script
from wardsum.displayed import html
from wardsum.learning.methods.releases import Gradients
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import Tensors
from wardsum.record import Record
from wardsum.sandbox import Sandbox
from wardsum.study.manifest import Manifest
from wardsum.study.messages import OwnMock, ReleaseId
from wardsum.study.policy import Policy
from wardsum.study.request import Request
from wardsum.text import counted, visible

_SECONDS = 120


class Trial(Record):
    passed: bool
    lines: list[str]
    log: str

    def _repr_html_(self) -> str:
        return html("trial", self)


@dataclass(frozen=True)
class _Rehearsal:
    request: Request
    site: str
    mock: Table
    sandbox: Sandbox
    policy: Policy
    own_mock: OwnMock | None
    log: list[str] = field(default_factory=list)

    def script(self) -> tuple[list[str], bool]:
        data = self.own_mock.data if self.own_mock else self.mock
        outputs = run_script(
            self.request, self.site, data, self.sandbox, self.policy, self.log.append
        )
        files = outputs.files.items() if outputs else ()
        lines = [f"It wrote {name}: {counted(len(content), 'byte')}." for name, content in files]
        return lines, outputs is not None

    def study(self) -> tuple[list[str], bool]:
        manifest, lines = self.request.manifest, list[str]()
        member, state = manifest.members[self.site], manifest.chain.start(_any_weights(manifest))
        runs = Runs(manifest, member, self.sandbox, lambda: self.policy, self.log.append)
        measurer = Measurer(Rows.of(manifest.task, self.mock, b""), runs)
        for index, stage in enumerate(self.request.study.stages):
            if stage.part != "sums":
                continue
            release, name = ReleaseId(fit=0, stage=index, round=1, attempt=0), stage.method.name
            try:
                _measure(measurer.begin(release, stage, state, {}))
            except RunFailed as failure:
                return [*lines, f"The {name} step failed: {failure.category}."], False
            lines.append(f"The {name} step gave {counted(stage.size, 'number')}, as declared.")
        return lines, True


_BY_KIND: dict[str, Callable[[_Rehearsal], tuple[list[str], bool]]] = {
    "study": _Rehearsal.study,
    "one-off": _Rehearsal.script,
}


def trial(
    request: Request,
    site: str,
    mock: Table,
    sandbox: Sandbox,
    policy: Policy,
    own_mock: OwnMock | None = None,
) -> Trial:
    lenient = {"min_patients": 1, "small_cells": "cohort"}
    policy = policy.changed(run_seconds=min(policy.run_seconds, _SECONDS), **lenient)
    rehearsal = _Rehearsal(request, site, mock, sandbox, policy, own_mock)
    lines, passed = _BY_KIND[request.terms.kind](rehearsal)
    return Trial(passed=passed, lines=lines, log=visible("\n".join(rehearsal.log), lines=True))


def _measure(measurement: Measurement) -> None:
    stage = measurement.stage
    if isinstance(stage.release, Gradients):
        NoisedMeasurement(measurement).on_a_sample(np.zeros(stage.size, np.int64))
    elif stage.by_shard:
        list(NoisedMeasurement(measurement).by_shard(lambda result: np.zeros(0, np.int64)))
    else:
        measurement.whole()
    if measurement.measurer.failed_shards:
        raise RunFailed("crashed")


def _any_weights(manifest: Manifest) -> Tensors:
    """The true ones come only with the first round."""
    random, weights = np.random.default_rng(0), {}
    for name, spec in manifest.chain.setup.tensors.items():
        values = np.ones(spec.shape) if spec.buffer else random.normal(0, 0.05, spec.shape)
        weights[name] = np.asarray(values, spec.dtype)
    return weights
