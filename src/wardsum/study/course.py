"""How a study moves from sum to sum. The researcher and a fixed cohort's sites run it alike."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from wardsum.errors import WardsumError
from wardsum.learning.methods.releases import Update
from wardsum.learning.tensors import Integers, Tensors, prefixed, under
from wardsum.study.request import StudyRequest
from wardsum.study.stages import Position, Stage, result_from_integers

_LIMIT_GROWTH = 256
_START = "start"


@dataclass
class Course:
    """`place` counts the releases of the schedule that are done or skipped."""

    request: StudyRequest
    state: Tensors
    place: int = 0
    # The ranges of the tensors whose updates have outgrown the first.
    limits: dict[str, float] = field(default_factory=dict)

    @classmethod
    def starting(cls, request: StudyRequest, weights: Tensors) -> Self:
        manifest = request.manifest
        again = prefixed(_START, weights) if manifest.split.fits > 1 else {}
        return cls(request, manifest.chain.start(weights) | again)

    @property
    def next(self) -> Position | None:
        schedule = self.request.schedule
        return schedule[self.place] if self.place < len(schedule) else None

    @property
    def stage(self) -> Stage:
        return self.request.stages[self.request.schedule[self.place].stage]

    @property
    def public_state(self) -> Tensors:
        return self.request.manifest.chain.public(self.state)

    def require_patients(self) -> None:
        """Raise if screening has said that the study cannot go on."""
        chain = self.request.manifest.chain
        if self.next and self.stage.method.reads == "everyone":
            return
        for method in chain.methods:
            if obstacle := method.obstacle(chain.view(method, self.state)):
                raise WardsumError(
                    f"The study stops with too-few-patients: {obstacle}.",
                    "Widen the filter or the hold-out, use fewer folds, or leave out features that "
                    "are often missing.",
                )

    def overflowed(self, sums: Integers) -> list[str]:
        """The tensors whose sum is spoilt, because some site's update left their range."""
        stage = self.stage
        if not (isinstance(stage.release, Update) and stage.has_ranges):
            return []
        flags = zip(stage.release.shapes, sums[stage.flags], strict=True)
        return [name for name, flag in flags if flag]

    def absorb(
        self, sums: Integers, sites: Sequence[str], apart: Collection[str], *, at_site: bool
    ) -> None:
        """Take in the sum of the next release. After an overflow, that release is still next."""
        stage, chain = self.stage, self.request.manifest.chain
        if overflowed := self.overflowed(sums):
            wider = {n: stage.limit(n, self.limits) * _LIMIT_GROWTH for n in overflowed}
            self.limits = self.limits | wider
        elif stage.part == "result":
            like = chain.placed(stage.method, stage.method.start())
            self.state = self.state | result_from_integers(sums[: stage.size], like)
            concluded = stage.method.concluded(chain.view(stage.method, self.state))
            self.state = self.state | chain.placed(stage.method, concluded)
            self._advance()
        elif stage.hidden and (finished := int(sums[stage.flags][0])):
            if finished != len(sites):
                raise WardsumError(
                    f"The sites disagree on whether the {stage.method.name} step has finished.",
                    "Check that all of them run the same version of Wardsum, and resubmit.",
                )
            self._advance(past_stage=True)
        else:
            if at_site or not stage.hidden:
                self._take_total(sums, sites, apart)
            self._end_round()

    def _take_total(self, sums: Integers, sites: Sequence[str], apart: Collection[str]) -> None:
        stage, manifest = self.stage, self.request.manifest
        members, fit = manifest.members, self.request.schedule[self.place].fit
        total = stage.total(sums, [members[site] for site in sites], apart, fit, self.limits)
        changes = stage.method.absorb(total, manifest.chain.view(stage.method, self.state))
        self.state = self.state | manifest.chain.tied(manifest.chain.placed(stage.method, changes))

    def _end_round(self) -> None:
        """The researcher cannot see that a hidden method has finished, so a flag must say it."""
        stage, chain = self.stage, self.request.manifest.chain
        if stage.hidden:
            return self._advance()
        method, number = stage.method, self.request.schedule[self.place].round
        finished = method.finished(chain.view(method, self.state))
        if finished or number == stage.rounds or method.reads == "held-out":
            self.state = self.state | chain.disclosed(method, self.state)
        return self._advance(past_stage=finished)

    def _advance(self, past_stage: bool = False) -> None:
        done = self.request.schedule[self.place]
        self.place += 1
        ended = self._ended_methods()
        while self.next and self.next.fit == done.fit:
            if not (
                (past_stage and self.next.stage == done.stage) or self.stage.method.name in ended
            ):
                break
            self.place += 1
        if self.next and self.next.fit != done.fit:
            self._start_next_fit()

    def _ended_methods(self) -> set[str]:
        """Only a disclosed state counts, so a site must first release what it has worked out."""
        manifest = self.request.manifest
        if self.next is None or self.stage.part == "result":
            return set()
        stopping = (method for method in manifest.steps if method.reads == "stopping")
        ending = {m.name for m in stopping if m.ends_training(manifest.chain.view(m, self.state))}
        return ending and ending | {manifest.main.name}

    def _start_next_fit(self) -> None:
        chain = self.request.manifest.chain
        lasting = tuple(f"{m.name}/" for m in chain.methods if m.reads in ("held-out", "everyone"))
        kept = {k: v for k, v in self.state.items() if k.startswith((f"{_START}/", *lasting))}
        self.state = chain.start(under(_START, self.state)) | kept
