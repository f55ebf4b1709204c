"""Kaplan-Meier curves and a Cox model stratified by site."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column, listed, spelled
from wardsum.errors import WardsumError
from wardsum.learning.findings import Findings, Plot, TextTable, text_table, with_unit
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.statistics import newton
from wardsum.learning.methods.statistics.columns import Grouping, named
from wardsum.learning.methods.statistics.cox import partial_likelihood
from wardsum.learning.methods.statistics.curves import Curve, time_grid
from wardsum.learning.methods.statistics.design import Design
from wardsum.learning.methods.statistics.fit import Fit, fit_of
from wardsum.learning.methods.statistics.logistic import event_of
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_LANDMARKS = 6


class SurvivalResult(Findings):
    event: str
    time: str  # the column, with its unit
    landmarks: tuple[float, ...]  # the times that the table lists
    curves: tuple[Curve, ...]
    cox: Fit | None  # None without covariates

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

    def plots(self) -> dict[str, Plot]:
        lines = {curve.group: (curve.times, curve.survival) for curve in self.curves}
        plot = Plot(lines, self.time, "Survival", steps=True, axes={"ylim": (0, 1.02)})
        return {"Kaplan-Meier curves": plot} if lines else {}


def _survival_at(curve: Curve, time: float) -> str:
    survival, low, high, at_risk = curve.at(time)
    return f"{survival:.3f} ({low:.3f} to {high:.3f}); {at_risk:,}" if at_risk else "-"


class Survival(Method):
    """Kaplan-Meier curves and a Cox model stratified by site. The study's label is the event.

    Args:
        time: The column that holds the time to the event, or to the last follow-up.
        by: A column with a curve for each of its levels.
    """

    kind: Literal["survival"] = "survival"
    name: str = "analysis"
    rounds: int = Field(default=newton.ROUNDS, ge=1, le=newton.ROUNDS)
    time: str
    by: str | None = None

    @cached_property
    def _event(self) -> str:
        return event_of(self.task, "Survival analysis")

    @cached_property
    def _time(self) -> Column:
        column = named(self.time, self.task.features, "time")
        if not column.bounds:
            raise WardsumError(
                f"The time column {listed([column.name])} is a category.",
                "Name the number that holds the time to the event or to the last follow-up.",
            )
        return column

    @cached_property
    def _covariates(self) -> list[Column]:
        return [column for column in self.task.features if column != self._time]

    @cached_property
    def _groups(self) -> Grouping:
        return Grouping.of(self.task, self.by, self._covariates)

    @cached_property
    def _grid(self) -> Floats:
        return time_grid(self._time)

    @cached_property
    def _shape(self) -> tuple[int, int, int]:
        return len(self._groups.labels), 2, len(self._grid)

    @cached_property
    def _newton(self) -> newton.Newton:
        return newton.Newton(Design(self._covariates, intercept=False))

    def named_columns(self) -> list[str]:
        return [self.time, self.by] if self.by else [self.time]

    def problems(self) -> list[str]:
        event_of(self.task, "Survival analysis")
        return too_large("Survival analysis", self.release().size, "List fewer features or levels.")

    def describe(self) -> str:
        return "survival curves, and a Cox model's coefficients and their errors"

    def release(self) -> RowSums:
        """Each group's censorings and events at each time of the grid, then the model's sums."""
        return RowSums(math.prod(self._shape) + self._newton.size, reach=newton.REACH)

    def uses(self, rows: "Rows") -> Flags:
        return self._newton.design.complete(rows.frame) & ~np.isnan(numbers(self._time, rows.frame))

    def start(self) -> Tensors:
        return {**self._newton.start(), "exits": np.zeros(self._shape)}

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        times = numbers(self._time, rows.frame)
        steps = np.searchsorted(self._grid, times)
        # Whoever outlasts the grid was free of the event at its end.
        events = np.where(steps < len(self._grid), rows.y, 0)
        exits = np.zeros(self._shape, np.int64)
        cells = self._groups.places(rows), events, steps.clip(max=len(self._grid) - 1)
        np.add.at(exits, cells, np.where(np.isnan(times), 0, rows.weights))
        found = partial_likelihood(self._newton, rows, times, self._newton.trial(state))
        return np.append(exits, self._newton.encode(found, rows))

    def absorb(self, total: Total, state: State) -> Tensors:
        exits, derivatives = np.split(total.values, [math.prod(self._shape)])
        return {**self._newton.absorb(derivatives, state), "exits": exits.reshape(self._shape)}

    def disclose(self, state: State) -> Tensors:
        return {**self._newton.disclose(state), "exits": state["exits"]}

    def finished(self, state: State) -> bool:
        return newton.has_ended(state)

    def result(self, state: State) -> SurvivalResult:
        exits = state["exits"]
        groups = [("Overall", exits.sum(axis=0))]
        if self._groups.column:
            groups += zip(self._groups.labels, exits, strict=True)
        curves = [Curve.of(label, self._grid, *counts) for label, counts in groups if counts.any()]
        timed = round(exits.sum())
        untimed = max(0, round(state["rows"][0] + state["dropped"][0]) - timed)
        notes = [
            f"The curves use {counted(timed, 'row')} and drop {counted(untimed, 'row')} without "
            f"a time. They round times up to a multiple of {self._step:g}, and end at "
            f"{spelled(float(self._grid[-1]))}."
        ]
        cox = None
        if self._newton.width:
            title = f"Cox model for {self._event}, stratified by site"
            cox = fit_of(self._newton.design, state, title, "Hazard ratio")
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
