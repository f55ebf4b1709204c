"""Trying a request on mock rows, so that an owner can watch it before any patient meets it."""

import numpy as np

from wardsum.data.table import Table
from wardsum.datasite.release.releases import RunFailed
from wardsum.datasite.release.runs import Runs
from wardsum.datasite.release.scripts import run_script
from wardsum.learning.rows import Rows
from wardsum.record import Record
from wardsum.sandbox import Sandbox
from wardsum.study.layout import Layout
from wardsum.study.manifest import Manifest, OneOff
from wardsum.study.messages import ReleaseId, starting_inputs
from wardsum.study.policy import Policy
from wardsum.text import counted, visible

_SECONDS = 120


class Trial(Record):
    passed: bool
    lines: list[str]
    log: str


def trial(
    terms: Manifest | OneOff, site: str, mock: Table, sandbox: Sandbox, policy: Policy
) -> Trial:
    log: list[str] = []
    policy = policy.model_copy(
        update={"min_patients": 0, "run_seconds": min(policy.run_seconds, _SECONDS)}
    )
    if isinstance(terms, OneOff):
        outputs = run_script(terms, site, mock, sandbox, policy, log.append)
        files = outputs.files.items() if outputs else ()
        lines = [f"It wrote {name}: {counted(len(content), 'byte')}." for name, content in files]
        passed = outputs is not None
    else:
        runs = Runs(
            terms,
            site,
            Rows.of(terms.task, mock, b""),
            sandbox,
            lambda: policy,
            log.append,
            lambda _: None,
        )
        lines, passed = _each_stage(terms, runs)
    return Trial(passed=passed, lines=lines, log=visible("\n".join(log), lines=True))


def _each_stage(manifest: Manifest, runs: Runs) -> tuple[list[str], bool]:
    # The true starting weights come only with the first round.
    random = np.random.default_rng(0)
    weights = {
        name: (np.ones(spec.shape) if spec.buffer else random.normal(0, 0.05, spec.shape)).astype(
            spec.dtype
        )
        for name, spec in manifest.tensors.items()
    }
    inputs, lines = starting_inputs(manifest, weights), list[str]()
    for index, stage in manifest.stages_of(0).items():
        layout, release = Layout(manifest, stage), ReleaseId(fit=0, stage=index, round=1, attempt=0)
        try:
            if layout.source == "shards":
                list(runs.shards(release, layout, inputs))
            elif layout.source == "gradient":
                runs.gradient(release, layout, inputs, np.zeros(layout.size, np.int64))
            else:
                (runs.update if stage.trains else runs.counts)(release, layout, inputs)
            if runs.failed_shards:
                raise RunFailed("crashed")
        except RunFailed as failure:
            return [*lines, f"The {stage.kind} stage failed: {failure.category}."], False
        lines.append(f"The {stage.kind} stage gave {counted(layout.size, 'number')}, as declared.")
    return lines, True
