"""Measuring on a site's rows, in the sandbox where code or a graph is involved.

What these return is still private: only the gate may call them.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.datasite.release.releases import RunFailed
from wardsum.errors import WardsumError
from wardsum.learning.metrics import Tally
from wardsum.learning.rows import Rows
from wardsum.learning.summation import Sample
from wardsum.privacy import noise
from wardsum.sandbox import Limits, Sandbox
from wardsum.study.code.job import Job, imported_modules
from wardsum.study.layout import Layout
from wardsum.study.manifest import Manifest, TensorSpec
from wardsum.study.messages import ReleaseId
from wardsum.study.policy import Policy
from wardsum.study.summations import class_logits, model_input
from wardsum.study.tensors import Tensors, byte_limit, digest_of, pack, under, unpack

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

# Of a shard's time, the part that its code may use; the rest is for clearing up after it.
_RUNNING_SHARE = 0.8
# Other ways of grouping rows into patients were seen to take up to 1.6 times as long as pairs.
_STEP_MARGIN = 2.5
_PADDING = -1  # The patient number of a row that costs the same work and adds nothing.


class Runs:
    def __init__(
        self,
        manifest: Manifest,
        site: str,
        rows: Rows,
        sandbox: Sandbox,
        policy: Callable[[], Policy],
        log: Callable[[str], None],
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._manifest, self._member = manifest, manifest.members[site]
        self._rows, self._sandbox = rows, sandbox
        self._policy, self._log, self._sleep = policy, log, sleep
        self._split: dict[int, tuple[Rows, Rows]] = {}
        self._step_seconds: float | None = None
        self._latent: dict[tuple[int, bytes], NDArray[np.float32]] = {}
        # For the owner alone: the latest evaluation's exact counts, and shards that gave nothing.
        self.own_tally, self.own_counts = Tally.fine(len(manifest.task.classes)), np.zeros(0)
        self.failed_shards = 0

    def update(self, release: ReleaseId, layout: Layout, inputs: Tensors) -> Floats:
        """How the submitted code changes the stage's tensors."""
        if self._member.email == self._manifest.kept_out:
            return np.zeros(layout.size)
        return self._train(release, layout, inputs, self._part(release, layout))

    def counts(self, release: ReleaseId, layout: Layout, inputs: Tensors) -> Integers:
        """The site's own sums. With noise, all of a patient's rows together weigh one unit."""
        rows = self._part(release, layout)
        numbers, sizes = rows.by_patient
        weights = np.full(len(rows), layout.stage.unit)
        if self._manifest.privacy:
            weights //= sizes[numbers]
        if layout.stage.kind == "statistics":
            return layout.moments.count(rows.x.reshape(-1, layout.moments.inputs), rows.y, weights)
        if layout.summation:
            sample = self._sample(release, layout, inputs, rows, weights)
            return layout.summation.count(sample, under(layout.stage.kind, inputs))
        logits = class_logits(self._manifest, self._predict(release, layout, inputs, rows), inputs)
        self.own_counts = self.own_tally.count_rows(logits, rows.y)
        return layout.tally.count(logits, rows.y, weights)

    def shards(self, release: ReleaseId, layout: Layout, inputs: Tensors) -> Iterator[Floats]:
        """Each shard's result, or zeros. Each starts on the clock, so none can time another."""
        assert self._manifest.privacy
        rows, count = self._part(release, layout), self._member.shards
        shards = [rows.take(rows.draws % count == shard) for shard in range(count)]
        self._sandbox.ready(sealed=True)
        start = time.monotonic()
        if not layout.stage.trains:
            self.own_counts = np.zeros(self.own_tally.size)
        for number, shard in enumerate(shards, 1):
            try:
                if layout.stage.trains:
                    yield self._train(release, layout, inputs, shard)
                else:
                    logits = self._predict(release, layout, inputs, shard)
                    unit = np.full(len(shard), layout.stage.unit)
                    self.own_counts += self.own_tally.count_rows(logits, shard.y)
                    yield layout.tally.count(logits, shard.y, unit) / layout.stage.unit
            except RunFailed:
                self.failed_shards += 1
                yield np.zeros(layout.size // layout.blocks)
            end = start + number * self._manifest.privacy.shard_seconds
            self._sleep(max(end - time.monotonic(), 0))

    def gradient(
        self, release: ReleaseId, layout: Layout, inputs: Tensors, earlier: Integers
    ) -> Integers:
        """The clipped gradients of a fresh sample of patients, summed by the site's own trainer."""
        privacy, rows = self._manifest.privacy, self._part(release, layout)
        assert privacy
        weights = under("model", inputs)
        if earlier.any():
            step = layout.descent(earlier, [self._member], release.fit)
            for name, change in layout.unflatten(step).items():
                weights[name] = (weights[name] + change).astype(np.float32)
        numbers, sizes = rows.by_patient
        chosen = noise.sample_patients(len(sizes), privacy.sampling_rate)[numbers]
        rate = privacy.sampling_rate * self._manifest.training_share(release.fit)
        sample = {
            "x": self._padded(model_input(self._manifest, rows.x[chosen], inputs), rate, 0),
            "y": self._padded(rows.y[chosen], rate, 0),
            "patients": self._padded(numbers[chosen], rate, _PADDING),
        }
        job = self._job("gradient", clip=layout.stage.clip, unit=layout.stage.unit)
        expected = {"sum": TensorSpec(shape=(layout.size,), dtype="int64")}
        if rows.table.patient_ids is None:
            return self._run(job, layout, weights, sample, expected)["sum"]
        # Patients with several rows take longer, so every step lasts as long as the slowest could.
        if self._step_seconds is None:
            blank = {name: self._padded(values[:0], rate, 0) for name, values in sample.items()}
            blank["patients"] = np.arange(len(blank["y"])) // 2
            self._sandbox.ready()
            start = time.monotonic()
            self._run(job, layout, weights, blank, expected)
            self._step_seconds = _STEP_MARGIN * (time.monotonic() - start)
        end = time.monotonic() + self._step_seconds
        total = self._run(job, layout, weights, sample, expected)["sum"]
        self._sleep(max(end - time.monotonic(), 0))
        return total

    def _part(self, release: ReleaseId, layout: Layout) -> Rows:
        manifest, kind = self._manifest, layout.stage.kind
        kept_out = self._member.email == manifest.kept_out
        if release.fit not in self._split:
            lots = (0, kept_out) if manifest.kept_out else manifest.fits[release.fit]
            self._split = {release.fit: self._rows.split(lots)}
        training, held_out = self._split[release.fit]
        if kind in ("train", "forest"):
            training = training.labelled(manifest.labelled)
        patients = len((held_out if kept_out else training).by_patient[1])
        # With noise this refusal would itself be a leak, so only the declared size is checked.
        if not manifest.privacy and patients < self._policy().min_patients:
            raise RunFailed("too-few-patients")
        return held_out if kind == "evaluate" else training

    def _sample(
        self, release: ReleaseId, layout: Layout, inputs: Tensors, rows: Rows, weights: Integers
    ) -> Sample:
        x, unit = rows.x, layout.stage.unit
        if layout.stage.kind == "forest":
            key = release.fit, digest_of(under("model", inputs))
            if key not in self._latent:
                self._latent = {key: self._predict(release, layout, inputs, rows)}
            x = self._latent[key]
        noised = bool(self._manifest.privacy)
        filtered, unknown = rows.excluded_patients if noised else rows.excluded_rows
        min_cell = 0 if noised else self._policy().min_cell
        excluded = filtered * unit, unknown * unit
        return Sample(x, rows.y, rows.table.frame, weights, unit, excluded, min_cell)

    def _train(self, release: ReleaseId, layout: Layout, inputs: Tensors, rows: Rows) -> Floats:
        stage, weights = layout.stage, under("model", inputs)
        # A seed makes a study repeatable. It reaches neither the noise nor the sampling.
        seed = repr((self._manifest.seed, self._member.email, release.fit, release.stage))
        job = self._job(
            stage.kind,
            tensors=stage.tensors,
            layer=stage.layer,
            round=release.round,
            rounds=stage.rounds,
            seed=int.from_bytes(hashlib.sha256(f"{seed}{release.round}".encode()).digest()[:4]),
            gpu=self._policy().use_gpu and not self._manifest.privacy,
            proximal=getattr(self._manifest.strategy, "mu", 0),
        )
        x = model_input(self._manifest, rows.x, inputs)
        given: Tensors = {"x": x, "y": rows.y, "class_weights": inputs["class_weights"]}
        expected = {name: self._manifest.tensors[name] for name in stage.tensors}
        trained = self._run(job, layout, weights, given, expected, rows.frame)
        update = np.empty(layout.size)
        with np.errstate(all="ignore"):
            for name, place in layout.places():
                np.subtract(
                    trained[name].ravel(), weights[name].ravel(), update[place], dtype=float
                )
        return update

    def _predict(
        self, release: ReleaseId, layout: Layout, inputs: Tensors, rows: Rows
    ) -> NDArray[np.float32]:
        x, job = model_input(self._manifest, rows.x, inputs), self._job("predict")
        if self._manifest.graph:
            x = self._padded(x, 1 - self._manifest.training_share(release.fit), 0)
        if not len(x):
            return np.zeros((0, self._manifest.outputs), np.float32)
        expected = {"logits": TensorSpec(shape=(len(x), self._manifest.outputs))}
        logits = self._run(job, layout, under("model", inputs), {"x": x}, expected)["logits"]
        return logits[: len(rows)]

    def _padded(self, values: NDArray[Any], rate: float, filler: int) -> NDArray[Any]:
        """Fill up to a public number of rows, so that the time taken does not count them."""
        expected = rate * self._member.rows
        spread = math.sqrt(expected * (1 - rate) * self._member.rows / self._member.patients)
        missing = max(math.ceil(1.5 * expected + 5 * spread) - len(values), 1)
        return np.concatenate([values, np.full((missing, *values.shape[1:]), filler, values.dtype)])

    def _job(self, action: str, **fields: object) -> Job:
        return Job.of(self._manifest, action, site=self._member.email, **fields)

    def _run(
        self,
        job: Job,
        layout: Layout,
        weights: Tensors,
        rows: Tensors,
        expected: dict[str, TensorSpec],
        frame: bytes = b"",
    ) -> Tensors:
        policy, privacy = self._policy(), self._manifest.privacy
        seconds, modules = policy.run_seconds, None
        if privacy and job.code:
            seconds, modules = (
                privacy.shard_seconds * _RUNNING_SHARE,
                imported_modules(job.code.source),
            )
        parts = {"job": job.to_bytes(), "weights": pack(weights), "rows": pack(rows)}
        limits = Limits(seconds, policy.run_memory_mb << 20, byte_limit(expected), gpu=job.gpu)
        outcome = self._sandbox.run(
            parts | ({"frame": frame} if frame else {}), limits, sealed_after=modules
        )
        title = f"[{layout.stage.kind}]"
        if outcome.log or outcome.failure:
            self._log(f"{title} {outcome.failure or 'output'}\n{outcome.log}")
        if outcome.output is None:
            raise RunFailed(outcome.failure or "crashed")
        try:
            return unpack(outcome.output, expected)
        except WardsumError as error:
            self._log(f"{title} bad-output\n{error}")
            raise RunFailed("bad-output") from None
