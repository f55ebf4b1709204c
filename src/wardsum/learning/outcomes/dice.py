"""How well predicted masks overlap the true ones, as sums over patients that sites can add up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics
from wardsum.learning.outcomes.scorer import Scorer, enough, weighty_share
from wardsum.learning.tensors import Floats, Integers

# With noise, there is no figure for fewer patients than this many times the noise on a sum.
_NOISE_MARGIN = 8


class MaskMetrics(Metrics):
    """`dice` is the mean over the levels, and is withheld if any level's is."""

    titles = {"dice": "Dice"}

    kind: Literal["mask"] = "mask"
    dice: float | None = None
    by_level: list[float | None] = []  # each one's mean over patients, without the background

    @classmethod
    def of(cls, rows: float, each: Sequence[float | None], **fields: Any) -> Self:
        known = [dice for dice in each if dice is not None]
        mean = sum(known) / len(known) if len(known) == len(each) else None
        return cls(rows=rows, dice=mean, by_level=list(each), **fields)


def overlaps(predicted: NDArray[Any], true: NDArray[Any], levels: int) -> Integers:
    """For each level but the background: one row's voxels in both masks, predicted, and true.

    Padding counts nowhere. A prediction that is no level counts as background.
    """
    lines = np.where(true < 0, levels, true.astype(np.int16)).ravel()
    cells = lines * levels + levels_in(predicted, levels).ravel()
    table = np.bincount(cells, minlength=(levels + 1) * levels).reshape(-1, levels)[:-1]
    return np.stack([table.diagonal(), table.sum(axis=0), table.sum(axis=1)], axis=1)[1:]


def levels_in(outputs: NDArray[Any], levels: int) -> NDArray[np.uint8]:
    """`outputs` come from submitted code, so they may hold anything."""
    return np.where((outputs >= 0) & (outputs < levels), outputs, 0).astype(np.uint8)


@dataclass(frozen=True)
class Dice(Scorer):
    """It counts each patient's `overlaps`. For each level, a patient's weight is split in three:
    the Dice, its shortfall, and all of it if neither mask has the level.
    """

    levels: int  # without the background

    @property
    def size(self) -> int:
        return 3 * self.levels

    @property
    def details(self) -> Mapping[str, tuple[int, ...]]:
        return {"by_level": (self.levels,)}

    def sensitivity(self, norm: int) -> float:
        return math.pow(self.levels, 1 / norm)

    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        dice, scored = _dice(outputs)
        whole = weights[:, None] * scored
        hit = (dice * whole).astype(np.int64)
        return np.asarray(np.hstack([hit, whole - hit, weights[:, None] - whole]).sum(axis=0))

    def metrics(self, sums: Floats) -> MaskMetrics:
        return self.estimate(sums, 0).changed(sums=tuple(sums.tolist()))

    def estimate(self, sums: Floats, noise: float) -> MaskMetrics:
        parts = sums[: 3 * self.levels].reshape(3, -1)
        each = [
            min(max(hit / (hit + missed), 0), 1) if hit + missed > _NOISE_MARGIN * noise else None
            for hit, missed, _ in parts.T.tolist()
        ]
        return MaskMetrics.of(max(parts.sum() / self.levels, 0), each)


@dataclass(frozen=True)
class GuardedDice(Dice):
    """Without noise. It also counts the patients who have each level, and the squares of the Dice,
    which tell when a few patients make up most of a sum.
    """

    @property
    def size(self) -> int:
        return 5 * self.levels

    def sensitivity(self, norm: int) -> float:
        return math.inf

    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        further = np.hstack([outputs[:, :, 2] > 0, _dice(outputs)[0] ** 2], dtype=float)
        weighted = (further * weights[:, None]).astype(np.int64).sum(axis=0)
        return np.append(super().count(outputs, y, weights), weighted)

    def disclose(self, sums: Floats, patients: Floats, least: int) -> MaskMetrics:
        """A level needs `least` patients who have it. Its Dice has one decimal if fewer make up
        most of it, or if a single patient makes up most of its shortfall.
        """
        whole, each, rough = self.metrics(sums), list[float | None](), False
        for dice, own in zip(whole.by_level, patients.reshape(5, -1).T.tolist(), strict=True):
            hit, missed, _, having, squares = own
            if dice is None or not enough(np.array(having), least):
                each.append(None)
                continue
            few = bool(least) and (
                _weighty(hit, squares) < least or _weighty(missed, missed - hit + squares) < 2
            )
            each.append(round(dice, 1 if few else 3))
            rough |= few
        return MaskMetrics.of(round(whole.rows), each, rough=("dice",) if rough else ())


def _dice(counts: Integers) -> tuple[Floats, NDArray[np.bool_]]:
    sizes = counts[:, :, 1] + counts[:, :, 2]
    return 2 * counts[:, :, 0] / np.maximum(sizes, 1), sizes > 0


def _weighty(total: float, squares: float) -> float:
    """How many patients matter in a sum. What rounding may have cut off counts against them."""
    return weighty_share(total, max(squares, 0) + 1e-6) if total > 0 else 0
