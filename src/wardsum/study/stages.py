"""A manifest's stages, and the vector that each releases: the same at both ends."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from wardsum.crypto.carriers import Shape
from wardsum.crypto.cohort import TAG_BITS
from wardsum.crypto.fixed_point import FixedPoint, carry_bits
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.releases import EXACT_UNIT, Gradients, Release, RowSums, Total, Update
from wardsum.learning.tensors import Floats, Integers, Tensors
from wardsum.privacy.clipping import rounding_slack
from wardsum.study.manifest import Manifest
from wardsum.study.terms import Member

FIRST_LIMIT, _COUNTER_LIMIT = 16.0, 4096.0
_SPARE_ATTEMPTS = 4
# How far a dataset may outgrow its declared size, and noise its standard deviation.
_GROWTH, _NOISE_REACH = 2, 40
_LEAST_TAG_LIMB_BITS = 8


@dataclass(frozen=True)
class Stage:
    """A method's rounds of sums, or the release of its result after sums that only sites open.

    A vector holds the values; then flags; then a 1; then, in a fixed cohort, a tag for the values
    and a tag for the rest. The 1s add up to the number of sites only if the masks cancelled.
    """

    manifest: Manifest
    method: Method
    part: Literal["sums", "result"] = "sums"

    @cached_property
    def release(self) -> Release:
        if self.part == "sums":
            return self.method.release()
        # Each value goes as the two halves of its float64.
        return RowSums(2 * sum(tensor.size for tensor in self.method.start().values()))

    @property
    def hidden(self) -> bool:
        """Whether only the sites can open its sums."""
        own_sums = self.part == "sums" and isinstance(self.release, RowSums)
        return own_sums and self.manifest.fixed_cohort and not self.manifest.privacy

    @property
    def has_ranges(self) -> bool:
        """An update without noise has a range for each tensor, and a flag for leaving it."""
        return isinstance(self.release, Update) and not self.manifest.privacy

    @property
    def by_shard(self) -> bool:
        return isinstance(self.release, Update) and bool(self.manifest.privacy)

    @property
    def rounds(self) -> int:
        return self.method.rounds if self.part == "sums" or self.method.judges else 1

    @property
    def retries(self) -> int:
        """With noise, every attempt that is planned costs ε, whether or not it is made."""
        for_faults = 0 if self.manifest.privacy else _SPARE_ATTEMPTS
        return for_faults + (0 if self.manifest.fixed_cohort else 1 + self.rounds // 5)

    @property
    def fits(self) -> int:
        """It is part of the first so many fits."""
        split = self.manifest.split
        return {"held-out": split.evaluated_fits, "everyone": 1}.get(self.method.reads, split.fits)

    # The vector

    @property
    def blocks(self) -> int:
        """With figures for each site: a common block, then one for each site that agrees."""
        return 1 + len(self.manifest.cohort) if self.release.by_site else 1

    @cached_property
    def size(self) -> int:
        return self.common + self._block_size * self.blocks

    @property
    def common(self) -> int:
        """How many of a site's first values go among the others', even if it stands apart."""
        return self.release.common if isinstance(self.release, RowSums) else 0

    @property
    def _block_size(self) -> int:
        return self.release.size - self.common

    @property
    def flags(self) -> slice:
        """One for each range, or for hidden sums one that says that the method has finished."""
        ranges = self.release.shapes if isinstance(self.release, Update) and self.has_ranges else ()
        return slice(self.size, self.size + (1 if self.hidden else len(ranges)))

    @property
    def headcount(self) -> int:
        """The place of the 1."""
        return int(self.flags.stop)

    @property
    def tag_limb_bits(self) -> int:
        return self._bits - carry_bits(len(self.manifest.cohort))

    @cached_property
    def shape(self) -> Shape:
        tags = 2 * math.ceil(TAG_BITS / self.tag_limb_bits) if self.manifest.fixed_cohort else 0
        return Shape(self.headcount + 1 + tags, self._bits, len(self.manifest.cohort))

    @cached_property
    def _bits(self) -> int:
        cohort = self.manifest.cohort
        if self.part == "result":
            return 33
        if self.has_ranges:
            return self.manifest.carriage.update_bits(len(cohort))
        row = self.unit * (self.release.reach if isinstance(self.release, RowSums) else 1)
        reach = self.steps * sum(
            row * (member.shards if isinstance(self.release, Update) else _GROWTH * member.rows)
            + _NOISE_REACH * self.noise(member, self.manifest.attendance.min_sites)
            for member in cohort
        )
        return max(int(reach).bit_length() + 1, carry_bits(len(cohort)) + _LEAST_TAG_LIMB_BITS)

    @property
    def fits_a_word(self) -> bool:
        return self.shape.bits + carry_bits(self.shape.sites) <= 64

    def block_of(self, site: str, apart: Collection[str]) -> slice:
        """Where a site's values go: among the others', unless it stands apart."""
        block = 1 + list(self.manifest.members).index(site) if site in apart else 0
        block = block if self.release.by_site else 0
        start = self.common + block * self._block_size
        return slice(start, start + self._block_size)

    def fixed_point(self, name: str, limits: Mapping[str, float]) -> FixedPoint:
        return FixedPoint(self.limit(name, limits), self.shape.bits, self.shape.sites)

    def limit(self, name: str, limits: Mapping[str, float]) -> float:
        """A counter starts with a wide range, if there are bits enough to keep it exact."""
        spec, bits = self.manifest.chain.setup.tensors.get(name), self.shape.bits
        wide = spec and spec.is_counter and 2**bits >= 8 * _COUNTER_LIMIT * self.shape.sites
        return limits.get(name, _COUNTER_LIMIT if wide else FIRST_LIMIT)

    # Its grid and its noise

    @property
    def unit(self) -> int:
        """The steps of the grid in a patient's weight, or in the clipping bound."""
        privacy = self.manifest.privacy
        return privacy.noise[self.method.name].unit if privacy else EXACT_UNIT

    @property
    def step_size(self) -> float:
        return (1 if isinstance(self.release, RowSums) else self.release.clip) / self.unit

    @property
    def steps(self) -> int:
        """How many noisy sums one release adds up."""
        return self.release.steps if isinstance(self.release, Gradients) else 1

    @cached_property
    def sensitivity(self) -> float:
        """How far one patient can move a sum, in steps of the grid."""
        assert self.manifest.privacy
        match self.release:
            case Update():
                return 2 * self.unit
            case Gradients():
                return self.unit + rounding_slack(self.size)
            case RowSums():
                return self.unit * self.release.sensitivity(self.manifest.privacy.norm)

    def noise(self, member: Member, sites: int) -> float:
        """The σ or Laplace scale, in steps, that a site adds in a round of `sites`."""
        if not (privacy := self.manifest.privacy):
            return 0
        whole = privacy.noise[self.method.name].multiplier * member.noise_factor * self.sensitivity
        # Without any one site's share, the others' shares still make up the whole.
        return whole / math.sqrt(sites - 1) if privacy.sharing == "shared" else whole

    def total_noise(self, members: Sequence[Member]) -> float:
        """The standard deviation on each value of the cohort's sum, in the values' own units."""
        privacy = self.manifest.privacy
        variance = self.steps * sum(self.noise(member, len(members)) ** 2 for member in members)
        variance *= 2 if privacy and privacy.mechanism == "laplace" else 1
        return math.sqrt(variance) * self.step_size

    def patients(self, members: Sequence[Member], fit: int) -> float:
        """How many of those that the sites declare a fit trains on."""
        return self.manifest.split.training_share(fit) * sum(m.patients for m in members)

    # Reading a sum

    def total(
        self,
        sums: Integers,
        members: Sequence[Member],
        apart: Collection[str],
        fit: int,
        limits: Mapping[str, float],
    ) -> Total:
        shards = 1
        if isinstance(self.release, Update) and self.has_ranges:
            values = np.empty(self.size)
            for name, place in self.release.places():
                values[place] = self.fixed_point(name, limits).decode(sums[place])
        else:
            shards = sum(m.shards for m in members) if isinstance(self.release, Update) else 1
            values = np.multiply(sums[: self.size], self.step_size, dtype=float) / shards
        by_site: dict[str, Floats] = {}
        if self.release.by_site:
            by_site = {site: values[self.block_of(site, apart)] for site in sorted(apart)}
            # A block that no site wrote in holds nothing but noise.
            rest = [values[self.common : self.release.size]] if len(apart) < len(members) else []
            values = np.append(values[: self.common], np.sum([*by_site.values(), *rest], axis=0))
        noise = self.total_noise(members) / shards
        return Total(values, noise, self.patients(members, fit), shards, fit, by_site)


