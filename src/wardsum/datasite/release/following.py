"""The state that a site computes on. In a fixed cohort the site works it out for itself.

It starts from the approved weights and takes in only verified sums, so the researcher chooses
neither the weights, nor the next round, nor the final model.
"""

import hashlib
from typing import Literal

import numpy as np

from wardsum.crypto.fixed_point import Words, word_type
from wardsum.datasite.release.cohort import Cohort
from wardsum.datasite.release.refusals import AlreadyPast, Refused
from wardsum.datasite.release.verifying import verified_sums
from wardsum.datasite.store.checkpoints import Checkpoints
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.releases import RowSums
from wardsum.learning.tensors import Integers, Tensors, digest_of, prefixed, under, unpack
from wardsum.record import Record
from wardsum.study.course import Course
from wardsum.study.messages import SUM, Call, Relay, ReleaseId
from wardsum.study.request import StudyRequest
from wardsum.study.stages import Position, result_from_integers


class _Followed(Record):
    format: Literal[1] = 1
    place: int = 0
    limits: dict[str, float] = {}
    # The latest call that this site answered, until its sum has been taken in.
    answered: ReleaseId | None = None
    answered_hash: bytes | None = None
    # The hash of the latest sum taken in, which a further attempt carries again.
    absorbed: bytes | None = None


class Follower:
    def __init__(self, request: StudyRequest, checkpoints: Checkpoints) -> None:
        self._request, self._manifest, self._checkpoints = request, request.manifest, checkpoints
        header, tensors = checkpoints.load()
        self._followed = _Followed.model_validate_json(header) if header else _Followed()
        self._state = under("state", tensors)
        # What stays at this site, and what replaces it once the answered call's sum is accepted.
        self.memory, self._next_memory = under("memory", tensors), under("next", tensors)

    def state_for(self, call: Call, tensors: bytes, cohort: Cohort) -> Tensors:
        if not cohort.secret:
            return self._as_sent(call, tensors)
        course = self._follow(call, tensors, cohort)
        course.require_patients()
        if course.next != _position(call.release) or course.limits != call.limits:
            raise Refused("The call is not for the round that follows from the cohort's sums.")
        return course.state

    def final_state(self, relay: Relay, tensors: bytes, cohort: Cohort) -> Tensors:
        course = self._follow(relay, tensors, cohort)
        if course.next:
            raise Refused("The study has not finished.")
        return course.public_state

    def keep(self, release: ReleaseId, call_hash: bytes, memory: Tensors) -> None:
        """In the transaction that records the answer to this call."""
        self._followed = self._followed.changed(answered=release, answered_hash=call_hash)
        self._next_memory = memory
        parts = {"state": self._state, "memory": self.memory, "next": memory}
        tensors = {k: v for part, own in parts.items() for k, v in prefixed(part, own).items()}
        self._checkpoints.save(self._followed.to_bytes(), tensors)

    def _follow(self, relay: Relay, tensors: bytes, cohort: Cohort) -> Course:
        followed = self._followed
        carried = relay.answers and hashlib.sha256(relay.answers + tensors).digest()
        if not carried and not followed.absorbed:
            weights = unpack(tensors, self._manifest.chain.setup.tensors)
            self._require_approved_start(weights)
            self._state = Course.starting(self._request, weights).state
        course = Course(self._request, self._state, followed.place, followed.limits)
        if carried == followed.absorbed:
            return course
        if not (relay.answers and relay.answers == followed.answered_hash and cohort.secret):
            raise AlreadyPast("The call does not carry the sum of this site's latest release.")
        stage, sites = course.stage, list(cohort.sites)
        sums = verified_sums(
            self._words(tensors, course), stage, cohort.secret, sites, relay.answers
        )
        if stage.part == "result":
            self._require_own_result(sums, course)
        course.absorb(sums, sites, cohort.apart, at_site=True)
        if course.place != followed.place:
            self._move_memory_on(course.next)
        self._state = course.state
        self._followed = _Followed(place=course.place, limits=course.limits, absorbed=carried)
        return course

    def _words(self, tensors: bytes, course: Course) -> Words:
        shape, found = course.stage.shape, unpack(tensors)
        words = found.get(SUM, np.zeros(0))
        if len(found) > 1 or (words.shape, words.dtype) != ((shape.length,), word_type(shape.bits)):
            raise Refused("The call carries a sum of another shape than was released.")
        return words.copy()

    def _require_own_result(self, sums: Integers, course: Course) -> None:
        """One site releases a result for all. Processors may differ in its last digits."""
        own = self._manifest.chain.disclosed(course.stage.method, course.state)
        released = result_from_integers(sums[: course.stage.size], own)
        if not all(np.allclose(own[k], released[k], 1e-6, 1e-9, equal_nan=True) for k in own):
            raise Refused("The result that was released is not the one that this site worked out.")

    def _as_sent(self, call: Call, tensors: bytes) -> Tensors:
        """Where the cohort may change, a site misses sums, so it can check only the start."""
        state, release = unpack(tensors, self._manifest.chain.specs), call.release
        earlier = self._request.stages[: release.stage]
        if release.round == 1 and all(isinstance(stage.release, RowSums) for stage in earlier):
            self._require_approved_start(under(MODEL, state))
        if (answered := self._followed.answered) and _position(answered) != _position(release):
            self._move_memory_on(_position(release))
        return state

    def _require_approved_start(self, weights: Tensors) -> None:
        model = self._manifest.model
        if model and model.starting_digest != digest_of(weights):
            raise Refused("The call does not start from the approved weights.")

    def _move_memory_on(self, following: Position | None) -> None:
        answered = self._followed.answered
        same_fit = answered and following and answered.fit == following.fit
        self.memory = self._next_memory = self._next_memory if same_fit else {}


def _position(release: ReleaseId) -> Position:
    return Position(release.fit, release.stage, release.round)
