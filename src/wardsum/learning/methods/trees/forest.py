"""A random forest grown one level a round from summed class histograms.

Splits lie on fixed public bin edges, so none carries a patient's value, and each side of one holds
`min_cell` patients. Trees differ by the
features that each node may try. Rows are not resampled, so each adds a known amount to the sum.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.learning.methods.arithmetic import log
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.prepare.inputs import ROUNDING
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

LARGEST_SIZE = 300_000
_ROWS_AT_ONCE = 2048
_CLOSED = -1
_SMALLEST_SHARE = 1e-4
_SHARE_STEPS = 16


class Forest(Method):
    """Each level of a tree has `width` slots for nodes, which go to those with most left to gain.

    A node has a `feature`, a `threshold` (the last bin of its left side), and for each side the
    class `shares` and the `child`'s slot on the next level, or -1. `candidates` are the features
    that the nodes of `level` try.
    """

    kind: Literal["forest"] = "forest"
    name: str = "forest"
    rounds: int = Field(default=10, ge=1, le=16)  # its depth
    features: int = Field(ge=1, le=4096)  # how many outputs the model gives it
    trees: int = Field(default=50, ge=1, le=1000)
    bins: int = Field(default=8, ge=2, le=256)
    labelled: float = Field(default=1, gt=0, le=1)

    def problems(self) -> list[str]:
        if self.setup.noised:
            return ["a forest cannot be grown with noise"]
        if not (self.setup.has_code and self.classes):
            return ["a forest needs a model, and an outcome with classes"]
        if self.width < min(2, self.rounds):
            return [
                f"the forest's histograms would pass {LARGEST_SIZE:,} values a round; "
                "use fewer trees or fewer bins"
            ]
        return []

    def describe(self) -> str:
        return "a forest's splits, and the share of each outcome in its leaves"

    def release(self) -> RowSums:
        return RowSums(math.prod(self._histograms))

    def uses(self, rows: "Rows") -> Flags:
        return rows.labelled(self.labelled)

    def disclose(self, state: State) -> Tensors:
        """Only the leaves' shares, and too roughly to count their patients by."""
        shown = {name: state[name] for name in ("level", "feature", "threshold", "child")}
        shares = state["shares"]
        if self.setup.rules.min_cell:
            shares = np.rint(shares * _SHARE_STEPS) / _SHARE_STEPS
        is_leaf = (state["child"] == _CLOSED)[..., None]
        return shown | {"shares": np.where(is_leaf, shares, 1 / self.classes)}

    def sentence(self) -> str:
        return (
            f"A random forest of {counted(self.trees, 'tree')}, at most {self.rounds} deep, was "
            "grown on the model's features from summed histograms."
        )

    @property
    def classes(self) -> int:
        return len(self.task.classes)

    @property
    def tries(self) -> int:
        return math.isqrt(self.features)

    @property
    def width(self) -> int:
        room = LARGEST_SIZE // (self.trees * self.tries * self.bins * self.classes)
        return min(1 << (self.rounds - 1), room)

    @property
    def _histograms(self) -> tuple[int, ...]:
        return self.trees, self.width, self.tries, self.bins, self.classes

    def start(self) -> Tensors:
        nodes = self.rounds, self.trees, self.width
        return {
            "level": np.zeros(1),
            "candidates": self._candidates(0),
            "feature": np.zeros(nodes),
            "threshold": np.zeros(nodes),
            "child": np.full((*nodes, 2), float(_CLOSED)),
            "shares": np.full((*nodes, 2, self.classes), 1 / self.classes),
        }

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        rows = rows.take(self.uses(rows))
        candidates = _whole(state["candidates"], 0, self.features - 1)
        total = np.zeros(self.release().size, np.int64)
        for block, binned in self._binned(runner.outputs(rows, reuse=True)):
            slots, _ = self._descend(binned, state)
            row, tree = np.nonzero(slots != _CLOSED)
            slot = slots[row, tree]
            bins = binned[row[:, None], candidates[tree, slot]]
            labels, weights = rows.y[block][row, None], rows.patient_weights[block][row, None]
            place = tree[:, None], slot[:, None], np.arange(self.tries), bins, labels
            cells = np.ravel_multi_index(place, self._histograms)
            np.add.at(total, cells.ravel(), weights.repeat(self.tries))
        return total

    def absorb(self, total: Total, state: State) -> Tensors:
        grown = {name: state[name].copy() for name in ("feature", "threshold", "child", "shares")}
        if (level := self._level(state)) == self.rounds:
            return grown
        least = max(self.setup.rules.min_cell - ROUNDING, 0.5)
        tried, threshold, sides, splits = _best_splits(
            total.values.reshape(self._histograms), least
        )
        # A node with no good split predicts the same on both sides.
        sides = np.where(splits[..., None, None], sides, sides.sum(2, keepdims=True))
        feature = np.take_along_axis(state["candidates"], tried[..., None], 2)[..., 0]
        grown["feature"][level], grown["threshold"][level] = feature, threshold
        grown["shares"][level] = _shares(sides + 5e-4)
        if level + 1 < self.rounds:
            divisible = splits[..., None] & (sides.sum(-1) >= 2 * least)
            grown["child"][level] = self._allot_slots(np.where(divisible, _impurity(sides), 0))
        return {
            **grown,
            "level": np.array([level + 1.0]),
            "candidates": self._candidates(level + 1),
        }

    def finished(self, state: State) -> bool:
        level = self._level(state)
        return level == self.rounds or (level > 0 and not (state["child"][level - 1] >= 0).any())

    def outputs(self, outputs: NDArray[Any], state: State) -> Floats:
        """The logarithm of the class shares in each row's leaves, averaged over the trees."""
        shares = np.nan_to_num(state["shares"]).clip(0, 1).reshape(-1, self.classes)
        votes = np.zeros((len(outputs), self.classes))
        for rows, binned in self._binned(outputs):
            votes[rows] = shares[self._descend(binned, state)[1]].mean(1)
        return np.log(_shares(votes + _SMALLEST_SHARE))

    def exported_outputs(self, outputs: Any, state: State) -> Any:
        values = np.nan_to_num(outputs.astype(np.float64)).clip(-1, 1)
        binned = _whole((values + 1) * self.bins / 2, 0, self.bins - 1)
        feature, threshold, child = self._splits(state)
        slots: Any = binned[:, :1] * np.zeros(self.trees, np.int64)
        taken = slots
        for level in range(self._level(state)):
            is_open = slots != _CLOSED
            node = (level * self.trees + np.arange(self.trees)) * self.width + slots * is_open
            side = 2 * node + (
                np.take_along_axis(binned, node.pick(feature), 1) > node.pick(threshold)
            )
            slots, taken = (
                np.where(is_open, side.pick(child), slots),
                np.where(is_open, side, taken),
            )
        shares = np.nan_to_num(state["shares"]).clip(0, 1).reshape(-1, self.classes)
        return np.log(_shares(taken.pick(shares).mean(1) + _SMALLEST_SHARE))

    def _splits(self, state: State) -> tuple[Integers, Integers, Integers]:
        """By node, its feature and threshold; and by side, its slot on the next level."""
        feature = _whole(state["feature"], 0, self.features - 1).ravel()
        threshold = _whole(state["threshold"], 0, self.bins - 1).ravel()
        return feature, threshold, _whole(state["child"], _CLOSED, self.width - 1).ravel()

    def _level(self, state: State) -> int:
        return int(_whole(state["level"], 0, self.rounds)[0])

    def _candidates(self, level: int) -> Floats:
        """From the raw stream, which unlike `Generator`'s draws is the same in every numpy."""
        stream = np.random.PCG64([self.setup.seed, level])
        drawn = [
            stream.random_raw((self.width, self.features)).argsort(kind="stable")[:, : self.tries]
            for _ in range(self.trees)
        ]
        return np.array(drawn, np.float64)

    def _binned(self, x: NDArray[np.floating[Any]]) -> Iterator[tuple[slice, Integers]]:
        """A missing value counts as 0, the middle of the range."""
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = np.nan_to_num(x[rows].astype(np.float64)).clip(-1, 1)
            yield rows, _whole((values + 1) * self.bins / 2, 0, self.bins - 1)

    def _descend(self, binned: Integers, state: State) -> tuple[Integers, Integers]:
        """For each row and tree: its slot on the growing level, and the last side that it took."""
        feature, threshold, child = self._splits(state)
        slots, taken = np.zeros((2, len(binned), self.trees), np.int64)
        for level in range(self._level(state)):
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
    impurity: Floats = -(counts * log(_shares(counts).clip(1e-12))).sum(-1)
    return impurity


def _best_splits(
    histograms: Floats, least: float
) -> tuple[Integers, Integers, Floats, NDArray[np.bool_]]:
    """For each node: the candidate, its threshold, both sides' counts, and whether it may split."""
    trees, width, _, bins, classes = histograms.shape
    left = histograms.cumsum(3)
    sides = np.stack([left, left[..., -1:, :] - left], -2).clip(0)
    sides = sides.reshape(trees, width, -1, 2, classes)
    gain = _impurity(sides.sum(-2)) - _impurity(sides).sum(-1)
    gain[sides.sum(-1).min(-1) < least] = -np.inf
    best = gain.argmax(-1)
    chosen = np.take_along_axis(sides, best[..., None, None, None], 2)[:, :, 0]
    return best // bins, best % bins, chosen, gain.max(-1) > -np.inf
