"""Trees on a table, as a researcher asks for them. The sites' own code grows them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from wardsum.errors import WardsumError
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.trees.binning import Binning
from wardsum.learning.methods.trees.boosting import MAX_DEPTH, MAX_TREES, Boosting
from wardsum.learning.methods.trees.forest import Forest
from wardsum.learning.methods.trees.greedy import GreedyBoosting
from wardsum.learning.methods.trees.private import PrivateBoosting
from wardsum.record import Positive, Setting


@dataclass(frozen=True)
class Circumstances:
    """What defaults may depend on. All of it is public."""

    columns: int
    patients: int  # as the sites declare them
    epsilon: float | None
    trees: int | None  # the study's `rounds`
    early_stopping: int | None


class TableTrees(Setting, ABC):
    def methods(self, circumstances: Circumstances) -> tuple[Method, Method]:
        growing = self._growing(circumstances)
        return Binning(bins=growing.bins), growing

    @abstractmethod
    def _growing(self, circumstances: Circumstances) -> Boosting | Forest: ...

    def _refuse(self, names: set[str], reason: str) -> None:
        if given := sorted(name for name in names if getattr(self, name) is not None):
            raise WardsumError(f"{given[0]}= would be ignored: {reason}.", "Remove it.")


class BoostedTrees(TableTrees):
    """Gradient-boosted trees for any outcome of a table, with or without noise.

    Categories and missing values need no preparation, and owners have no code to review.

    Example:
        >>> ws.Study(..., model=ws.models.BoostedTrees(trees=200, depth=4), early_stopping=20)

    Args:
        trees: How many. By default 100, or with noise as many as the patients and ε can support.
        depth: Of each tree. By default it grows with the number of patients, from 3 to 5.
        learning_rate: The share of its own step that each tree takes. By default 0.2 for 100
            trees, and less for more. With noise it is how far the noise may move a score in all.
        bins: The most groups into which a numeric column's values fall: 64, or 32 with noise.
        columns: The share of the columns that each level of a tree tries. By default, half.
        smallest_leaf: The fewest patients in a leaf. The sites' `min_cell` applies if it is more.
        penalty: It shrinks each leaf as if it had so many more patients. By default, 5.
    """

    trees: Annotated[int, Field(ge=1, le=MAX_TREES)] | None = None
    depth: Annotated[int, Field(ge=1, le=MAX_DEPTH)] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    bins: Annotated[int, Field(ge=2, le=256)] | None = None
    columns: Annotated[float, Field(gt=0, le=1)] | None = None
    smallest_leaf: Annotated[int, Field(ge=1)] | None = None
    penalty: Positive | None = None

    def _growing(self, circumstances: Circumstances) -> Boosting:
        if circumstances.trees:
            self._refuse({"trees"}, "the study's rounds= gives the number of trees")
        trees, patients = circumstances.trees or self.trees, circumstances.patients
        if circumstances.epsilon and circumstances.early_stopping:
            raise WardsumError(
                "With noise the number of trees is part of the budget, so they cannot stop early.",
                "Remove early_stopping=.",
            )
        if circumstances.epsilon:
            return self._with_noise(trees, patients * circumstances.epsilon)
        trees = trees or 100
        depth = self.depth or (3 if patients < 2000 else 4 if patients < 20_000 else 5)
        given: dict[str, Any] = self.model_dump(
            include={"columns", "smallest_leaf", "penalty"}, exclude_none=True
        )
        return GreedyBoosting(
            rounds=GreedyBoosting.rounds_for(trees, depth, circumstances.early_stopping),
            trees=trees,
            depth=depth,
            bins=self.bins or 64,
            learning_rate=self.learning_rate or round(min(2 / math.sqrt(trees), 0.5), 3),
            early_stopping=circumstances.early_stopping,
            **given,
        )

    def _with_noise(self, trees: int | None, signal: float) -> Boosting:
        """`signal` is the patients times ε, by which the noise on a mean falls."""
        self._refuse({"columns", "smallest_leaf", "penalty"}, "with noise, splits are random")
        trees = trees or (160 if signal < 5000 else 320)
        return PrivateBoosting(
            rounds=PrivateBoosting.rounds_for(trees),
            trees=trees,
            depth=self.depth or (2 if signal < 5000 else 4),
            bins=self.bins or 32,
            learning_rate=self.learning_rate or 0.8,
        )


class RandomForest(TableTrees):
    """Paper 4's forest on a table's own columns, for classes and without noise.

    Args:
        trees: How many.
        depth: The most levels of a tree, and so of rounds.
        bins: The most groups into which a numeric column's values fall.
    """

    trees: int = Field(default=50, ge=1, le=1000)
    depth: int = Field(default=10, ge=1, le=16)
    bins: int = Field(default=16, ge=2, le=256)

    def _growing(self, circumstances: Circumstances) -> Forest:
        if circumstances.trees or circumstances.early_stopping:
            raise WardsumError(
                "A forest takes neither rounds= nor early_stopping=.", "Give it trees= or depth=."
            )
        features = circumstances.columns
        return Forest(rounds=self.depth, features=features, trees=self.trees, bins=self.bins)
