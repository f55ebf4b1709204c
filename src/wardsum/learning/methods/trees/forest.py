"""A random forest grown one level a round from summed class histograms.

It takes a table's binned columns, or a model's outputs in even bins from -1 to 1. Each side of a
split holds `min_cell` patients. Trees differ by the features that each node may try. Rows are not
resampled, so each adds a known amount to the sum.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.data.schema import MAX_COLUMNS
from wardsum.learning.methods.arithmetic import log
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.prepare.inputs import ROUNDING
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.trees.grid import width as bins_of
from wardsum.learning.methods.trees.splits import Splitter, histograms, packed, unpacked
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

    A node has a `feature`, the bins that go `right`, and for each side the class `shares` and the
    `child`'s slot on the next level, or -1. `candidates` are the features that the nodes of `level`
    try.
    """

    predicts = True

    kind: Literal["forest"] = "forest"
    name: str = "forest"
    rounds: int = Field(default=10, ge=1, le=16)  # its depth
    features: int = Field(ge=1, le=MAX_COLUMNS)  # columns, or outputs of the model
    trees: int = Field(default=50, ge=1, le=1000)
    bins: int = Field(default=8, ge=2, le=256)
    labelled: float = Field(default=1, gt=0, le=1)

    def problems(self) -> list[str]:
        if self.setup.noised:
            return ["a forest cannot be grown with noise"]
        if not ((self.setup.has_code or self.setup.built_in) and self.classes):
            return ["a forest needs a model, and an outcome with classes"]
        if self.setup.built_in and self.features != len(self.task.features):
            return ["a forest on a table takes each of its columns"]
        if self.width < min(2, self.rounds):
            return [
                f"the forest's histograms would pass {LARGEST_SIZE:,} values a round; "
                "use fewer trees or fewer bins"
            ]
        return []

    def describe(self) -> str:
        return "a forest's splits, and the share of each outcome in its leaves"

    def reads_outputs(self) -> bool:
        return True

    def release(self) -> RowSums:
        return RowSums(math.prod(self._histograms))

    def uses(self, rows: "Rows") -> Flags:
        return rows.labelled(self.labelled)

    def disclose(self, state: State) -> Tensors:
        """Only the leaves' shares, and too roughly to count their patients by."""
        shown = {name: state[name] for name in ("level", "feature", "right", "child")}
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
        room = LARGEST_SIZE // (self.trees * self.tries * self._summed_bins * self.classes)
        return min(1 << (self.rounds - 1), room)

    @cached_property
    def _bins(self) -> int:
        """Of the feature with most, the one for missing values included."""
        columns = self.task.features if self.setup.built_in else ()
        return max((bins_of(column, self.bins) for column in columns), default=1 + self.bins)

    @property
    def _summed_bins(self) -> int:
        """The last so many. A model's outputs are never missing."""
        return self._bins if self.setup.built_in else self.bins

    @cached_property
    def _unordered(self) -> Flags:
        if not self.setup.built_in:
            return np.zeros(self.features, bool)
        return np.array([bool(column.levels) for column in self.task.features])

    @property
    def _histograms(self) -> tuple[int, ...]:
        return self.trees, self.width, self.tries, self._summed_bins, self.classes

    def start(self) -> Tensors:
        nodes = self.rounds, self.trees, self.width
        return {
            "level": np.zeros(1),
            "candidates": self._candidates(0),
            "feature": np.zeros(nodes),
            "right": packed(np.zeros((*nodes, self._bins), bool)),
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
            bins = binned[row[:, None], candidates[tree, slot]] - (self._bins - self._summed_bins)
            labels, weights = rows.y[block][row, None], rows.patient_weights[block][row]
            place = tree[:, None], slot[:, None], np.arange(self.tries), bins, labels
            total += histograms(np.ravel_multi_index(place, self._histograms), weights, len(total))
        return total

    def absorb(self, total: Total, state: State) -> Tensors:
        grown = {name: state[name].copy() for name in ("feature", "right", "child", "shares")}
        if (level := self._level(state)) == self.rounds:
            return grown
        least = max(self.setup.rules.min_cell - ROUNDING, 0.5)
        counts = total.values.reshape(-1, *self._histograms[2:])
        counts = np.pad(counts, ((0, 0), (0, 0), (self._bins - self._summed_bins, 0), (0, 0)))
        sums = np.concatenate([counts, counts.sum(-1, keepdims=True)], -1)
        candidates = _whole(state["candidates"], 0, self.features - 1).reshape(len(sums), -1)
        best = Splitter(least, _purity, _telling_share).best(sums, self._unordered[candidates])
        nodes = self.trees, self.width
        splits, sides = best.gain.reshape(nodes) > 0, best.sides[..., :-1].reshape(*nodes, 2, -1)
        # A node with no good split predicts the same on both sides.
        sides = np.where(splits[..., None, None], sides, sides.sum(2, keepdims=True))
        grown["feature"][level] = candidates[np.arange(len(sums)), best.tried].reshape(nodes)
        grown["right"][level] = packed(best.right).reshape(*nodes, -1)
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
        binned, (feature, right, child) = self._bins_of(outputs), self._splits(state)
        slots: Any = binned[:, :1] * np.zeros(self.trees, np.int64)
        taken = slots
        for level in range(self._level(state)):
            is_open = slots != _CLOSED
            node = (level * self.trees + np.arange(self.trees)) * self.width + slots * is_open
            cell = node * self._bins + np.take_along_axis(binned, node.pick(feature), 1)
            side = 2 * node + cell.pick(right)
            slots, taken = (
                np.where(is_open, side.pick(child), slots),
                np.where(is_open, side, taken),
            )
        shares = np.nan_to_num(state["shares"]).clip(0, 1).reshape(-1, self.classes)
        return np.log(_shares(taken.pick(shares).mean(1) + _SMALLEST_SHARE))

    def _splits(self, state: State) -> tuple[Integers, Flags, Integers]:
        """By node, its feature; by its bins, which go right; by its sides, the next slot."""
        feature = _whole(state["feature"], 0, self.features - 1).ravel()
        right = unpacked(state["right"], self._bins).ravel()
        return feature, right, _whole(state["child"], _CLOSED, self.width - 1).ravel()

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
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            yield rows, self._bins_of(x[rows])

    def _bins_of(self, x: NDArray[np.floating[Any]]) -> Integers:
        """A model's missing output counts as 0, the middle of the range."""
        values = np.nan_to_num(x.astype(np.float64))
        if not self.setup.built_in:
            values = 1 + (values.clip(-1, 1) + 1) * self.bins / 2
        return _whole(values, 0, self._bins - 1)

    def _descend(self, binned: Integers, state: State) -> tuple[Integers, Integers]:
        """For each row and tree: its slot on the growing level, and the last side that it took."""
        feature, right, child = self._splits(state)
        slots, taken = np.zeros((2, len(binned), self.trees), np.int64)
        for level in range(self._level(state)):
            row, tree = np.nonzero(slots != _CLOSED)
            node = (level * self.trees + tree) * self.width + slots[row, tree]
            side = 2 * node + right[node * self._bins + binned[row, feature[node]]]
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


def _purity(sums: Floats) -> Floats:
    return -_impurity(sums[..., :-1].clip(0))


def _telling_share(sums: Floats) -> Floats:
    """Each bin's share of the node's commonest class."""
    commonest = sums[..., :-1].sum(-2, keepdims=True).argmax(-1, keepdims=True)
    return np.take_along_axis(_shares(sums[..., :-1]), commonest, -1)[..., 0]
