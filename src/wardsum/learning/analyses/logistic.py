"""Logistic regression, equal to the fit on the pooled rows."""

import math

import numpy as np

from wardsum.data.schema import listed
from wardsum.errors import WardsumError
from wardsum.learning.analyses import newton
from wardsum.learning.analyses.design import Design
from wardsum.learning.analyses.fit import Fit, fit_of
from wardsum.learning.analyses.limits import blocks
from wardsum.learning.summation import Floats, Integers, Parameters, Sample
from wardsum.learning.task import Task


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
    return task.classes[1] if task.outcome.comparison else f"{name} = {task.classes[1]}"


class LogisticRegression:
    rounds = newton.ROUNDS
    reach = newton.REACH

    def __init__(self, task: Task) -> None:
        self._event = event_of(task, "Logistic regression")
        self._design = Design(task.features, intercept=True)
        self._newton = newton.Newton(self._design, "Logistic regression")
        self.size = self._newton.size

    def sensitivity(self, norm: int) -> float:
        return math.inf

    def start(self) -> Parameters:
        return self._newton.start()

    def count(self, sample: Sample, parameters: Parameters) -> Integers:
        coefficients = self._newton.trial(parameters)
        rows = np.flatnonzero(self._design.complete(sample.frame))
        found = self._newton.nothing(len(rows), int(sample.y[rows].sum()))
        for block in blocks(len(rows), self._newton.width):
            x = self._design.matrix(sample.frame.iloc[rows[block]])
            sign = 2 * sample.y[rows[block]] - 1
            margin = (sign * (x @ coefficients)).clip(-newton.LARGEST_SCORE, newton.LARGEST_SCORE)
            # Neither is taken from 1, which would lose the small one.
            right, wrong = 1 / (1 + np.exp(-margin)), 1 / (1 + np.exp(margin))
            found.likelihood -= np.logaddexp(0, -margin).sum()
            found.gradient += (sign * wrong) @ x
            found.information += (x.T * (right * wrong)) @ x
        return self._newton.encode(found, sample)

    def absorb(self, sums: Floats, parameters: Parameters, noise: float) -> Parameters:
        return self._newton.absorb(sums, parameters)

    def finished(self, parameters: Parameters) -> bool:
        return newton.has_ended(parameters)

    def result(self, parameters: Parameters) -> Fit:
        title = f"Logistic regression for {self._event}"
        return fit_of(self._design, parameters, title, "Odds ratio")
