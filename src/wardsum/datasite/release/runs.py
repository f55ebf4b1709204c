"""Running a study's code or graph in the sandbox, on behalf of a method."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.datasite.release.handing import Column, Parts, as_files, column, frame_part, row_parts
from wardsum.datasite.release.pacing import Pacer
from wardsum.datasite.release.refusals import RunFailed
from wardsum.errors import WardsumError
from wardsum.learning.findings import Metrics
from wardsum.learning.methods.chain import CLASS_WEIGHTS, MODEL, for_model
from wardsum.learning.methods.releases import Gradients
from wardsum.learning.outcomes.outcome import FINE_BINS
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import (
    Floats,
    Integers,
    Tensors,
    TensorSpec,
    byte_limit,
    digest_of,
    pack,
    prefixed,
    require_short_header,
    require_specs,
    under,
    unpack,
)
from wardsum.sandbox import Limits, Outcome, Sandbox
from wardsum.study.code.job import CORRECTION, GRADIENT, STATE, WORKED, Job
from wardsum.study.manifest import Manifest
from wardsum.study.messages import ReleaseId
from wardsum.study.needs import predicts_in_batches
from wardsum.study.policy import Policy
from wardsum.study.stages import Stage
from wardsum.study.terms import Member

# Of a shard's time, the part that its code may use; the rest is for clearing up after it.
RUNNING_SHARE = 0.8
# A graph that kept to its time on blank rows is not to be stopped for the machine's being busy.
GRAPH_PATIENCE = 10
_PADDING = -1  # The patient number of a row that costs the same work and adds nothing.


@dataclass
class Runs:
    """What lasts from round to round of one study at one site."""

    manifest: Manifest
    member: Member
    sandbox: Sandbox
    policy: Callable[[], Policy]
    log: Callable[[str], None]
    pacer: Pacer = field(default_factory=Pacer)
    # On blank rows the site times its own work, so submitted code does not run.
    blank: bool = False

    # With a fit and a stage, it names the runs that may share a process.
    token: object = field(default_factory=object)
    reused: dict[object, NDArray[Any]] = field(default_factory=dict)
    # For the owner alone: the latest evaluation of each fit, with its round and attempt.
    own_sums: dict[int, tuple[ReleaseId, Floats]] = field(default_factory=dict)

    def own_metrics(self) -> Metrics | None:
        """Exact, on this site's held-out patients."""
        sums = [own for _, own in self.own_sums.values()]
        scorer = self.manifest.task.outcome.scorer(FINE_BINS)
        return scorer.metrics(np.sum(sums, axis=0)) if sums else None


