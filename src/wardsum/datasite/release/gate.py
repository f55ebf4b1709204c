"""The release gate. Everything that depends on a patient leaves through `Gate.release`.

check → clip → weight → fixed point → noise → mask → carrier → record; the board then signs.
"""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.carriers import Carrier
from wardsum.crypto.fixed_point import Words, word_type
from wardsum.crypto.masks import StudyKey
from wardsum.datasite.release.releases import Refused, Releases, RunFailed
from wardsum.datasite.release.runs import Runs
from wardsum.errors import WardsumError
from wardsum.privacy import noise
from wardsum.privacy.clipping import clip_to_grid
from wardsum.protocol.identity import Card
from wardsum.record import explained
from wardsum.study.layout import Layout
from wardsum.study.manifest import Request
from wardsum.study.messages import Acceptance, Call, call_tensors, sharing_figures
from wardsum.study.tensors import Tensors, digest_of, under, unframe, unpack

Integers = NDArray[np.int64]
Sites = dict[str, Acceptance]


def read_call(body: bytes) -> Call:
    with explained("The call", "Both sides need the same version of Wardsum."):
        return Call.model_validate_json(unframe(body)[0])


@dataclass(frozen=True)
class Gate:
    request: Request
    site: str
    key: StudyKey
    cohort: Mapping[str, Card]
    runs: Runs
    carrier: Carrier
    releases: Releases
    permit: Callable[[], None]

    def release(self, body: bytes) -> bytes:
        """Answer one call. Raises `Refused`, `RunFailed`, or whatever `permit` raises."""
        self.permit()
        try:
            call, layout, sites, inputs = self._check(body)
        except WardsumError as error:
            raise Refused(error.cause) from None
        # The body holds the digest, the release id, the cohort's keys and the weights, so sites
        # that were sent anything different derive masks that do not cancel.
        context = hashlib.sha256(body).digest()
        if (earlier := self.releases.earlier(call.release, layout.stage, context)) is not None:
            return earlier
        try:
            words = self._measure(call, layout, sites, inputs)
        except RunFailed as failure:
            self.releases.record(call.release, layout.stage, context, failure, self.permit)
            raise
        manifest = self.request.manifest
        others = [accepted.key for site, accepted in sites.items() if site != self.site]
        peers = [manifest.researcher_key, *(others if manifest.encryption != "none" else [])]
        self.key.mask(words, peers, context)
        words &= words.dtype.type(2**layout.shape.bits - 1)
        payload = self.carrier.load(words, layout.shape)
        self.releases.record(call.release, layout.stage, context, payload, self.permit)
        return payload

    def _check(self, body: bytes) -> tuple[Call, Layout, Sites, Tensors]:
        manifest, call = self.request.manifest, read_call(body)
        fit, stage = call.release.fit, call.release.stage
        if call.digest != self.request.digest:
            raise Refused("The call is for other code or settings than were approved.")
        if fit >= len(manifest.fits) or stage not in manifest.stages_of(fit):
            raise Refused("The call is for a stage that was not approved.")
        sites, inputs = self._check_cohort(call), unpack(unframe(body)[1], call_tensors(manifest))
        starts = call.release.round == 1 and not any(s.trains for s in manifest.stages[:stage])
        if starts and manifest.starting_digest not in (None, digest_of(under("model", inputs))):
            raise Refused("The call does not start from the approved weights.")
        return call, Layout(manifest, manifest.stages[stage]), sites, inputs

    def _check_cohort(self, call: Call) -> Sites:
        manifest, sites = self.request.manifest, {}
        for signed in call.cohort:
            if signed.signer not in self.cohort:
                raise Refused(f"{signed.signer} is not in the approved cohort.")
            acceptance = Acceptance.read(signed, self.cohort[signed.signer])
            if acceptance.digest != call.digest:
                raise Refused(f"{signed.signer} accepted a different study.")
            sites[signed.signer] = acceptance
        keys = {site: acceptance.key for site, acceptance in sites.items()}
        if keys.get(self.site) != self.key.public:
            raise Refused("The call's cohort lacks this site's own key.")
        if len({manifest.researcher_key, *keys.values()}) != len(call.cohort) + 1:
            raise Refused("A site or a key is in the call's cohort twice.")
        if len(keys) < manifest.min_sites:
            raise Refused(f"The call has {len(keys)} sites; {manifest.min_sites} were approved.")
        return sites

    def _measure(self, call: Call, layout: Layout, sites: Sites, inputs: Tensors) -> Words:
        words: Words = np.zeros(layout.shape.length, word_type(layout.shape.bits))  # type: ignore[assignment]
        if layout.manifest.privacy:
            words[: layout.size] = self._noised(call, layout, sites, inputs)
        elif layout.source == "update":
            self._write_update(words, call, layout, sites, inputs)
        else:
            words[self._place(layout, sites)] = self.runs.counts(call.release, layout, inputs)
        words[-1] = 1
        return words

    def _place(self, layout: Layout, sites: Sites) -> slice:
        """Where this site's values go: among the others', unless its owner agreed otherwise."""
        apart = layout.blocks > 1 and self.site in sharing_figures(sites)
        block = 1 + list(layout.manifest.members).index(self.site) if apart else 0
        size = layout.size // layout.blocks
        return slice(block * size, (block + 1) * size)

    def _write_update(
        self, words: Words, call: Call, layout: Layout, sites: Sites, inputs: Tensors
    ) -> None:
        members = layout.manifest.members
        sizes = {site: members[site].rows for site in sites if site != layout.manifest.kept_out}
        weight = sizes.get(self.site, 0) / sum(sizes.values())
        update = self.runs.update(call.release, layout, inputs)
        if not np.isfinite(update).all():
            raise RunFailed("bad-output")
        for flag, (name, place) in enumerate(layout.places(), layout.size):
            grid, values = layout.fixed_point(name, call.limits), update[place]
            if grid.holds(values):
                words[place] = grid.encode(values, weight)
            else:
                # Spoil this tensor's sum: beside the retry's, a sum without us would reveal ours.
                words[place] = np.frombuffer(secrets.token_bytes(words[place].nbytes), words.dtype)
                words[flag] = 1

    def _noised(self, call: Call, layout: Layout, sites: Sites, inputs: Tensors) -> Integers:
        privacy, stage = layout.manifest.privacy, layout.stage
        assert privacy
        draw = noise.laplace if privacy.mechanism == "laplace" else noise.gaussian
        size = layout.noise(layout.manifest.members[self.site], len(sites))
        total = np.zeros(layout.size, np.int64)
        own = total[self._place(layout, sites)]
        for _ in range(layout.steps):
            if layout.source == "shards":
                for result in self.runs.shards(call.release, layout, inputs):
                    own += clip_to_grid(result, stage.clip, stage.unit, privacy.norm)
            elif layout.source == "gradient":
                # A later local step starts from the earlier ones' sum, which is already noised.
                own += self.runs.gradient(call.release, layout, inputs, total)
            else:
                own += self.runs.counts(call.release, layout, inputs)
            total += draw(size, layout.size)
        return total
