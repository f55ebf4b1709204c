"""Logistic regression, equal to the fit on the pooled rows."""

from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from wardsum.data.schema import listed
from wardsum.errors import WardsumError
from wardsum.learning.methods.limits import blocks
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.statistics import newton
from wardsum.learning.methods.statistics.design import Design
from wardsum.learning.methods.statistics.fit import Fit, fit_of
from wardsum.learning.task import Task
from wardsum.learning.tensors import Flags, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


def event_of(task: Task, method: str) -> str:
    """The second of the outcome's two classes, in words."""
    name = task.outcome.column.name
    if task.image:
        raise WardsumError(f"{method} reads columns, not images.", "List the study's features.")
    if len(task.classes) != 2:
        raise WardsumError(
            f"{method} needs an outcome of two classes; {listed([name])} has {len(task.classes)}.",
            """Make the label a comparison, such as "num > 0" or "stage in (3, 4)".""",
        )
    return task.classes[1] if name in task.classes[1] else f"{name} = {task.classes[1]}"


class LogisticRegression(Method):
    """Odds ratios with confidence intervals, as on the pooled rows.

    The study's label must have two classes, and its features are the terms.
    """

    kind: Literal["logistic-regression"] = "logistic-regression"
    name: str = "analysis"
    rounds: int = Field(default=newton.ROUNDS, ge=1, le=newton.ROUNDS)

    @cached_property
    def _design(self) -> Design:
        return Design(self.task.features, intercept=True)

    @cached_property
    def _newton(self) -> newton.Newton:
        return newton.Newton(self._design)

    def problems(self) -> list[str]:
        event_of(self.task, "Logistic regression")
        return self._newton.problems("Logistic regression")

    def describe(self) -> str:
        return "a logistic regression's coefficients and their errors"

    def release(self) -> RowSums:
        return RowSums(self._newton.size, reach=newton.REACH)

    def uses(self, rows: "Rows") -> Flags:
        return self._design.complete(rows.frame)

    def start(self) -> Tensors:
        return self._newton.start()

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        coefficients = self._newton.trial(state)
        chosen = np.flatnonzero(self._design.complete(rows.frame))
        found = self._newton.nothing(len(chosen), int(rows.y[chosen].sum()))
        for block in blocks(len(chosen), self._newton.width):
            x = self._design.matrix(rows.frame.iloc[chosen[block]])
            sign = 2 * rows.y[chosen[block]] - 1
            margin = (sign * (x @ coefficients)).clip(-newton.LARGEST_SCORE, newton.LARGEST_SCORE)
            # Neither is taken from 1, which would lose the small one.
            right, wrong = 1 / (1 + np.exp(-margin)), 1 / (1 + np.exp(margin))
            found.likelihood -= np.logaddexp(0, -margin).sum()
            found.gradient += (sign * wrong) @ x
            found.information += (x.T * (right * wrong)) @ x
        return self._newton.encode(found, rows)

    def absorb(self, total: Total, state: State) -> Tensors:
        return self._newton.absorb(total.values, state)

    def disclose(self, state: State) -> Tensors:
        return self._newton.disclose(state)

    def finished(self, state: State) -> bool:
        return newton.has_ended(state)

    def result(self, state: State) -> Fit:
        title = f"Logistic regression for {event_of(self.task, 'Logistic regression')}"
        return fit_of(self._design, state, title, "Odds ratio")
