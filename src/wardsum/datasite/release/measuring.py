"""Having a method measure a site's rows. What comes of it is still private: it is for the gate."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.datasite.release.refusals import Refused, RunFailed
from wardsum.datasite.release.runs import RoundRunner, Runs
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.releases import Gradients
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import Floats, Integers, Tensors, digest_of
from wardsum.privacy import noise
from wardsum.study.messages import ReleaseId
from wardsum.study.stages import Stage


class Measurer:
    """One study's rows at one site."""

    def __init__(self, rows: Rows, runs: Runs) -> None:
        self.runs = runs
        self._manifest, self._site, self._rows = runs.manifest, runs.member.email, rows
        # The latest rows of each kind that a method read, and what they were prepared from.
        self._prepared: dict[str, tuple[object, Rows]] = {}
        self._own_flags: Tensors | None = None
        # For the owner alone: how many shards gave nothing.
        self.failed_shards = 0

    def begin(
        self, release: ReleaseId, stage: Stage, state: Tensors, memory: Tensors
    ) -> "Measurement":
        return Measurement(self, stage, RoundRunner(self.runs, release, stage, state, dict(memory)))

    def rows_for(self, release: ReleaseId, stage: Stage, state: Tensors) -> Rows:
        """Those that the method reads in this fit, as the methods before it have prepared them."""
        chain, method, least = self._manifest.chain, stage.method, self._site_min_cell()
        own = {k: state[k] for k in chain.specs if not k.startswith(f"{MODEL}/")}
        earlier = tuple(f"{other.name}/" for other in chain.before(method))
        prepared_by = digest_of({k: tensor for k, tensor in own.items() if k.startswith(earlier)})
        key = release.fit, method.name, least, prepared_by
        if self._prepared.get(method.reads, [None])[0] != key:
            rows = self._part(method, release.fit)
            if method.reads == "training":
                rows = rows.take(chain.keeps(rows, state, method))
            x = chain.inputs(rows.x, state, method)
            noised = bool(self._manifest.privacy)
            rows = replace(rows, x=x, unit=stage.unit, noised=noised, site_min_cell=least)
            self._prepared[method.reads] = key, rows
        rows = self._prepared[method.reads][1]
        if self._stands_alone():
            self._require_own_rules(rows, method, state)
        return rows

    def _part(self, method: Method, fit: int) -> Rows:
        if method.reads == "everyone":
            return self._rows
        held_out = self._manifest.split.held_out(self._rows.split_points, fit, self._site)
        return self._rows.take(held_out if method.reads == "held-out" else ~held_out)

    def _stands_alone(self) -> bool:
        """Whether it cannot count on the cohort's screening. With noise, a rule would leak."""
        alone = self.runs.policy().small_cells == "site" or not self._manifest.fixed_cohort
        return alone and not self._manifest.privacy

    def _site_min_cell(self) -> int:
        return max(self.runs.policy().min_cell, 1) if self._stands_alone() else 0

    def _require_own_rules(self, rows: Rows, method: Method, state: Tensors) -> None:
        screening = self._manifest.screening
        if not self._manifest.fixed_cohort:
            patients = len(np.unique(rows.patients[method.uses(rows)]))
            if method.reads == "training" and patients < self.runs.policy().min_patients:
                raise RunFailed("too-few-patients")
        elif method is not screening:
            self._own_flags = self._own_flags or screening.flags_at(self._rows, self._site)
            heeded = self._manifest.chain.view(screening, state)
            if any((own & ~heeded[name]).any() for name, own in self._own_flags.items()):
                raise Refused("The screening did not apply this site's own rules.")


@dataclass(frozen=True)
class Measurement:
    """One release. `runner` holds its state."""

    measurer: Measurer
    stage: Stage
    runner: RoundRunner

    @property
    def memory(self) -> Tensors:
        return {} if self.stage.manifest.privacy else self.runner.memory

    def disclosed(self) -> Tensors:
        return self.stage.manifest.chain.disclosed(self.stage.method, self.runner.state)

    def is_needless(self) -> bool:
        method = self.stage.method
        return method.finished(self.stage.manifest.chain.view(method, self.runner.state))

    def whole(self) -> NDArray[Any]:
        return self._measure(self._rows())

    def by_shard(self) -> Iterator[Floats]:
        """Each shard's result, or zeros. Each starts on the clock, so none can time another."""
        privacy, runs = self.stage.manifest.privacy, self.measurer.runs
        assert privacy
        rows, count = self._rows(), runs.member.shards
        shards = [rows.take(rows.random_bits % count == shard) for shard in range(count)]
        runs.sandbox.ready(sealed=True)
        start = time.monotonic()
        for number, shard in enumerate(shards, 1):
            self.runner.memory = {}
            try:
                yield self._measure(shard)
            except RunFailed:
                self.measurer.failed_shards += 1
                yield np.zeros(self.stage.release.size)
            runs.sleep(max(start + number * privacy.shard_seconds - time.monotonic(), 0))

    def on_a_sample(self, earlier: Integers) -> Integers:
        """Of a fresh sample of patients, after the local steps whose noised sum is `earlier`."""
        release, rows, runner = self.stage.release, self._rows(), self.runner
        assert isinstance(release, Gradients)
        if earlier.any():
            patients = self.stage.patients([runner.runs.member], runner.release.fit)
            sums = np.multiply(earlier, self.stage.step_size, dtype=float)
            step = release.unflatten(release.descent(sums, patients))
            moved = {f"{MODEL}/{k}": runner.state[f"{MODEL}/{k}"] + v for k, v in step.items()}
            state = runner.state | {name: tensor.astype("f4") for name, tensor in moved.items()}
            runner = replace(runner, state=state)
        numbers, sizes = rows.by_patient
        chosen = noise.sample_patients(len(sizes), release.sampling_rate)[numbers]
        return self._measure(rows.take(chosen), runner)

    def _rows(self) -> Rows:
        return self.measurer.rows_for(self.runner.release, self.stage, self.runner.state)

    def _measure(self, rows: Rows, runner: RoundRunner | None = None) -> NDArray[Any]:
        method, runner = self.stage.method, runner or self.runner
        return method.measure(rows, self.stage.manifest.chain.view(method, runner.state), runner)
