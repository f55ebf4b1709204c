"""Boosted trees as arrays. Node n has the children 2n + 1 and 2n + 2, and every tree is full."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.method import State
from wardsum.learning.methods.trees.splits import packed, unpacked
from wardsum.learning.tensors import Floats, Integers, Tensors

_LARGEST_LEAF = 1e6


@dataclass(frozen=True)
class Binned:
    """Rows' bin numbers, a line for each column."""

    codes: NDArray[np.int16]

    @classmethod
    def of(cls, x: NDArray[Any], widths: Integers) -> Self:
        return cls(np.ascontiguousarray(np.nan_to_num(x).clip(0, widths - 1).T, np.int16))

    def __len__(self) -> int:
        return int(self.codes.shape[1])

    def at(self, columns: Integers) -> NDArray[np.int16]:
        """Each row's bin in a column of its own."""
        return self.codes.ravel().take(columns * len(self) + np.arange(len(self)))


@dataclass(frozen=True)
class Ensemble:
    """It reads a method's state, which may hold any values where a cohort can change."""

    state: State
    widths: Integers

    @staticmethod
    def empty(trees: int, depth: int, widths: Integers, outputs: int) -> Tensors:
        nodes = trees, 2**depth - 1
        return {
            "grown": np.zeros(1, np.int64),
            "base": np.zeros(outputs),
            "feature": np.zeros(nodes, np.int64),
            "right": packed(np.zeros((*nodes, widths.max()), bool)),
            "leaves": np.zeros((trees, 2**depth, outputs)),
        }

    def __len__(self) -> int:
        return int(self.state["grown"].clip(0, len(self.state["feature"]))[0])

    @property
    def depth(self) -> int:
        return int(self.state["feature"].shape[1]).bit_length()

    def leaf_values(self, tree: int) -> Floats:
        return _finite(self.state["leaves"][tree])

    def places(self, binned: Binned, tree: int, level: int) -> Integers:
        """Each row's node, counted along that level."""
        width, nodes = self.widths.max(), np.zeros(len(binned), np.int64)
        feature = self.state["feature"][tree].clip(0, len(self.widths) - 1)
        right = unpacked(self.state["right"][tree], width)
        child = (2 * np.arange(len(right))[:, None] + 1 + right).ravel()
        for _ in range(level):
            nodes = child.take(nodes * width + binned.at(feature.take(nodes)))
        return np.asarray(nodes - (2**level - 1))

    def added(self, binned: Binned, first: int = 0, earlier: Floats | None = None) -> Floats:
        """What the trees add to each row's scores, given what those before `first` do."""
        total = np.zeros((len(binned), len(self.base))) if earlier is None else earlier.copy()
        for tree in range(first, len(self)):
            total += self.leaf_values(tree).take(self.places(binned, tree, self.depth), axis=0)
        return total

    def exported(self, bins: Any) -> Any:
        """`added`, of a `Traced` array. It goes down all the trees at once."""
        trees, splits = self.state["feature"].shape
        width, starts = self.widths.max(), np.arange(trees) * splits
        feature, right = self.state["feature"].ravel(), unpacked(self.state["right"], width).ravel()
        nodes = bins[:, :1] * np.zeros(trees, np.int64)
        for _ in range(self.depth):
            own = np.take_along_axis(bins, (starts + nodes).pick(feature), 1)
            nodes = 2 * nodes + 1 + ((starts + nodes) * width + own).pick(right)
        leaves = _finite(self.state["leaves"]).reshape(-1, len(self.base))
        return (np.arange(trees) * (splits + 1) + nodes - splits).pick(leaves).sum(1)

    @property
    def base(self) -> Floats:
        return _finite(self.state["base"])


def _finite(values: Floats) -> Floats:
    return np.nan_to_num(values).clip(-_LARGEST_LEAF, _LARGEST_LEAF)
