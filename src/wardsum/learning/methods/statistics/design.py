"""A regression's terms, and a site's complete rows as their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column
from wardsum.learning.methods.statistics.columns import places
from wardsum.learning.tensors import Floats

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Term:
    column: Column | None  # None for the intercept
    level: str | None = None

    @property
    def name(self) -> str:
        if not self.column:
            return "Intercept"
        return self.column.name if self.level is None else f"{self.column.name}={self.level}"

    @property
    def scale(self) -> float:
        """Dividing by it puts values within ±1, and leaves zero where the schema has it."""
        return max(map(abs, self.column.bounds)) if self.column and self.column.bounds else 1


class Design:
    """Every level has a term: which one is the reference is known only from the cohort's sums."""

    def __init__(self, columns: Sequence[Column], *, intercept: bool) -> None:
        self.intercept = intercept
        self.terms = [Term(None)] if intercept else []
        self.spans: list[tuple[Column, slice]] = []
        for column in columns:
            start = len(self.terms)
            self.terms += [Term(column, level) for level in column.levels] or [Term(column)]
            self.spans.append((column, slice(start, len(self.terms))))

    def complete(self, frame: "pd.DataFrame") -> NDArray[np.bool_]:
        whole = np.ones(len(frame), dtype=bool)
        for column, _ in self.spans:
            whole &= frame[column.name].notna().to_numpy()
        return whole

    def matrix(self, frame: "pd.DataFrame") -> Floats:
        """For complete rows."""
        values = np.ones((len(frame), len(self.terms)))
        for column, span in self.spans:
            if column.bounds:
                scale = self.terms[span.start].scale
                values[:, span.start] = numbers(column, frame).clip(*column.bounds) / scale
            else:
                found = places(column, column.levels, frame)
                values[:, span] = found[:, None] == np.arange(len(column.levels))
        return values
