"""A fitted regression as a model: a sum of formulas, and what that sum means."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from wardsum.data.schema.condition import MAX_CHARACTERS
from wardsum.learning.formulas.derived import column_of
from wardsum.learning.formulas.expression import (
    Constant,
    Expression,
    columns_in,
    text_of,
    values_of,
)
from wardsum.learning.formulas.parsing import parse_expression
from wardsum.learning.task import Task
from wardsum.learning.tensors import Floats
from wardsum.record import Record

if TYPE_CHECKING:
    import pandas as pd

Scale = Literal["log odds", "mean", "log mean", "log hazard"]


class Predictor(Record):
    """A row's score is NaN if it lacks a value. Its methods take numpy's or `Traced` arrays."""

    summands: tuple[Annotated[str, Field(max_length=MAX_CHARACTERS)], ...] = Field(max_length=2000)
    conditions: tuple[str, ...] = ()  # that a row must meet to have a score
    scale: Scale
    event: Literal[0, 1] = 1  # the class whose log odds it gives
    baseline: float | None = None  # the logarithm of the cumulative hazard at a score of 0

    @cached_property
    def formulas(self) -> list[Expression]:
        """The summands, then for each condition one that is 0 if it is met and else undefined."""
        guards = (f"log({condition})" for condition in self.conditions)
        return [parse_expression(text) for text in (*self.summands, *guards)]

    @cached_property
    def columns(self) -> set[str]:
        return {name for formula in self.formulas for name in columns_in(formula)}

    def __str__(self) -> str:
        first, *others = map(text_of, self.formulas[: len(self.summands)] or [Constant(0.0)])
        return first + "".join(f" - {t[1:]}" if t[0] == "-" else f" + {t}" for t in others)

    def equations(self) -> list[str]:
        """The score, and what follows from it."""
        lines = [f"# The score is the {self.scale}.", f"score = {self}"]
        if self.scale == "log odds":
            lines.append("risk = 1 / (1 + exp(-score))")
        elif self.scale == "log mean":
            lines.append("prediction = exp(score)")
        elif self.baseline is not None:
            lines.append(f"risk = 1 - exp(-exp({self.baseline:.10g} + score))")
        return lines

    def reading(self, task: Task) -> Task:
        """The task with only the features that it needs, such as no time. It raises on a misfit."""
        for formula in filter(columns_in, self.formulas):
            column_of("score", formula, {column.name: column for column in task.features})
        compared = {own.column for own in task.where.comparisons()} if task.where else set()
        needed = [c for c in task.features if c.name in self.columns | compared] or task.features
        others = [c for c in task.features if c not in needed and c in task.stored]
        return task.changed(features=tuple(needed), sources=(*task.sources, *others))

    def scores(self, frame: "pd.DataFrame") -> Floats:
        return sum((values_of(formula, frame) for formula in self.formulas), np.zeros(len(frame)))

    def outputs(self, scores: Any) -> Any:
        """As a model's for the same outcome."""
        if self.scale == "log odds":
            return np.column_stack([scores * (place == self.event) for place in range(2)])
        return (np.exp(scores) if self.scale == "log mean" else scores)[:, None]

    def predictions(self, outputs: Any, usual: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        if self.scale != "log hazard":
            return usual(outputs)
        scores = {"score": outputs[:, 0]}
        if self.baseline is None:
            return scores
        return {"risk": 1 - np.exp(-np.exp(self.baseline + outputs[:, 0])), **scores}
