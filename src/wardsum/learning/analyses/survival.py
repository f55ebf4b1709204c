"""Kaplan-Meier curves and a Cox model stratified by site."""

import math

import numpy as np

from wardsum.data.schema import listed, spelled
from wardsum.errors import WardsumError
from wardsum.learning.analyses import newton
from wardsum.learning.analyses.columns import Groups, named, numbers
from wardsum.learning.analyses.cox import partial_likelihood
from wardsum.learning.analyses.curves import Curve, time_grid
from wardsum.learning.analyses.design import Design
from wardsum.learning.analyses.display import TextTable, text_table, with_unit
from wardsum.learning.analyses.fit import Fit, fit_of
from wardsum.learning.analyses.limits import refuse_if_large
from wardsum.learning.analyses.logistic import event_of
from wardsum.learning.summation import Floats, Integers, Parameters, Sample
from wardsum.learning.task import Task
from wardsum.record import Record
from wardsum.text import counted

_LANDMARKS = 6


class SurvivalResult(Record):
    event: str
    time: str  # the column, with its unit
    landmarks: tuple[float, ...]  # the times that the table lists
    curves: tuple[Curve, ...]
    cox: Fit | None  # None without covariates
    notes: tuple[str, ...]

    def tables(self) -> list[TextTable]:
        overview = [
            [
                curve.group,
                f"{curve.at_risk[0]:,}",
                f"{sum(curve.events):,}",
                "not reached" if curve.median is None else spelled(curve.median),
            ]
            for curve in self.curves
        ]
        by_time = [
            [spelled(time), *(_survival_at(curve, time) for curve in self.curves)]
            for time in self.landmarks
        ]
        headings = ["", "Rows", "Events", f"Median {self.time}"]
        groups = [self.time, *(curve.group for curve in self.curves)]
        tables = [
            text_table(f"Time to {self.event}", headings, overview),
            text_table("Kaplan-Meier survival (95% CI); at risk", groups, by_time),
        ]
        return (tables if self.curves else []) + (self.cox.tables() if self.cox else [])


def _survival_at(curve: Curve, time: float) -> str:
    survival, low, high, at_risk = curve.at(time)
    return f"{survival:.3f} ({low:.3f} to {high:.3f}); {at_risk:,}" if at_risk else "-"


class Survival:
    """Each group's censorings and events at each time of the grid, then the Cox model's sums."""

    reach = newton.REACH

    def __init__(self, task: Task, time: str, by: str | None = None) -> None:
        self._event = event_of(task, "Survival analysis")
        self._time = named(time, task.features, "time")
        if not self._time.bounds:
            raise WardsumError(
                f"The time column {listed([self._time.name])} is a category.",
                "Name the number that holds the time to the event or to the last follow-up.",
            )
        covariates = [column for column in task.features if column != self._time]
        self._groups = Groups.of(task, by, covariates)
        self._grid = time_grid(self._time)
        self._shape = len(self._groups.labels), 2, len(self._grid)
        self._newton = newton.Newton(Design(covariates, intercept=False), "The Cox model")
        self.rounds = newton.ROUNDS if covariates else 1
        self.size = math.prod(self._shape) + self._newton.size
        refuse_if_large("Survival analysis", self.size, "List fewer features or levels.")

    def sensitivity(self, norm: int) -> float:
        return math.inf

    def start(self) -> Parameters:
        return {**self._newton.start(), "exits": np.zeros(self._shape)}

    def count(self, sample: Sample, parameters: Parameters) -> Integers:
        times = numbers(self._time, sample.frame)
        steps = np.searchsorted(self._grid, times)
        # Whoever outlasts the grid was free of the event at its end.
        events = np.where(steps < len(self._grid), sample.y, 0)
        exits = np.zeros(self._shape, np.int64)
        cells = self._groups.places(sample), events, steps.clip(max=len(self._grid) - 1)
        np.add.at(exits, cells, np.where(np.isnan(times), 0, sample.weights))
        found = partial_likelihood(self._newton, sample, times, self._newton.trial(parameters))
        return np.append(exits, self._newton.encode(found, sample))

    def absorb(self, sums: Floats, parameters: Parameters, noise: float) -> Parameters:
        exits, derivatives = np.split(sums, [math.prod(self._shape)])
        return {**self._newton.absorb(derivatives, parameters), "exits": exits.reshape(self._shape)}

    def finished(self, parameters: Parameters) -> bool:
        return newton.has_ended(parameters)

    def result(self, parameters: Parameters) -> SurvivalResult:
        exits = parameters["exits"]
        groups = [("Overall", exits.sum(axis=0))]
        if self._groups.column:
            groups += zip(self._groups.labels, exits, strict=True)
        curves = [Curve.of(label, self._grid, *counts) for label, counts in groups if counts.any()]
        timed = round(exits.sum())
        untimed = max(0, round(parameters["rows"][0] + parameters["dropped"][0]) - timed)
        notes = [
            f"The curves use {counted(timed, 'row')} and drop {counted(untimed, 'row')} without "
            f"a time. They round times up to a multiple of {self._step:g}, and end at "
            f"{spelled(float(self._grid[-1]))}."
        ]
        cox = None
        if self._newton.width:
            title = f"Cox model for {self._event}, stratified by site"
            cox = fit_of(self._newton.design, parameters, title, "Hazard ratio")
            notes += [*cox.notes, "The model uses exact times and assumes proportional hazards."]
        return SurvivalResult(
            event=self._event,
            time=with_unit(self._time.name, self._time.unit),
            landmarks=self._landmarks(curves[0].times[-1]) if curves else (),
            curves=tuple(curves),
            cox=cox,
            notes=tuple(notes),
        )

    @property
    def _step(self) -> float:
        return float(np.diff(self._grid).max(initial=0))

    def _landmarks(self, last: float) -> tuple[float, ...]:
        """Round times of the grid, up to the last that anyone reached."""
        reached = self._grid[(self._grid > 0) & (self._grid <= last)]
        strides = (1, 2, 5, 10, 20, 50, 100)
        stride = next(s for s in strides if len(reached) // s <= _LANDMARKS)
        return tuple(reached[stride - 1 :: stride].tolist())