def result_to_integers(result: Tensors) -> Integers:
    values = np.concatenate([np.zeros(0), *(tensor.ravel() for tensor in result.values())])
    # What was rounded to 0 or withheld must not keep its sign.
    values = np.where(np.isnan(values), np.nan, values + 0.0)
    return values.astype("<f8").view("<u4").astype(np.int64)


def result_from_integers(halves: Integers, like: Tensors) -> Tensors:
    values, result, start = halves.astype("<u4").view("<f8"), {}, 0
    for name, tensor in like.items():
        result[name] = (
            values[start : start + tensor.size].reshape(tensor.shape).astype(tensor.dtype)
        )
        start += tensor.size
    return result


def stages_of(manifest: Manifest) -> tuple[Stage, ...]:
    stages = []
    for method in manifest.chain.methods:
        sums = Stage(manifest, method)
        # Screening is of use only where its counts stay with the sites.
        if method.rounds and (sums.hidden or method.reads != "everyone"):
            stages += [sums, Stage(manifest, method, "result")] if sums.hidden else [sums]
    return tuple(stages)


class Position(NamedTuple):
    fit: int
    stage: int
    round: int


def schedule(stages: Sequence[Stage]) -> list[Position]:
    """Every release in order. Evaluations are spread evenly through an open stage before them."""
    timed, latest, moving = [], 0, None
    for index, stage in enumerate(stages):
        latest = latest if stage.method.judges else index
        # A result is released in one round, so whatever follows it waits for that.
        host = latest if stages[latest].part == "sums" else latest + 1
        start = host if stage.method.judges else index
        if stage.method.reads == "training" and not isinstance(stage.release, RowSums):
            moving = index
        # Only the last evaluation waits for a step that follows training, such as calibration.
        early = moving if stage.method.judges and moving is not None else start
        for number in range(1, stage.rounds + 1):
            time = (start if number == stage.rounds else early) + number / stage.rounds
            timed += [(fit, time, index, number) for fit in range(stage.fits)]
    return [Position(fit, index, number) for fit, _, index, number in sorted(timed)]
