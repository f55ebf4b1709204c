"""Boosted trees with noise, on random splits (Maddock and others, 2022).

Choosing a split would cost more privacy than it is worth. So each tree divides two columns at
random, and only the sums of its leaves are released. A round adds a batch of trees.
"""

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.trees.boosting import Boosting
from wardsum.learning.methods.trees.grid import MISSING
from wardsum.learning.methods.trees.splits import histograms, packed
from wardsum.learning.tensors import Floats, Integers, Tensors
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

BATCH = 8
# Curvatures only set the length of a step, so they go at this share of the gradients' scale.
_CURVATURE_SHARE = 0.25
# A batch's trees all see the same errors. Together they may take this many Newton steps, and two
# would no longer converge.
_STRIDE = 1.5


class PrivateBoosting(Boosting):
    """`learning_rate` is how far the noise of all the trees may move a score.

    A leaf's step is damped by its noise, so a leaf with few patients hardly moves.
    """

    kind: Literal["private-boosting"] = "private-boosting"

    @staticmethod
    def rounds_for(trees: int) -> int:
        return 1 + math.ceil(trees / BATCH)

    @property
    def needed_rounds(self) -> int:
        return self.rounds_for(self.trees)

    def problems(self) -> list[str]:
        return super().problems() if self.setup.noised else ["random splits are only for noise"]

    def describe(self) -> str:
        return (
            f"the outcome's totals, and the model's errors in the leaves of "
            f"{counted(self.trees, 'tree')} whose splits are drawn at random"
        )

    def sentence(self) -> str:
        return (
            f"{counted(self.trees, 'gradient-boosted tree')} of depth {self.depth} had random "
            "splits, and leaves estimated from noised sums."
        )

    @property
    def _shape(self) -> tuple[int, int, int]:
        return min(BATCH, self.trees), 2**self.depth, 2 * self.objective.scores

    def release(self) -> RowSums:
        size = max(math.prod(self._shape), self.objective.opening_size)
        return RowSums(size, self._sensitivity, reach=self._boost)

    def _sensitivity(self, norm: int) -> float:
        return math.pow(self._shape[0] * sum(own**norm for own in self._limits(norm)), 1 / norm)

    def _limits(self, norm: int) -> tuple[float, float]:
        """On the norms of a row's gradients and of its scaled curvatures."""
        moving = math.pow(self.objective.moving, 1 / norm)
        return moving, _CURVATURE_SHARE * math.pow(min(self.objective.scores, 4), 1 / norm)

    def _batch(self, state: State) -> range:
        first = len(self.ensemble(state))
        return range(first, min(first + BATCH, self.trees))

    def backlog(self, rows: "Rows", state: State) -> int:
        """A site that missed rounds has more trees to apply. Each doubling is timed afresh."""
        grown, known = len(self.ensemble(state)), self._progress(rows, state)
        return grown.bit_length() if grown - (known.trees if known else 0) > BATCH else 0

    def outputs(self, outputs: NDArray[Any], state: State) -> Floats:
        """Trees that are not yet grown add nothing, and make every evaluation the same work."""
        return super().outputs(outputs, {**state, "grown": np.array([self.trees])})

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        """The first round does the same work as the others, so that it can stand for their time."""
        objective, weights = self.objective, self._weights(rows, state)
        binned, scores = self._scores(rows, state)
        with np.errstate(all="ignore"):
            gradients, curvatures = objective.derivatives(scores, rows.y, self.unit(state))
        curvatures = (curvatures / objective.curvature).clip(0, 1)
        curvatures /= (curvatures.sum(axis=1, keepdims=True) / 4).clip(1)
        values = np.nan_to_num(np.hstack([gradients.clip(-1, 1), _CURVATURE_SHARE * curvatures]))
        # The cast truncates toward zero, so rounding adds nothing to the sensitivity.
        values = (values * weights[:, None]).astype(np.int64)
        total, ensemble = np.zeros(self.release().size, np.int64), self.ensemble(state)
        by_tree = total[: math.prod(self._shape)].reshape(self._shape)
        for sums, tree in zip(by_tree, self._batch(state), strict=False):
            sums[:] = histograms(
                ensemble.places(binned, tree, self.depth)[:, None], values, len(sums)
            )
        if not state["step"][0]:
            total[:] = 0
            # There is room for as much as all the batch's gradients together.
            total[: objective.opening_size] = objective.opening(rows.y, weights) * self._boost
        return total

    @property
    def _boost(self) -> int:
        return math.isqrt(self._shape[0] * self.objective.moving)

    def absorb(self, total: Total, state: State) -> Tensors:
        if not state["step"][0]:
            opening = Total(total.values / self._boost, total.noise / self._boost)
            return self._opened(opening) | self._random_splits()
        batch, leaves, gains = self._batch(state), state["leaves"].copy(), state["gains"].copy()
        sums = total.values[: math.prod(self._shape)].reshape(self._shape)[: len(batch)]
        gradients, curvatures = np.split(sums, 2, axis=-1)
        curvatures = curvatures.clip(0) * (self.objective.curvature / _CURVATURE_SHARE)
        damping = max(total.noise, 1) * math.sqrt(self.trees) / self.learning_rate
        stiffness = curvatures * max(len(batch) / _STRIDE, 1) + damping
        leaves[batch] = -gradients / stiffness
        for tree, own, firmness in zip(batch, gradients, stiffness, strict=True):
            self._credit(gains, state["feature"][tree], own, firmness, total.noise)
        grown = np.array([batch.stop])
        return {"step": state["step"] + 1, "grown": grown, "leaves": leaves, "gains": gains}

    def _credit(
        self, gains: Floats, features: Integers, gradients: Floats, stiffness: Floats, noise: float
    ) -> None:
        """Each of a tree's columns gets what its own groups gain, less what noise alone would."""
        groups = 2 ** self._levels[0], -1, self.objective.scores
        gradients, stiffness = gradients.reshape(groups), stiffness.reshape(groups)
        for column, other in zip(features[[0, -1]], (1, 0), strict=True):
            squares = gradients.sum(other) ** 2 - gradients.shape[other] * noise * noise
            whole = gradients.sum((0, 1)) ** 2 - math.prod(gradients.shape[:2]) * noise * noise
            gain = (squares / stiffness.sum(other)).sum() - (whole / stiffness.sum((0, 1))).sum()
            gains[column] += gain

    def disclose(self, state: State) -> Tensors:
        return {name: state[name] for name in self.start()}

    @property
    def _levels(self) -> tuple[int, int]:
        """How many of a tree's levels each of its columns has."""
        return self.depth - self.depth // 2, self.depth // 2

    def _random_splits(self) -> Tensors:
        """Each column in turn comes first. The raw stream is the same in every numpy."""
        stream, count = np.random.PCG64(self.setup.seed), len(self.widths)
        feature = np.zeros((self.trees, 2**self.depth - 1), np.int64)
        right = np.zeros((*feature.shape, self.widths.max()), bool)
        firsts = np.resize(stream.random_raw(count).argsort(kind="stable"), self.trees)
        for tree, first in enumerate(firsts):
            second, level = (first + 1 + stream.random_raw() % max(count - 1, 1)) % count, 0
            for column, levels in zip((first, second), self._levels, strict=True):
                groups = self._random_groups(stream, int(column), 2**levels)
                for done in range(levels):
                    along = np.arange(2**level)
                    middles = (2 * (along % 2**done) + 1) * 2 ** (levels - 1 - done)
                    feature[tree, along + 2**level - 1] = column
                    right[tree, along + 2**level - 1, : len(groups)] = groups >= middles[:, None]
                    level += 1
        return {"feature": feature, "right": packed(right)}

    def _random_groups(self, stream: np.random.PCG64, column: int, count: int) -> Integers:
        """Each bin's group: any levels together, or a run of a number's bins."""
        width = self.widths[column]
        order = stream.random_raw(width - 1).argsort(kind="stable")
        if self.task.features[column].levels:
            groups = order % count
        else:
            groups = np.searchsorted(
                np.sort(order[order > 0][: count - 1]), range(width - 1), "right"
            )
        return np.insert(groups, MISSING, stream.random_raw() % count)
