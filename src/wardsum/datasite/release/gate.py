"""The release gate. Everything that depends on a patient leaves through `Gate.release`.

check → verify → clip → weight → fixed point → noise → tag → mask → carrier → record
"""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from wardsum.crypto.carriers import Carrier
from wardsum.crypto.fixed_point import Words, word_type
from wardsum.datasite.release.cohort import Cohort, Membership
from wardsum.datasite.release.following import Follower
from wardsum.datasite.release.measuring import Measurement, Measurer
from wardsum.datasite.release.noised import NoisedMeasurement
from wardsum.datasite.release.refusals import Refused, RunFailed
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.release.start import require_honest_start
from wardsum.datasite.release.verifying import tag_and_hide
from wardsum.errors import WardsumError
from wardsum.learning.methods.releases import Gradients, Update
from wardsum.learning.tensors import Integers, unframe
from wardsum.privacy import noise
from wardsum.privacy.clipping import clip_to_grid
from wardsum.record import explained
from wardsum.study.messages import Call
from wardsum.study.stages import Stage, result_to_integers


def read_call(body: bytes) -> Call:
    with explained("The call", "Both sides need the same version of Wardsum."):
        return Call.model_validate_json(unframe(body)[0])


@dataclass(frozen=True)
class Gate:
    member: Membership
    follower: Follower
    measurer: Measurer
    carrier: Carrier
    releases: Releases
    permit: Callable[[], None]

    def release(self, body: bytes) -> bytes:
        """Answer one call. Raises `Refused`, `RunFailed`, `Breach`, or whatever `permit` raises."""
        self.permit()
        # Sites that were sent anything different derive masks that do not cancel.
        call_hash = hashlib.sha256(body).digest()
        try:
            call = read_call(body)
            cohort, stage = self.member.check(call), self._approved_stage(call)
            if (earlier := self.releases.earlier(call.release, stage, call_hash)) is not None:
                return earlier
            state = self.follower.state_for(call, unframe(body)[1], cohort)
        except Refused:
            raise
        except WardsumError as error:
            raise Refused(error.cause) from None
        try:
            measurement = self.measurer.begin(call.release, stage, state, self.follower.memory)
            if (call.release.fit, call.release.stage, call.release.round) == (0, 0, 1):
                require_honest_start(measurement.runner)
            words = self._measure(measurement, call, cohort)
        except RunFailed as failure:
            self.releases.record(call.release, stage, call_hash, failure, self.permit)
            raise
        payload = self._protect(words, stage, cohort, call_hash)
        keep = partial(self.follower.keep, call.release, call_hash, measurement.memory)
        self.releases.record(call.release, stage, call_hash, payload, self.permit, keep)
        return payload

    def _approved_stage(self, call: Call) -> Stage:
        stages, release = self.member.request.stages, call.release
        if release.stage >= len(stages) or release.fit >= stages[release.stage].fits:
            raise Refused("The call is for a stage that was not approved.")
        return stages[release.stage]

    def _measure(self, measurement: Measurement, call: Call, cohort: Cohort) -> Words:
        stage, site = measurement.stage, self.member.site
        words: Words = np.zeros(stage.shape.length, word_type(stage.shape.bits))  # type: ignore[assignment]
        if stage.part == "result":
            # Every site has it, so the first one speaks for all, and the rest check it afterwards.
            if site == stage.manifest.cohort[0].email:
                words[: stage.size] = result_to_integers(measurement.disclosed())
        elif stage.manifest.privacy:
            noised = NoisedMeasurement(measurement)
            with noised.warm():
                words[: stage.size] = self._noised(noised, stage, cohort)
        elif stage.has_ranges:
            self._write_update(words, measurement, call, cohort)
        elif stage.hidden and measurement.is_needless():
            words[stage.flags] = 1
        else:
            block = stage.block_of(site, cohort.apart)
            words[: stage.common], words[block] = np.split(measurement.whole(), [stage.common])
        words[stage.headcount] = 1
        return words

    def _write_update(
        self, words: Words, measurement: Measurement, call: Call, cohort: Cohort
    ) -> None:
        stage, manifest = measurement.stage, measurement.stage.manifest
        assert isinstance(stage.release, Update)
        training = [m for m in manifest.cohort if m.email in cohort.sites]
        fit = call.release.fit
        sizes = {m.email: m.rows for m in training if manifest.split.trains(m.email, fit)}
        weight = sizes.get(self.member.site, 0) / sum(sizes.values())
        update = measurement.whole()
        if not np.isfinite(update).all():
            raise RunFailed("bad-output")
        for flag, (name, place) in enumerate(stage.release.places(), stage.size):
            grid, values = stage.fixed_point(name, call.limits), update[place]
            if grid.holds(values):
                words[place] = grid.encode(values, weight)
            else:
                # Spoil this tensor's sum: beside the retry's, a sum without us would reveal ours.
                words[place] = np.frombuffer(secrets.token_bytes(words[place].nbytes), words.dtype)
                words[flag] = 1

    def _noised(self, measurement: NoisedMeasurement, stage: Stage, cohort: Cohort) -> Integers:
        site, privacy = self.member.site, stage.manifest.privacy
        assert privacy
        draw = noise.laplace if privacy.mechanism == "laplace" else noise.gaussian
        size = stage.noise(stage.manifest.members[site], len(cohort.sites))
        total = np.zeros(stage.size, np.int64)
        own = total[stage.block_of(site, cohort.apart)]
        for _ in range(stage.steps):
            match stage.release:
                case Update(clip=clip):
                    clipped = partial(clip_to_grid, bound=clip, steps=stage.unit, norm=privacy.norm)
                    for result in measurement.by_shard(clipped):
                        own += result
                case Gradients():
                    # A later local step starts from the earlier ones' sum, which is already noised.
                    own += measurement.on_a_sample(total)
                case _:
                    own += measurement.whole()
            total += measurement.noise(partial(draw, size, stage.size))
        return total

    def _protect(self, words: Words, stage: Stage, cohort: Cohort, call_hash: bytes) -> bytes:
        manifest, site, key = stage.manifest, self.member.site, self.member.key
        among_sites = call_hash
        if cohort.secret:
            tag_and_hide(words, stage, cohort.secret, site, call_hash)
            among_sites += cohort.secret.commitment
        key.mask(words, [manifest.researcher_key], call_hash)
        if manifest.carriage.hides_sites:
            others = [accepted.key for other, accepted in cohort.sites.items() if other != site]
            key.mask(words, others, among_sites)
        words &= words.dtype.type(2**stage.shape.bits - 1)
        return self.carrier.load(words, stage.shape)