@dataclass
class RoundRunner:
    """A method's `Runner` for one release."""

    runs: Runs
    release: ReleaseId
    stage: Stage
    state: Tensors
    memory: Tensors

    @property
    def site(self) -> str:
        return self.runs.member.email

    def train(self, rows: Rows, tensors: Sequence[str], **job: Any) -> Tensors:
        return self._train(rows, tensors, {}, job)

    def train_corrected(
        self, rows: Rows, tensors: Sequence[str], corrections: Tensors
    ) -> tuple[Tensors, Tensors]:
        answer = self._train(rows, tensors, corrections, {})
        return {name: answer[name] for name in tensors}, under(GRADIENT, answer)

    def _train(
        self, rows: Rows, tensors: Sequence[str], corrections: Tensors, job: dict[str, Any]
    ) -> Tensors:
        manifest = self.runs.manifest
        fields: dict[str, Any] = {
            "action": "train",
            "tensors": tensors,
            "round": self.release.round,
            "rounds": self.stage.rounds,
            "seed": self._seed(),
            "gpu": self.runs.policy().use_gpu and not manifest.privacy,
        }
        expected = {name: manifest.chain.setup.tensors[name] for name in tensors}
        beside = {CLASS_WEIGHTS: self.state[CLASS_WEIGHTS]} | prefixed(CORRECTION, corrections)
        expected |= prefixed(GRADIENT, {name: expected[name] for name in corrections})
        reuse = not manifest.privacy
        given = row_parts(rows, self._labelled(rows), beside, reuse="train" if reuse else "")
        given = {**given, **frame_part(rows, reuse=reuse)}
        return self._run(self._job(**fields | job), given, expected)

    def built_weights(self) -> Tensors:
        """Those that the code and the seed give. No row is there."""
        manifest = self.runs.manifest
        job = self._job("build", seed=manifest.seed)
        return self._run(job, {"rows": pack({})}, manifest.chain.setup.tensors)

    def outputs(self, rows: Rows, reuse: bool = False) -> NDArray[Any]:
        if not reuse:
            return self._outputs(rows)
        key = self.release.fit, self.stage.method.name, digest_of(under(MODEL, self.state))
        if key not in self.runs.reused:
            self.runs.reused = {key: self._outputs(rows)}
        return self.runs.reused[key]

    def gradients(self, rows: Rows) -> Integers:
        release, runs = self.stage.release, self.runs
        assert isinstance(release, Gradients)
        rate = release.sampling_rate * runs.manifest.split.training_share(self.release.fit)
        count = runs.member.sample_rows(rate)
        columns = self._labelled(rows) | {"patients": (rows.by_patient[0].__getitem__, _PADDING)}
        sample = row_parts(rows, columns, {}, least=count)
        job = self._job("gradient", clip=release.clip, unit=self.stage.unit, usual_rows=count)
        expected = {"sum": TensorSpec(shape=(release.size,), dtype="int64")}
        return self._run(job, sample, expected)["sum"]

    def show_owner(self, sums: Floats) -> None:
        """The shards of one release add up."""
        release, earlier = self.runs.own_sums.get(self.release.fit, (None, sums))
        total = earlier + sums if release == self.release else sums
        self.runs.own_sums[self.release.fit] = self.release, total

    def _labelled(self, rows: Rows) -> dict[str, Column]:
        targets = partial(
            self.runs.manifest.chain.targets, state=self.state, method=self.stage.method
        )
        return {"x": column(rows, "x", for_model), "y": column(rows, "y", targets)}

    def _outputs(self, rows: Rows) -> NDArray[Any]:
        if not (rows.space and predicts_in_batches(self.runs.manifest)):
            return self._in_one_run(rows)

        def of_batch(batch: slice) -> NDArray[Any]:
            chosen = np.zeros(len(rows), bool)
            chosen[batch] = True
            return self._in_one_run(rows.take(chosen))

        assert self.runs.manifest.model
        return rows.computed(of_batch, work=4 * self.runs.manifest.model.outputs)

    def _in_one_run(self, rows: Rows) -> NDArray[Any]:
        manifest, count = self.runs.manifest, len(rows)
        assert manifest.model
        finish = partial(manifest.chain.outputs, state=self.state, method=self.stage.method)
        if manifest.model.built_in:
            read, _ = column(rows, "x", lambda x: finish(for_model(x)))
            return rows.computed(read, work=4 * manifest.task.input_shape[0])
        if manifest.model.graph:
            training = manifest.split.training_share(self.release.fit)
            rate = 1 - training if self.stage.method.reads == "held-out" else training
            count = max(count, self.runs.member.sample_rows(rate))
        outputs = np.zeros((0, manifest.model.outputs), np.float32)
        if count:
            expected = {"logits": TensorSpec(shape=(count, manifest.model.outputs))}
            inputs, reuse = (
                {"x": column(rows, "x", for_model)},
                "" if manifest.privacy else "predict",
            )
            given = row_parts(rows, inputs, {}, least=count, reuse=reuse)
            outputs = self._run(self._job("predict"), given, expected)["logits"]
        return rows.computed(lambda batch: finish(outputs[batch]))

    def _seed(self) -> int:
        """It makes a study repeatable, and reaches neither the noise nor the sampling."""
        manifest, release = self.runs.manifest, self.release
        step = [method.name for method in manifest.steps if method.rounds].index(
            self.stage.method.name
        )
        text = f"{(manifest.seed, self.site, release.fit, step)}{release.round}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])

    def _job(self, action: str, **fields: object) -> Job:
        return Job.of(self.runs.manifest, action, site=self.site, **fields)

    def _run(self, job: Job, rows: Parts, expected: Mapping[str, TensorSpec]) -> Tensors:
        runs = self.runs
        policy, privacy = runs.policy(), runs.manifest.privacy
        seconds, modules = policy.run_seconds, None
        if privacy and job.code:
            seconds = privacy.shard_seconds * RUNNING_SHARE
            modules = job.code.imports
        elif job.graph:
            job = job.changed(timed=True)
            seconds *= 1 if runs.blank else GRAPH_PATIENCE
            expected = {**expected, WORKED: TensorSpec(shape=(), dtype="float64")}
        weights = pack(under(MODEL, self.state))
        parts = {"job": job.to_bytes(), "weights": weights, **as_files(rows)}
        if job.state_bytes and STATE in self.memory:
            parts[STATE] = self.memory.pop(STATE).tobytes()
        most = byte_limit(expected) + job.state_bytes
        threads = 1 if privacy else policy.threads
        limits = Limits(seconds, policy.run_memory_mb << 20, most, gpu=job.gpu, threads=threads)
        repeats = job.code and job.tensors and self.stage.rounds > 1 and not privacy
        series = (runs.token, self.release.fit, self.release.stage) if repeats else None
        if job.code and runs.blank:
            outcome = Outcome(_any_answer(expected), None, "")
        else:
            with runs.pacer.lending(seconds) if job.code else nullcontext():
                outcome = runs.sandbox.run(parts, limits, sealed_after=modules, series=series)
        if series and self.release.round == self.stage.rounds:
            runs.sandbox.end_series(series)
        title = f"[{self.stage.method.name}]"
        if outcome.log or outcome.failure:
            runs.log(f"{title} {outcome.failure or 'output'}\n{outcome.log}")
        if outcome.output is None:
            raise RunFailed(outcome.failure or "crashed")
        try:
            require_short_header(outcome.output, expected)
            tensors = unpack(outcome.output)
            if STATE in tensors and 0 < tensors[STATE].nbytes <= job.state_bytes:
                self.memory[STATE] = tensors.pop(STATE)
            require_specs(tensors, expected)
        except WardsumError as error:
            runs.log(f"{title} bad-output\n{error}")
            raise RunFailed("bad-output") from None
        if job.timed:
            runs.pacer.clock.count(float(tensors.pop(WORKED)))
        return tensors


def _any_answer(expected: Mapping[str, TensorSpec]) -> bytes:
    """Zeros, or values that could be foreseen, might be quicker to handle than a real one."""
    random = np.random.default_rng()
    return pack({k: np.asarray(random.random(s.shape), s.dtype) for k, s in expected.items()})
