"""All that a researcher holds of a study between two rounds, and what it relays of that."""

from dataclasses import dataclass, replace
from typing import Self

from wardsum.learning.findings import Findings
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.tensors import Tensors, frame, under
from wardsum.researcher.running.progress import Progress
from wardsum.study.course import Course
from wardsum.study.messages import SUM, Call, Relay, ReleaseId
from wardsum.study.request import StudyRequest


@dataclass(frozen=True)
class Checkpoint:
    """`tensors` are the course's state and, in a fixed cohort, the latest sum."""

    request: StudyRequest
    progress: Progress
    tensors: Tensors

    @classmethod
    def starting(cls, request: StudyRequest, weights: Tensors) -> Self:
        return cls(request, Progress(), Course.starting(request, weights).state)

    @property
    def course(self) -> Course:
        state = {name: tensor for name, tensor in self.tensors.items() if name != SUM}
        return Course(self.request, state, self.progress.place, self.progress.limits)

    def findings(self) -> tuple[Findings, ...]:
        manifest, state = self.request.manifest, self.course.public_state
        each = (method.result(manifest.chain.view(method, state)) for method in manifest.steps)
        return tuple(filter(None, each))

    def changed(self, **progress: object) -> Self:
        return replace(self, progress=self.progress.model_copy(update=progress))

    def call(self, release: ReleaseId) -> tuple[Call, bytes]:
        call = Call(**dict(self._relay), release=release, limits=self.progress.limits)
        return call, frame(call, self._relayed)

    def closing(self) -> bytes:
        """What gives the sites the final model."""
        return frame(self._relay, self._relayed)

    @property
    def _relay(self) -> Relay:
        progress = self.progress
        return Relay(digest=self.request.digest, cohort=progress.cohort, answers=progress.answers)

    @property
    def _relayed(self) -> Tensors:
        if not self.request.manifest.fixed_cohort:
            return self.course.public_state
        return {SUM: self.tensors[SUM]} if self.progress.answers else under(MODEL, self.tensors)
