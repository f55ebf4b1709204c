"""Measuring for a release with noise, in parts that `pacing` holds to their slots."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wardsum.datasite.release.blanks import Blank
from wardsum.datasite.release.measuring import Measurement, Measurer
from wardsum.datasite.release.pacing import Pacer, Part
from wardsum.datasite.release.refusals import RunFailed
from wardsum.datasite.release.runs import RUNNING_SHARE, Runs
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.releases import Gradients
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import Floats, Integers
from wardsum.privacy import noise

T = TypeVar("T")
ToGrid = Callable[[Floats], Integers]

# A padded step is the same work for any rows. With patient ids, other ways of grouping rows were
# seen to take up to 1.6 times as long as pairs.
_STEP_MARGIN, _GROUPED_STEP_MARGIN = 1.2, 2.5
_FORK_SECONDS, _DRAW_SECONDS, _LOG_SECONDS = 0.02, 0.002, 0.1


@dataclass(frozen=True)
class NoisedMeasurement:
    measurement: Measurement

    def warm(self) -> AbstractContextManager[None]:
        """An idle sandbox rests, and waking it would show how long ago a run had ended."""
        stage = self.measurement.stage
        if not stage.manifest.model or stage.manifest.model.built_in:
            return nullcontext()
        return self._runs.sandbox.kept_warm(sealed=stage.by_shard)

    def whole(self) -> NDArray[Any]:
        part = self._part()
        part = replace(part, case=(part.case, self.measurement.backlog()))
        return self._paced(part, Measurement.of)

    def on_a_sample(self, earlier: Integers) -> Integers:
        """Of a fresh sample of patients, after the local steps whose noised sum is `earlier`."""
        release, rows = self.measurement.stage.release, self.measurement.rows()
        assert isinstance(release, Gradients)
        moved, part = _after_steps(self.measurement, earlier), self._part()

        def sample(rows: Rows) -> Rows:
            numbers, sizes = rows.by_patient
            return rows.take(noise.sample_patients(len(sizes), release.sampling_rate)[numbers])

        def rehearsal(blank: Blank) -> Callable[[], object]:
            measurement = _on_blank(moved, blank)
            rows = measurement.rows()
            return lambda: measurement.of(sample(rows))

        is_sliced = rows.y.ndim == 4  # A scan's slices may be one patient's rows.
        margin = _GROUPED_STEP_MARGIN if rows.has_ids or is_sliced else _STEP_MARGIN
        drawn = cache(partial(sample, rows))  # A second try must not draw again.
        part = replace(part, margin=margin, slack=_FORK_SECONDS)
        return self._runs.pacer.run(part, lambda: moved.of(drawn()), rehearsal)

    def by_shard(self, to_grid: ToGrid) -> Iterator[Integers]:
        """Each shard's result, or zeros. Each starts on the clock, so none can time another."""
        runs, privacy = self._runs, self.measurement.stage.manifest.privacy
        assert privacy
        count, lent = runs.member.shards, privacy.shard_seconds * RUNNING_SHARE

        def deal(measurement: Measurement, rows: Rows) -> list[Rows]:
            places = rows.random_bits % count
            return [rows.take(places == shard) for shard in range(count)]

        def rehearsal(blank: Blank) -> Callable[[], object]:
            measurement = _on_blank(self.measurement, blank)
            rows = measurement.rows()
            largest = blank.member.sample_rows(1 / count)
            return partial(_shard, measurement, rows.take(np.arange(len(rows)) < largest), to_grid)

        shards = self._paced(replace(self._part(), name="dealing patients into shards"), deal)
        part = replace(self._part(), slack=privacy.shard_seconds - lent, lent=lent)
        latest: dict[bool, list[str]] = {}
        while shards:  # What each has stored is freed as it goes.
            work = partial(_shard, self.measurement, shards.pop(0), to_grid)
            result, failed, printed = runs.pacer.run(part, self._repeatable(work), rehearsal)
            self.measurement.measurer.failed_shards += failed
            latest |= {failed: printed} if printed else {}
            yield result
        # Writing takes as long as the code likes, so one failed and one other shard speak for all.
        with runs.pacer.slot(Part("keeping the log", slack=_LOG_SECONDS)):
            for printed in latest.values():
                runs.log("\n".join(printed))

    def noise(self, draw: Callable[[], Integers]) -> Integers:
        """Larger noise takes longer to draw."""
        part = Part("drawing noise", self._part().case, margin=1.5, slack=_DRAW_SECONDS)
        return self._runs.pacer.run(part, draw, lambda blank: draw)

    @property
    def _runs(self) -> Runs:
        return self.measurement.runner.runs

    def _part(self) -> Part:
        """It is rehearsed anew under other limits, so that they fail on blank rows first."""
        release, policy = self.measurement.runner.release, self._runs.policy()
        case = release.fit, release.stage, policy.run_seconds, policy.run_memory_mb
        return Part(f"the {self.measurement.stage.method.name} step", case)

    def _paced(self, part: Part, work: Callable[[Measurement, Rows], T]) -> T:
        def ready(measurement: Measurement) -> Callable[[], T]:
            return partial(work, measurement, measurement.rows())

        def rehearsal(blank: Blank) -> Callable[[], T]:
            return ready(_on_blank(self.measurement, blank))

        return self._runs.pacer.run(part, self._repeatable(ready(self.measurement)), rehearsal)

    def _repeatable(self, work: Callable[[], T]) -> Callable[[], T]:
        """A second try adds nothing more to the owner's own figures."""
        runs, before = self._runs, dict(self._runs.own_sums)

        def afresh() -> T:
            runs.own_sums.clear()
            runs.own_sums.update(before)
            return work()

        return afresh


def _shard(
    measurement: Measurement, rows: Rows, to_grid: ToGrid
) -> tuple[Integers, bool, list[str]]:
    """Its result, whether it failed, and what it printed."""
    printed, runner = list[str](), measurement.runner
    runner = replace(runner, runs=replace(runner.runs, log=printed.append), memory={})
    try:
        return to_grid(replace(measurement, runner=runner).of(rows)), False, printed
    except RunFailed:
        return np.zeros(measurement.stage.release.size, np.int64), True, printed


def _after_steps(measurement: Measurement, earlier: Integers) -> Measurement:
    stage, runner = measurement.stage, measurement.runner
    assert isinstance(stage.release, Gradients)
    if not earlier.any():
        return measurement
    patients = stage.patients([runner.runs.member], runner.release.fit)
    sums = np.multiply(earlier, stage.step_size, dtype=float)
    step = stage.release.unflatten(stage.release.descent(sums, patients))
    moved = {f"{MODEL}/{k}": runner.state[f"{MODEL}/{k}"] + v for k, v in step.items()}
    state = runner.state | {name: tensor.astype("f4") for name, tensor in moved.items()}
    return replace(measurement, runner=replace(runner, state=state))


def _on_blank(measurement: Measurement, blank: Blank) -> Measurement:
    runner, real = measurement.runner, measurement.runner.runs
    pacer = Pacer(real.pacer.clock)
    runs = Runs(real.manifest, blank.member, real.sandbox, real.policy, real.log, pacer, blank=True)
    return Measurer(blank.rows, runs).begin(runner.release, runner.stage, runner.state, {})
