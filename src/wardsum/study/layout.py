"""The vector that a stage releases, its grid and its noise: the same at both ends."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.carriers import Carrier, Integers, PackedPaillier, Shape
from wardsum.crypto.ckks import PackedCkks
from wardsum.crypto.fixed_point import FixedPoint, carry_bits
from wardsum.crypto.shares import Shares
from wardsum.learning.metrics import Tally
from wardsum.learning.scaling import Moments
from wardsum.learning.summation import Summation
from wardsum.privacy.clipping import rounding_slack
from wardsum.study.manifest import Manifest, Member, Stage
from wardsum.study.summations import summations
from wardsum.study.tensors import Tensors

FIRST_LIMIT = 16.0
# How far a dataset may outgrow its declared size, and noise its standard deviation.
_GROWTH, _NOISE_REACH = 2, 40


def carrier_for(manifest: Manifest, secret: bytes | None = None) -> Carrier:
    if manifest.ckks_key:
        return PackedCkks(manifest.ckks_key, secret)
    carrier = PackedPaillier(manifest.modulus, secret) if manifest.modulus else Integers()
    return Shares(carrier, len(manifest.auxiliaries)) if manifest.auxiliaries else carrier


@dataclass(frozen=True)
class Layout:
    """The values; then, for an update without noise, an overflow flag a tensor; then a 1.

    The 1s must add up to the number of sites, which they do only if the masks cancelled.
    """

    manifest: Manifest
    stage: Stage

    @property
    def source(self) -> Literal["update", "shards", "gradient", "counts"]:
        manifest = self.manifest
        if manifest.privacy is None:
            return "update" if self.stage.trains else "counts"
        if self.stage.trains:
            return "gradient" if manifest.uses_dp_sgd else "shards"
        # Submitted code could let one patient sway every prediction; a graph cannot.
        return "shards" if self.stage.kind == "evaluate" and not manifest.graph else "counts"

    @property
    def tally(self) -> Tally:
        return Tally(len(self.manifest.task.classes), self.stage.bins)

    @property
    def moments(self) -> Moments:
        task = self.manifest.task
        return Moments(math.prod(task.input_shape), len(task.classes), self.stage.full)

    @cached_property
    def summation(self) -> Summation | None:
        return summations(self.manifest).get(self.stage.kind)

    @property
    def _counter(self) -> Summation | Tally | Moments:
        return self.summation or (self.tally if self.stage.kind == "evaluate" else self.moments)

    @property
    def blocks(self) -> int:
        """With figures for each site: a common block, then one for each site that agrees."""
        apart = self.stage.kind == "evaluate" and self.manifest.site_figures
        return 1 + apart * len(self.manifest.cohort)

    @cached_property
    def size(self) -> int:
        if self.stage.trains:
            return sum(self.manifest.tensors[name].size for name in self.stage.tensors)
        return self._counter.size * self.blocks

    @cached_property
    def shape(self) -> Shape:
        flags = len(self.stage.tensors) if self.source == "update" else 0
        return Shape(self.size + flags + 1, self._bits(), len(self.manifest.cohort))

    def _bits(self) -> int:
        cohort = self.manifest.cohort
        if self.source == "update":
            return self.manifest.update_bits or (28 if len(cohort) <= 16 else 32)
        row = self.stage.unit * (self.summation.reach if self.summation else 1)
        reach = self.steps * sum(
            row * (member.shards if self.source == "shards" else _GROWTH * member.rows)
            + _NOISE_REACH * self.noise(member, self.manifest.min_sites)
            for member in cohort
        )
        return int(reach).bit_length() + 1

    @property
    def fits_a_word(self) -> bool:
        return self.shape.bits + carry_bits(self.shape.sites) <= 64

    @property
    def steps(self) -> int:
        """How many noisy sums one release adds up."""
        privacy = self.manifest.privacy
        return privacy.local_steps if privacy and self.source == "gradient" else 1

    @cached_property
    def sensitivity(self) -> float:
        """How far one patient can move a sum, in steps of the grid."""
        assert self.manifest.privacy
        if self.source == "shards":
            return 2 * self.stage.unit
        if self.source == "gradient":
            return self.stage.unit + rounding_slack(self.size)
        return self.stage.unit * self._counter.sensitivity(self.manifest.privacy.norm)

    def noise(self, member: Member, sites: int) -> float:
        """The σ or Laplace scale, in steps, that a site adds in a round of `sites`."""
        if self.manifest.privacy is None:
            return 0
        whole = self.stage.multiplier * member.noise_factor * self.sensitivity
        # Without any one site's share, the others' shares still make up the whole.
        return whole / math.sqrt(sites - 1) if self.manifest.privacy.sharing == "shared" else whole

    def total_noise(self, members: list[Member]) -> float:
        """The standard deviation on each value of the cohort's sum, in the values' own units."""
        privacy = self.manifest.privacy
        variance = self.steps * sum(self.noise(member, len(members)) ** 2 for member in members)
        variance *= 2 if privacy and privacy.mechanism == "laplace" else 1
        return math.sqrt(variance) * self.step_size

    @property
    def step_size(self) -> float:
        return (1 if self.source == "counts" else self.stage.clip) / self.stage.unit

    def decode(self, total: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.multiply(total, self.step_size, dtype=float)

    def descent(
        self, total: NDArray[np.int64], members: list[Member], fit: int
    ) -> NDArray[np.float64]:
        """DP-SGD's step for a noisy sum of gradients. Declared sizes supply the divisor."""
        privacy = self.manifest.privacy
        assert privacy
        sampled = privacy.sampling_rate * self.manifest.training_share(fit)
        sampled *= sum(member.patients for member in members)
        return np.multiply(total, -privacy.learning_rate * self.step_size / sampled, dtype=float)

    def fixed_point(self, name: str, limits: Mapping[str, float]) -> FixedPoint:
        return FixedPoint(limits.get(name, FIRST_LIMIT), self.shape.bits, self.shape.sites)

    def places(self) -> Iterator[tuple[str, slice]]:
        start = 0
        for name in self.stage.tensors:
            yield name, slice(start, start := start + self.manifest.tensors[name].size)

    def unflatten(self, vector: NDArray[np.float64]) -> Tensors:
        specs = self.manifest.tensors
        return {name: vector[place].reshape(specs[name].shape) for name, place in self.places()}
