"""The round loop: call the cohort, open the sum, move the study on, checkpoint."""

import hashlib
import random
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Protocol

from wardsum.crypto.adder import Adder
from wardsum.crypto.fixed_point import Words, signed
from wardsum.crypto.masks import StudyKey
from wardsum.errors import WardsumError
from wardsum.protocol.identity import Signed
from wardsum.researcher.planning.keys import Keys
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.progress import Progress, Step
from wardsum.study.acceptance import Acceptance, standing_apart
from wardsum.study.course import Course
from wardsum.study.messages import SUM, Call, ReleaseId
from wardsum.study.stages import Stage


class SitesLost(Exception):  # noqa: N818
    """These did not answer in time, and the study may go on without them."""

    def __init__(self, sites: Collection[str]) -> None:
        self.sites = tuple(sites)


class SiteFailed(WardsumError):  # noqa: N818
    """A site answered with a failure, which uses up the attempt."""


class Link(Protocol):
    """The way to the cohort: over the aggregator, or directly in the simulator."""

    def acceptances(self) -> dict[str, Signed]:
        """Wait for enough sites, and return each one's checked acceptance."""

    def exchange(self, call: Call, body: bytes, adder: Adder, size: int, last_try: bool) -> bytes:
        """Send the call and return the sum. It may raise `SitesLost`, but not on the `last_try`."""

    def forget(self, call: Call) -> None:
        """The attempt is checkpointed, so its sum may go."""


class RoundLoop:
    def __init__(
        self, checkpoint: Checkpoint, keys: Keys, link: Link, keep: Callable[[Checkpoint], None]
    ) -> None:
        self.checkpoint, self._link, self._keep = checkpoint, link, keep
        self._request, self._manifest = checkpoint.request, checkpoint.request.manifest
        self._key = StudyKey(keys.mask_secret)
        self._carrier = self._manifest.carriage.carrier(keys.carrier_secret)

    @property
    def _progress(self) -> Progress:
        return self.checkpoint.progress

    def run(self, report: Callable[[Progress, int], None] = lambda progress, total: None) -> None:
        planned = self._request.planned_releases
        report(self._progress, planned)
        while self._progress.place < planned:
            self.attempt()
            report(self._progress, planned)

    def attempt(self) -> None:
        course = self.checkpoint.course
        course.require_patients()
        assert course.next
        stage, release = (
            course.stage,
            ReleaseId(**course.next._asdict(), attempt=self._progress.attempt),
        )
        spare = stage.retries - self._progress.retries.get(_stage_name(release), 0)
        if spare < 0:
            raise WardsumError(
                f"The {stage.method.name} step has used up its approved retries.",
                "Correct the cause, then run `wardsum researcher resubmit`.",
            )
        if not self._progress.cohort:
            self._save(self.checkpoint.changed(cohort=self._choose_cohort(release, spare)))
        start, (call, body) = time.monotonic(), self.checkpoint.call(release)
        adder, size = self._carrier.adder(stage.shape), self._carrier.size(stage.shape)
        try:
            total = self._link.exchange(call, body, adder, size, last_try=spare == 0)
        except SitesLost as lost:
            self._retry(call, self.checkpoint.changed(lost=(*self._progress.lost, *lost.sites)))
        except SiteFailed:
            self._retry(call, self.checkpoint)
            raise
        else:
            self._take_in(course, call, hashlib.sha256(body).digest(), total, start)

    def _take_in(
        self, course: Course, call: Call, context: bytes, total: bytes, start: float
    ) -> None:
        stage, fixed = course.stage, self._manifest.fixed_cohort
        sites = {one.signer: Acceptance.model_validate_json(one.body) for one in call.cohort}
        words = self._open(total, call, [site.key for site in sites.values()], context, stage)
        sums = signed(words, stage.shape.bits)
        course.absorb(sums, list(sites), standing_apart(self._manifest, sites), at_site=False)
        moved = replace(self.checkpoint, tensors=course.state | ({SUM: words} if fixed else {}))
        moved = moved.changed(limits=course.limits, answers=context if fixed else None)
        if course.place == self._progress.place:
            return self._retry(call, moved)
        history, main = self._progress.history, (call.release.fit, self._manifest.main.name, "sums")
        step = Step(
            fit=call.release.fit,
            kind=stage.method.name,
            round=call.release.round,
            sites=len(sites),
            upload_bytes=len(total),
            seconds=time.monotonic() - start,
            part="finish" if stage.hidden and sums[stage.flags].any() else stage.part,
            after_round=sum((step.fit, step.kind, step.part) == main for step in history),
        )
        step = self._with_figures(step, stage, course)
        self._save(
            moved.changed(
                history=(*history, step),
                place=course.place,
                attempt=0,
                cohort=call.cohort if fixed else (),
                lost=tuple(site for site in self._progress.lost if site not in sites),
            )
        )
        return self._link.forget(call)

    def _with_figures(self, step: Step, stage: Stage, course: Course) -> Step:
        if stage.hidden or stage.method.reads != "held-out":
            return step
        findings = stage.method.result(self._manifest.chain.view(stage.method, course.state))
        metrics = findings.metrics() if findings else None
        return step.changed(figures=metrics.headline(), rough=metrics.rough) if metrics else step

    def _choose_cohort(self, release: ReleaseId, spare: int) -> tuple[Signed, ...]:
        accepted, attendance = self._link.acceptances(), self._manifest.attendance
        sites = sorted(accepted)
        random.Random(f"{self._manifest.seed} {release}").shuffle(sites)
        answering = [site for site in sites if site not in self._progress.lost]
        # Each tenth release asks the lost sites again, if it can afford to find them still away.
        asks_again = spare and not release.attempt and not len(self._progress.history) % 10
        if len(answering) >= attendance.min_sites and not asks_again:
            sites = answering
        return tuple(accepted[site] for site in sorted(sites[: attendance.sites_per_round]))

    def _open(
        self, total: bytes, call: Call, keys: list[bytes], context: bytes, stage: Stage
    ) -> Words:
        words = self._carrier.unload(total, stage.shape)
        self._key.mask(words, keys, context)
        words &= words.dtype.type(2**stage.shape.bits - 1)
        if words[stage.headcount] != len(call.cohort):
            self._link.forget(call)
            raise WardsumError(
                "The masks did not cancel, so this is not the sum of the cohort's releases.",
                "Run the study again. If this repeats, tell the aggregator's operator.",
            )
        return words

    def _retry(self, call: Call, checkpoint: Checkpoint) -> None:
        stage, retries = _stage_name(call.release), self._progress.retries
        used = retries | {stage: retries.get(stage, 0) + 1}
        self._save(checkpoint.changed(attempt=call.release.attempt + 1, cohort=(), retries=used))
        self._link.forget(call)

    def _save(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._keep(checkpoint)


def _stage_name(release: ReleaseId) -> str:
    return f"{release.fit}/{release.stage}"
