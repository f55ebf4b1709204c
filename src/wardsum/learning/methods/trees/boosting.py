"""What boosted trees have in common, with noise and without."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.learning.methods.chain import CLASS_WEIGHTS
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, State
from wardsum.learning.methods.releases import Total
from wardsum.learning.methods.trees.ensemble import Binned, Ensemble
from wardsum.learning.methods.trees.gains import Gains
from wardsum.learning.methods.trees.grid import width
from wardsum.learning.methods.trees.objectives import Objective, objective_of
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

MAX_TREES, MAX_DEPTH = 2000, 8


@dataclass
class _Progress:
    """One site's rows, and what the first `trees` add to their scores."""

    binned: Binned
    added: Floats
    trees: int = 0


class Boosting(Method, ABC):
    """Its first round finds the scores to start from. `step` counts the rounds that are done."""

    predicts = True

    name: str = "trees"
    trees: int = Field(ge=1, le=MAX_TREES)
    depth: int = Field(ge=1, le=MAX_DEPTH)
    bins: int = Field(default=32, ge=2, le=256)
    learning_rate: float = Field(gt=0, le=1)

    @cached_property
    def objective(self) -> Objective:
        objective = objective_of(self.task.outcome)
        assert objective
        return objective

    @cached_property
    def widths(self) -> Integers:
        return np.array([width(column, self.bins) for column in self.task.features])

    def working_bytes(self) -> int:
        """Every row's bins, scores and derivatives."""
        return 96 + 24 * len(self.widths) + 80 * self.objective.scores

    @property
    @abstractmethod
    def needed_rounds(self) -> int: ...

    def problems(self) -> list[str]:
        if not (self.setup.built_in and self.task.features and objective_of(self.task.outcome)):
            return ["boosted trees take a table, and no submitted code"]
        if self.rounds != self.needed_rounds:
            return [f"these trees take {self.needed_rounds} rounds"]
        words = -(-self.widths.max() // 16)
        model = 2 * self.trees * 2**self.depth * (1 + words + self.objective.scores)
        size = max(self.release().size, int(model))
        return too_large("Boosting", size, "Use fewer or shallower trees, or fewer levels.")

    def start(self) -> Tensors:
        ensemble = Ensemble.empty(self.trees, self.depth, self.widths, self.objective.scores)
        own = {"step": np.zeros(1, np.int64), "unit": np.ones(1)}
        return ensemble | own | {"gains": np.zeros(len(self.widths))}

    def ensemble(self, state: State) -> Ensemble:
        return Ensemble(state, self.widths)

    def unit(self, state: State) -> float:
        return float(np.nan_to_num(state["unit"]).clip(1e-300, 1e300)[0])

    def outputs(self, outputs: NDArray[Any], state: State) -> Floats:
        ensemble = self.ensemble(state)
        added = ensemble.added(Binned.of(outputs, self.widths))
        return self.objective.outputs(added, ensemble.base, self.unit(state))

    def exported_outputs(self, outputs: Any, state: State) -> Any:
        ensemble = self.ensemble(state)
        added = ensemble.exported(outputs.astype(np.int64))
        return self.objective.outputs(added, ensemble.base, self.unit(state))

    def result(self, state: State) -> Gains | None:
        if not state["step"][0]:
            return None
        shares = self._shares(state["gains"]).tolist()
        named = {column.name: own for column, own in zip(self.task.features, shares, strict=True)}
        ranked = dict(sorted(named.items(), key=lambda item: -item[1]))
        return Gains(trees=len(self.ensemble(state)), shares=ranked)

    @staticmethod
    def _shares(gains: Floats) -> Floats:
        return np.asarray((gains.clip(0) / (gains.clip(0).sum() or 1)).round(2))

    def _progress(self, rows: "Rows", state: State) -> _Progress | None:
        known, grown = rows.notes.get(self.name), len(self.ensemble(state))
        return known if isinstance(known, _Progress) and known.trees <= grown else None

    def _scores(self, rows: "Rows", state: State) -> tuple[Binned, Floats]:
        """Only the trees that are new since the last round are applied."""
        ensemble = self.ensemble(state)
        if not (known := self._progress(rows, state)):
            added = np.zeros((len(rows), self.objective.scores))
            known = rows.notes[self.name] = _Progress(Binned.of(rows.x, self.widths), added)
        known.added, known.trees = (
            ensemble.added(known.binned, known.trees, known.added),
            len(ensemble),
        )
        return known.binned, ensemble.base + known.added

    def _weights(self, rows: "Rows", state: State) -> Integers:
        """A row of the heaviest class keeps its whole weight."""
        if not self.task.classes:
            return rows.weights
        by_class = np.nan_to_num(state[CLASS_WEIGHTS].astype(np.float64)).clip(1e-30, 1e30)
        return np.asarray(rows.weights * (by_class / by_class.max())[rows.y], np.int64)

    def _opened(self, total: Total) -> Tensors:
        base, unit = self.objective.start(total.values[: self.objective.opening_size], total.noise)
        return {"step": np.ones(1, np.int64), "base": shortened(base), "unit": np.array([unit])}


def shortened(values: Floats) -> Floats:
    """To two digits or so. More would spell out the sums behind a value."""
    mantissa, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(mantissa * 64) / 64, exponent))
