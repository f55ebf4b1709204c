"""A random forest grown one level a round from summed class histograms.

Splits lie on fixed public bin edges, so none carries a patient's value. Trees differ by the
features that each node may try. Rows are not resampled, so each adds a known amount to the sum.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.summation import Floats, Integers, Parameters, Sample

LARGEST_SIZE = 300_000
_RANGES = {"trees": (1, 1000), "depth": (1, 16), "bins": (2, 256)}
_ROWS_AT_ONCE = 2048
_CLOSED = -1
# A side of a split must hold this many standard deviations of its own noise.
_NOISE_MARGIN = 2
_SMALLEST_SHARE = 1e-4


@dataclass(frozen=True)
class Forest:
    """Each level of a tree has `width` slots for nodes, which go to those with most left to gain.

    A node has a `feature`, a `threshold` (the last bin of its left side), and for each side the
    class `shares` and the `child`'s slot on the next level, or -1. `candidates` are the features
    that the nodes of `level` try.
    """

    features: int
    classes: int
    trees: int = 50
    depth: int = 10
    bins: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        refuse_all(
            "The forest's settings are not valid:",
            [
                f"{name} is {getattr(self, name)}, outside {low} to {high}"
                for name, (low, high) in _RANGES.items()
                if not low <= getattr(self, name) <= high
            ]
            + [f"it has no {name}" for name in ("features", "classes") if getattr(self, name) < 1],
            "Change them in the model's `forest`.",
        )
        if self.width < min(2, self.depth):
            raise WardsumError(
                f"The forest's histograms would pass {LARGEST_SIZE:,} values a round.",
                "Use fewer trees or fewer bins.",
            )

    @property
    def tries(self) -> int:
        return math.isqrt(self.features)

    @property
    def width(self) -> int:
        room = LARGEST_SIZE // (self.trees * self.tries * self.bins * self.classes)
        return min(1 << (self.depth - 1), room)

    @property
    def size(self) -> int:
        return math.prod(self._histograms)

    @property
    def rounds(self) -> int:
        return self.depth

    @property
    def reach(self) -> float:
        return 1

    @property
    def _histograms(self) -> tuple[int, ...]:
        return self.trees, self.width, self.tries, self.bins, self.classes

    def sensitivity(self, norm: int) -> float:
        cells = self.trees * self.tries
        return cells if norm == 1 else math.sqrt(cells)

    def start(self) -> Parameters:
        nodes = self.depth, self.trees, self.width
        return {
            "level": np.zeros(1),
            "candidates": self._candidates(0),
            "feature": np.zeros(nodes),
            "threshold": np.zeros(nodes),
            "child": np.full((*nodes, 2), float(_CLOSED)),
            "shares": np.full((*nodes, 2, self.classes), 1 / self.classes),
        }

    def count(self, sample: Sample, parameters: Parameters) -> Integers:
        candidates = _whole(parameters["candidates"], 0, self.features - 1)
        total = np.zeros(self.size, np.int64)
        for rows, binned in self._binned(sample.x):
            slots, _ = self._descend(binned, parameters)
            row, tree = np.nonzero(slots != _CLOSED)
            slot = slots[row, tree]
            bins = binned[row[:, None], candidates[tree, slot]]
            labels, weights = sample.y[rows][row, None], sample.weights[rows][row, None]
            place = tree[:, None], slot[:, None], np.arange(self.tries), bins, labels
            cells = np.ravel_multi_index(place, self._histograms)
            np.add.at(total, cells.ravel(), weights.repeat(self.tries))
        return total

    def absorb(self, sums: Floats, parameters: Parameters, noise: float) -> Parameters:
        grown = {name: np.array(values, np.float64) for name, values in parameters.items()}
        if (level := self._level(parameters)) == self.depth:
            return grown
        least = max(0.5, _NOISE_MARGIN * noise * math.sqrt(self.bins * self.classes))
        tried, threshold, sides, splits = _best_splits(sums.reshape(self._histograms), least)
        # A node with no good split predicts the same on both sides.
        sides = np.where(splits[..., None, None], sides, sides.sum(2, keepdims=True))
        feature = np.take_along_axis(grown["candidates"], tried[..., None], 2)[..., 0]
        grown["feature"][level], grown["threshold"][level] = feature, threshold
        grown["shares"][level] = _shares(sides + least * 1e-3)
        if level + 1 < self.depth:
            divisible = splits[..., None] & (sides.sum(-1) >= 2 * least)
            grown["child"][level] = self._allot_slots(np.where(divisible, _impurity(sides), 0))
        return {
            **grown,
            "level": np.array([level + 1.0]),
            "candidates": self._candidates(level + 1),
        }

    def finished(self, parameters: Parameters) -> bool:
        level = self._level(parameters)
        return level == self.depth or (
            level > 0 and not (parameters["child"][level - 1] >= 0).any()
        )

    def logits(self, x: NDArray[np.floating[Any]], parameters: Parameters) -> Floats:
        """The logarithm of the class shares in each row's leaves, averaged over the trees."""
        shares = np.nan_to_num(parameters["shares"]).clip(0, 1).reshape(-1, self.classes)
        votes = np.zeros((len(x), self.classes))
        for rows, binned in self._binned(x):
            votes[rows] = shares[self._descend(binned, parameters)[1]].mean(1)
        return np.log(_shares(votes + _SMALLEST_SHARE))

    def _level(self, parameters: Parameters) -> int:
        return int(_whole(parameters["level"], 0, self.depth)[0])

    def _candidates(self, level: int) -> Floats:
        random = np.random.default_rng([self.seed, level])
        nodes = range(self.trees * self.width)
        drawn = [random.choice(self.features, self.tries, replace=False) for _ in nodes]
        return np.array(drawn, np.float64).reshape(self.trees, self.width, self.tries)

    def _binned(self, x: NDArray[np.floating[Any]]) -> Iterator[tuple[slice, Integers]]:
        """A missing value counts as 0, the middle of the range."""
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = np.nan_to_num(x[rows].astype(np.float64)).clip(-1, 1)
            yield rows, _whole((values + 1) * self.bins / 2, 0, self.bins - 1)

    def _descend(self, binned: Integers, parameters: Parameters) -> tuple[Integers, Integers]:
        """For each row and tree: its slot on the growing level, and the last side that it took."""
        feature = _whole(parameters["feature"], 0, self.features - 1).ravel()
        threshold = _whole(parameters["threshold"], 0, self.bins - 1).ravel()
        child = _whole(parameters["child"], _CLOSED, self.width - 1).ravel()
        slots, taken = np.zeros((2, len(binned), self.trees), np.int64)
        for level in range(self._level(parameters)):
            row, tree = np.nonzero(slots != _CLOSED)
            node = (level * self.trees + tree) * self.width + slots[row, tree]
            side = 2 * node + (binned[row, feature[node]] > threshold[node])
            slots[row, tree], taken[row, tree] = child[side], side
        return slots, taken

    def _allot_slots(self, impurity: Floats) -> Integers:
        by_tree = impurity.reshape(self.trees, -1)
        rank = np.argsort(np.argsort(-by_tree, kind="stable"))
        return np.where((rank < self.width) & (by_tree > 1e-9), rank, _CLOSED).reshape(
            impurity.shape
        )


