"""The round loop: call the cohort, open the sum, move the model, checkpoint."""

import hashlib
import random
import time
from collections.abc import Callable, Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.adder import Adder
from wardsum.crypto.fixed_point import signed
from wardsum.crypto.masks import StudyKey
from wardsum.errors import WardsumError
from wardsum.protocol.identity import Signed
from wardsum.researcher.planning.keys import Keys
from wardsum.researcher.running.progress import Progress, Step, schedule
from wardsum.researcher.running.state import State
from wardsum.study.layout import FIRST_LIMIT, Layout, carrier_for
from wardsum.study.manifest import Request
from wardsum.study.messages import Acceptance, Call, ReleaseId
from wardsum.study.tensors import frame

_LIMIT_GROWTH = 256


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

    def exchange(self, call: Call, body: bytes, adder: Adder, size: int, patient: bool) -> bytes:
        """Send the call and return the sum. Unless `patient`, it may raise `SitesLost`."""

    def forget(self, call: Call) -> None:
        """The attempt is checkpointed, so its sum may go."""


class RoundLoop:
    def __init__(
        self,
        request: Request,
        keys: Keys,
        link: Link,
        progress: Progress,
        state: State,
        checkpoint: Callable[[Progress, State], None],
    ) -> None:
        self.progress, self.state = progress, state
        self._request, self._manifest = request, request.manifest
        self._link, self._checkpoint = link, checkpoint
        self._key = StudyKey(keys.mask_secret)
        self._carrier = carrier_for(request.manifest, keys.carrier_secret)
        self._schedule = schedule(request.manifest)

    def run(self, report: Callable[[Progress, int], None] = lambda progress, total: None) -> None:
        report(self.progress, len(self._schedule))
        while len(self.progress.history) < len(self._schedule) and not self.state.finished:
            self._attempt()
            report(self.progress, len(self._schedule))

    def _attempt(self) -> None:
        fit, index, number = self._schedule[len(self.progress.history)]
        release = ReleaseId(fit=fit, stage=index, round=number, attempt=self.progress.attempt)
        layout = Layout(self._manifest, self._manifest.stages[index])
        spare = layout.stage.retries - self.progress.retries.get(f"{fit}/{index}", 0)
        if spare < 0:
            raise WardsumError(
                f"The {layout.stage.kind} stage has used up its approved retries.",
                "Correct the cause, then run `wardsum researcher resubmit`.",
            )
        if not self.progress.cohort:
            self._save(cohort=self._choose_cohort(release, spare))
        start, cohort = time.monotonic(), self.progress.cohort
        call = Call(
            digest=self._request.digest, release=release, cohort=cohort, limits=self.progress.limits
        )
        body, size = frame(call, self.state.inputs()), self._carrier.size(layout.shape)
        try:
            total = self._link.exchange(
                call, body, self._carrier.adder(layout.shape), size, patient=spare == 0
            )
        except SitesLost as lost:
            return self._retry(call, lost=(*self.progress.lost, *lost.sites))
        except SiteFailed:
            self._retry(call)
            raise
        values = self._open(total, call, body, layout)
        flags = zip(layout.stage.tensors, values[layout.size : -1], strict=False)
        if overflowed := [name for name, flag in flags if flag]:
            limits = self.progress.limits
            wider = {name: limits.get(name, FIRST_LIMIT) * _LIMIT_GROWTH for name in overflowed}
            return self._retry(call, limits=limits | wider)
        members = [self._manifest.members[acceptance.signer] for acceptance in cohort]
        figures = self.state.absorb(values[: layout.size], layout, call, members)
        history = self.progress.history
        step = Step(
            fit=fit,
            kind=layout.stage.kind,
            round=number,
            sites=len(cohort),
            upload_bytes=size,
            seconds=time.monotonic() - start,
            after_round=sum((step.fit, step.kind) == (fit, "train") for step in history),
            **figures,
        )
        if [entry[0] for entry in self._schedule[len(history) + 1 :][:1]] == [fit + 1]:
            self.state.start_again()
        fixed = self._manifest.min_sites == len(self._manifest.cohort)
        answered = {member.email for member in members}
        lost_sites = tuple(site for site in self.progress.lost if site not in answered)
        self._save(
            history=(*history, step), attempt=0, cohort=cohort if fixed else (), lost=lost_sites
        )
        return self._link.forget(call)

    def _choose_cohort(self, release: ReleaseId, spare: int) -> tuple[Signed, ...]:
        accepted = self._link.acceptances()
        sites = sorted(accepted)
        random.Random(f"{self._manifest.seed} {release}").shuffle(sites)
        answering = [site for site in sites if site not in self.progress.lost]
        # Each tenth release asks the lost sites again, if it can afford to find them still away.
        asks_again = spare and not release.attempt and not len(self.progress.history) % 10
        if len(answering) >= self._manifest.min_sites and not asks_again:
            sites = answering
        return tuple(accepted[site] for site in sorted(sites[: self._manifest.sites_per_round]))

    def _open(self, total: bytes, call: Call, body: bytes, layout: Layout) -> NDArray[np.int64]:
        words = self._carrier.unload(total, layout.shape)
        keys = [Acceptance.model_validate_json(acceptance.body).key for acceptance in call.cohort]
        self._key.mask(words, keys, hashlib.sha256(body).digest())
        values = signed(words, layout.shape.bits)
        if values[-1] != len(call.cohort):
            self._link.forget(call)
            raise WardsumError(
                "The masks did not cancel, so this is not the sum of the cohort's releases.",
                "Run the study again. If this repeats, tell the aggregator's operator.",
            )
        return values

    def _retry(self, call: Call, **changes: object) -> None:
        stage, retries = f"{call.release.fit}/{call.release.stage}", self.progress.retries
        used = retries | {stage: retries.get(stage, 0) + 1}
        self._save(attempt=call.release.attempt + 1, cohort=(), retries=used, **changes)
        self._link.forget(call)

    def _save(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)
        self._checkpoint(self.progress, self.state)
