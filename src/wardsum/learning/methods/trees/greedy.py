"""Gradient boosting from summed histograms (Chen and Guestrin, 2016), without noise.

A round costs far more than its arithmetic, so several trees grow at once, each one level behind
the one before it. Every round then finishes a tree. Its leaves come from the latest gradients, so
only its upper splits are a few trees out of date.
"""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.learning.methods.groups import Groups, Partition
from wardsum.learning.methods.method import Runner, State
from wardsum.learning.methods.prepare.inputs import ROUNDING
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.trees.boosting import MAX_DEPTH, MAX_TREES, Boosting, shortened
from wardsum.learning.methods.trees.ensemble import Binned
from wardsum.learning.methods.trees.gains import Gains
from wardsum.learning.methods.trees.splits import Splitter, histograms, packed
from wardsum.learning.methods.wide_sums import DIGITS, from_digits, to_digits
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# A gradient beyond this counts as this, which only shortens a step.
_REACH = 32
# Beyond so many values a round, a node tries fewer columns.
_USUAL_SIZE = 150_000
# A leaf's gradient counts only as far as it exceeds this many standard errors.
_DOUBT = 1.5
_ONE_IN = 8  # of the training patients is kept apart for early stopping
_SMALL_APART = "small/early-stopping"


class GreedyBoosting(Boosting):
    """A cell of a histogram has the gradients, the curvatures, and then the patients."""

    kind: Literal["boosting"] = "boosting"
    columns: float = Field(default=0.5, gt=0, le=1)  # the share that each level of a tree tries
    penalty: float = Field(default=5, gt=0, le=1e9)  # as if a leaf had so many more patients
    smallest_leaf: int = Field(default=1, ge=1, le=10**9)
    early_stopping: int | None = Field(default=None, ge=1, le=MAX_TREES)

    @staticmethod
    def rounds_for(trees: int, depth: int, early_stopping: int | None) -> int:
        """Early stopping needs one more, to judge the last tree."""
        return trees + depth + (1 if early_stopping else 0)

    @property
    def needed_rounds(self) -> int:
        return self.rounds_for(self.trees, self.depth, self.early_stopping)

    def problems(self) -> list[str]:
        return ["splits cannot be chosen with noise"] if self.setup.noised else super().problems()

    def describe(self) -> str:
        return (
            f"up to {counted(self.trees, 'boosted tree')}: splits, values for leaves of at least "
            f"{counted(self._least, 'patient')}, and each column's share of the gain"
        )

    def sentence(self) -> str:
        apart = f"; one training patient in {_ONE_IN} was kept apart to stop them early"
        return (
            f"Up to {counted(self.trees, 'gradient-boosted tree')} of depth {self.depth} were "
            f"grown from summed histograms, at a learning rate of {self.learning_rate:g}"
            f"{apart if self.early_stopping else ''}."
        )

    def groups(self) -> dict[str, Groups]:
        if not self.early_stopping:
            return {}
        return {"early-stopping": Partition(2, lambda rows: _drawn_apart(rows).astype(np.int64))}

    # The vector: each level's histograms; then all squared gradients, all curvatures, and the loss
    # of the patients who are kept apart

    @property
    def _least(self) -> int:
        return max(self.setup.rules.min_cell, self.smallest_leaf)

    @property
    def _sums(self) -> int:
        return 2 * self.objective.scores + 1

    @cached_property
    def _cells(self) -> int:
        """How many bins a node has room for."""
        room = _USUAL_SIZE // (self._sums * (2**self.depth - 1))
        return int(max(min(math.ceil(self.columns * self.widths.sum()), room), self.widths.max()))

    def release(self) -> RowSums:
        size = (2**self.depth - 1) * self._cells * self._sums
        return RowSums(max(size, self.objective.opening_size) + 3 * DIGITS, reach=_REACH)

    def _growing(self, state: State) -> Iterator[tuple[int, int, slice]]:
        """Each unfinished tree, the level that it splits next, and that level's nodes."""
        for level in range(self.depth):
            if 0 <= (tree := int(state["step"][0]) - 1 - level) < self.trees:
                yield tree, level, slice(2**level - 1, 2 ** (level + 1) - 1)

    def _tried(self, tree: int, level: int) -> tuple[Integers, Integers]:
        """A random choice of columns that fits in a node's cells, and where each one starts."""
        return _columns_tried(
            self.setup.seed, tree, level, tuple(self.widths.tolist()), self._cells
        )

    def _stops_early(self, state: State) -> bool:
        return bool(self.early_stopping) and not state.get(_SMALL_APART, np.zeros(1)).any()

    # At a site

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        total, objective = np.zeros(self.release().size, np.int64), self.objective
        weights = self._weights(rows, state)
        if not state["step"][0]:
            total[: objective.opening_size] = objective.opening(rows.y, weights)
            return total
        binned, scores = self._scores(rows, state)
        derivatives = np.hstack(objective.derivatives(scores, rows.y, self.unit(state)))
        values = (derivatives.clip(-_REACH, _REACH) * weights[:, None]).astype(np.int64)
        values = np.column_stack([values, rows.patient_weights])
        loss = 0.0
        if self._stops_early(state) and (apart := _drawn_apart(rows)).any():
            losses = objective.losses(scores[apart], rows.y[apart], self.unit(state))
            loss, values[apart] = (losses.clip(-1e30, 1e30) * weights[apart]).sum() / rows.unit, 0
        gradients, curvatures = np.hsplit(values[:, :-1] / rows.unit, 2)
        total[-3 * DIGITS :] = to_digits(np.array([(gradients**2).sum(), curvatures.sum(), loss]))
        by_node = self._by_node(total)
        for tree, level, nodes in self._growing(state):
            by_node[nodes] = self._histograms(binned, values, state, tree, level)
        return total

    def _by_node(self, vector: NDArray[Any]) -> NDArray[Any]:
        shape = 2**self.depth - 1, self._cells, self._sums
        return vector[: math.prod(shape)].reshape(shape)

    def _histograms(
        self, binned: Binned, values: Integers, state: State, tree: int, level: int
    ) -> Integers:
        columns, starts = self._tried(tree, level)
        nodes = self.ensemble(state).places(binned, tree, level)
        cells = binned.codes[columns] + starts[:, None] + nodes * self._cells
        return histograms(cells.T, values, 2**level * self._cells).reshape(2**level, -1, self._sums)

    # From the cohort's total

    def absorb(self, total: Total, state: State) -> Tensors:
        if not state["step"][0]:
            return self._opened(total) | {"node-gains": np.zeros(state["feature"].shape)}
        changes = {k: state[k].copy() for k in ("feature", "right", "leaves", "node-gains")}
        squares, curvature, loss = from_digits(total.values[-3 * DIGITS :])
        changes |= {"step": state["step"] + 1} | self._judged(loss, state)
        if not (growing := list(self._growing(state))):
            return changes
        tried, sums = self._laid_out(self._by_node(total.values), growing)
        unordered = np.array([bool(column.levels) for column in self.task.features])[tried]
        splits = Splitter(self._least - ROUNDING, self._worth, self._rank).best(sums, unordered)
        trees = np.concatenate([np.full(2**level, tree) for tree, level, _ in growing])
        at = trees, growing[0][2].start + np.arange(len(trees))
        changes["feature"][at] = tried[np.arange(len(trees)), splits.tried] * (splits.gain > 0)
        changes["right"][at], changes["node-gains"][at] = packed(splits.right), splits.gain
        tree, level, _ = growing[-1]
        if level == self.depth - 1:
            leaves = splits.sides[-(2**level) :].reshape(2**self.depth, -1)
            steps = self._steps(leaves, squares / (curvature or 1))
            changes["leaves"][tree] = shortened(self.learning_rate * steps)
            changes["grown"] = np.array([tree + 1])
        return changes

    def _laid_out(
        self, by_node: Floats, growing: list[tuple[int, int, slice]]
    ) -> tuple[Integers, Floats]:
        """Each node's columns and their histograms, all of one shape. A level may repeat one."""
        choices = [self._tried(tree, level) for tree, level, _ in growing]
        most, bins = max(len(columns) for columns, _ in choices), np.arange(self.widths.max())
        by_node, tried, sums = np.pad(by_node, ((0, 0), (0, 1), (0, 0))), [], []
        for (_, level, nodes), choice in zip(growing, choices, strict=True):
            columns, starts = (np.resize(own, most) for own in choice)
            cells = np.where(bins < self.widths[columns, None], starts[:, None] + bins, -1)
            tried.append(np.tile(columns, (2**level, 1)))
            sums.append(by_node[nodes].take(cells, axis=1))
        return np.concatenate(tried), np.concatenate(sums)

    def _parts(self, sums: Floats) -> tuple[Floats, Floats]:
        """The gradients, and the curvatures with the penalty."""
        scores, penalty = self.objective.scores, self.penalty * self.objective.curvature
        return sums[..., :scores], sums[..., scores:-1] + penalty

    def _steps(self, sums: Floats, dispersion: float) -> Floats:
        """Newton's, less what chance would explain. So trees stop adding once they fit."""
        gradients, curvatures = self._parts(sums)
        chance, largest = _DOUBT * np.sqrt(dispersion * curvatures), self.objective.largest_step
        steps = (gradients.clip(-chance, chance) - gradients) / curvatures
        return np.asarray(steps.clip(-largest, largest))

    def _worth(self, sums: Floats) -> Floats:
        gradients, curvatures = self._parts(sums)
        return np.asarray((gradients * gradients / curvatures).sum(axis=-1))

    def _rank(self, sums: Floats) -> Floats:
        """By the step of the score in which a column's levels differ most."""
        gradients, curvatures = self._parts(sums)
        steps = gradients / curvatures
        if self.objective.scores == 1:
            return steps[..., 0]
        telling = (steps * gradients).sum(axis=-2, keepdims=True).argmax(axis=-1, keepdims=True)
        return np.take_along_axis(steps, telling, -1)[..., 0]

    def _judged(self, loss: float, state: State) -> Tensors:
        """`best` is the number of trees with the lowest loss so far."""
        if not self._stops_early(state):
            return {}
        judged = {"judged": state["grown"]}
        if "best" in state and loss >= state["best-loss"][0]:
            return judged
        return judged | {"best": state["grown"], "best-loss": np.array([loss])}

    def finished(self, state: State) -> bool:
        if "best" not in state:
            return False
        return bool(state["judged"][0] - state["best"][0] >= self.early_stopping)

    def disclose(self, state: State) -> Tensors:
        shown, grown = self.start(), state.get("best", state["grown"])
        for name in ("feature", "right", "leaves"):
            shown[name][: grown[0]] = state[name][: grown[0]]
        features, gains = (state[name][: grown[0]].ravel() for name in ("feature", "node-gains"))
        shares = self._shares(np.bincount(features, gains, len(self.widths)).astype(np.float64))
        own = {name: state[name] for name in ("step", "base", "unit")}
        return shown | own | {"grown": grown, "gains": shares}

    def result(self, state: State) -> Gains | None:
        found = super().result(state)
        if not (found and self.early_stopping) or self._stops_early(state):
            return found
        note = "Too few patients could be kept apart for early stopping, so every tree was grown."
        return found.changed(notes=(note,))


@lru_cache(4 * MAX_DEPTH)
def _columns_tried(
    seed: int, tree: int, level: int, every_width: tuple[int, ...], cells: int
) -> tuple[Integers, Integers]:
    widths, stream = np.array(every_width), np.random.PCG64([seed, tree, level])
    order = stream.random_raw(len(widths)).argsort(kind="stable")
    columns = np.sort(order[widths[order].cumsum() <= cells])
    return columns, widths[columns].cumsum() - widths[columns]


def _drawn_apart(rows: "Rows") -> Flags:
    return np.asarray((rows.random_bits >> 24) % _ONE_IN == 0)