def _whole(values: Floats, low: int, high: int) -> Integers:
    return np.nan_to_num(values).clip(low, high).astype(np.int64)


def _shares(counts: Floats) -> Floats:
    shares: Floats = counts / counts.sum(-1, keepdims=True).clip(1e-12)
    return shares


def _impurity(counts: Floats) -> Floats:
    """Entropy times the number of rows, so that the sides of a split add up."""
    impurity: Floats = -(counts * np.log(_shares(counts).clip(1e-12))).sum(-1)
    return impurity


def _best_splits(
    histograms: Floats, least: float
) -> tuple[Integers, Integers, Floats, NDArray[np.bool_]]:
    """For each node: the candidate, its threshold, both sides' counts, and whether it may split."""
    trees, width, _, bins, classes = histograms.shape
    left = histograms.cumsum(3)
    # Noise cancels in the sums, so negative counts are cut off only afterwards.
    sides = np.stack([left, left[..., -1:, :] - left], -2).clip(0)
    sides = sides.reshape(trees, width, -1, 2, classes)
    gain = _impurity(sides.sum(-2)) - _impurity(sides).sum(-1)
    gain[sides.sum(-1).min(-1) < least] = -np.inf
    best = gain.argmax(-1)
    chosen = np.take_along_axis(sides, best[..., None, None, None], 2)[:, :, 0]
    return best // bins, best % bins, chosen, gain.max(-1) > -np.inf
