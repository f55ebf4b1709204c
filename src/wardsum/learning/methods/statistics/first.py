"""The regressions and curves that Wardsum 0.1 stored, shown as it showed them. None can be run."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.data.schema import Column, listed, spelled
from wardsum.learning.findings import with_unit
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.statistics.columns import levels_of, named
from wardsum.learning.methods.statistics.regression.fit import Estimate, Fit, Measure
from wardsum.learning.methods.statistics.survival.findings import Curve, SurvivalResult
from wardsum.learning.methods.statistics.survival.kaplan_meier import Z_95, with_interval
from wardsum.learning.tensors import Floats, Integers, Tensors
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_FITTED, _REFERENCE, _EMPTY, _COLLINEAR = range(4)
_CONVERGED, _SEPARATED, _NO_CONTRAST = 2, 3, 5
_Term = tuple[Column | None, str | None]


class _FirstCurves(SurvivalResult):
    def _at(self, curve: Curve, time: float) -> str:
        survival, low, high, at_risk = curve.at(time)
        return f"{survival:.3f} ({low:.3f} to {high:.3f}); {at_risk:,}" if at_risk else "-"


class FirstRegression(Method):
    """A logistic regression, or with `time` a survival analysis."""

    is_analysis = True

    kind: Literal["first-regression"] = "first-regression"
    time: str | None = None
    by: str | None = None

    def describe(self) -> str:
        if self.time:
            return "survival curves, and a Cox model's coefficients and their errors"
        return "a logistic regression's coefficients and their errors"

    def release(self) -> RowSums:
        return RowSums(1)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        return np.zeros(1, np.int64)

    def absorb(self, total: Total, state: State) -> Tensors:
        return {}

    def start(self) -> Tensors:
        state = {name: np.zeros(1) for name in ("status", "rows", "dropped", "events")}
        state |= {k: np.zeros(len(self._terms)) for k in ("trial", "errors", "roles", "growing")}
        if self.time:
            state["exits"] = np.zeros((len(self._labels), 2, len(self._grid)))
        return state

    def result(self, state: State) -> Fit | SurvivalResult:
        name, event = self.task.outcome.column.name, self.task.classes[1]
        event = event if name in event else f"{name} = {event}"
        if not self.time:
            return self._fit(state, f"Logistic regression for {event}", "Odds ratio")
        exits, grid = state["exits"], self._grid
        groups = [("Overall", exits.sum(axis=0))]
        groups += zip(self._labels, exits, strict=True) if self.by else []
        curves = [_curve(label, grid, *counts) for label, counts in groups if counts.any()]
        timed = round(exits.sum())
        untimed = max(0, round(state["rows"][0] + state["dropped"][0]) - timed)
        notes = [
            f"The curves use {counted(timed, 'row')} and drop {counted(untimed, 'row')} without "
            f"a time. They round times up to a multiple of {np.diff(grid).max(initial=0):g}, and "
            f"end at {spelled(float(grid[-1]))}."
        ]
        cox = None
        if self._terms:
            cox = self._fit(state, f"Cox model for {event}, stratified by site", "Hazard ratio")
            notes += [*cox.notes, "The model uses exact times and assumes proportional hazards."]
        reached = grid[(grid > 0) & (grid <= (curves[0].times[-1] if curves else 0))]
        stride = next(s for s in (1, 2, 5, 10, 20, 50, 100) if len(reached) // s <= 6)
        return _FirstCurves(
            event=event,
            time=with_unit(self._time.name, self._time.unit),
            landmarks=reached[stride - 1 :: stride].tolist(),
            curves=tuple(curves),
            cox=cox,
            notes=tuple(notes),
        )

    @property
    def _time(self) -> Column:
        return named(self.time or "", self.task.features, "time")

    @property
    def _terms(self) -> list[_Term]:
        columns = [c for c in self.task.features if not self.time or c != self._time]
        terms: list[_Term] = [(c, level) for c in columns for level in c.levels or [None]]
        return terms if self.time else [(None, None), *terms]

    @property
    def _labels(self) -> list[str]:
        if not self.by:
            return ["Overall"]
        by = named(self.by, self.task.features, "by")
        return [*(f"{by.name} = {level}" for level in levels_of(by, 21)), f"{by.name} missing"]

    @property
    def _grid(self) -> Floats:
        low, high = self._time.bounds or (0, 1)
        finest = max((high - low) / 500, 1 if self._time.kind == "integer" else 1e-12)
        digits = math.floor(math.log10(finest))
        step = next(m * 10.0**digits for m in (1, 2, 5, 10) if m * 10.0**digits >= finest)
        multiples = float(math.floor(low / step)) + np.arange(math.ceil((high - low) / step) + 2)
        grid: Floats = (multiples * step).round(max(0, -digits))
        return np.append(grid[grid < high], high)

    def _having(self, role: int, state: State) -> list[_Term]:
        return [term for term, own in zip(self._terms, state["roles"], strict=True) if own == role]

    def _fit(self, state: State, title: str, measure: Measure) -> Fit:
        rows, dropped, events = (round(state[name][0]) for name in ("rows", "dropped", "events"))
        problem = self._problem(state, rows, events)
        estimates = () if problem else tuple(self._estimates(state))
        notes = [
            *filter(None, [problem]),
            f"The model uses {counted(rows, 'complete row')} with {counted(events, 'event')}, and "
            f"drops {counted(dropped, 'row')} with a missing value.",
            "A number's ratio is for one unit more. A value beyond its bounds counts as the bound.",
            *self._left_out(state),
        ]
        rarer = events if self.time else min(events, rows - events)
        if not problem and rarer < 10 * (len(estimates) - (not self.time)):
            notes.append(
                "There are fewer than 10 events (or non-events) for each term, so the estimates "
                "may be too large and their intervals unreliable."
            )
        return Fit(
            title=title,
            measure=measure,
            estimates=estimates,
            problem=problem,
            notes=tuple(notes),
            rows=rows,
            dropped=dropped,
            events=events,
        )

    def _estimates(self, state: State) -> Iterator[Estimate]:
        references = dict(self._having(_REFERENCE, state))
        for place, (column, level) in enumerate(self._terms):
            if state["roles"][place] == _FITTED:
                scale = max(map(abs, column.bounds)) if column and column.bounds else 1
                value, error = (state[name][place] / scale for name in ("trial", "errors"))
                low, ratio, high = (math.exp(min(value + z * error, 700)) for z in (-Z_95, 0, Z_95))
                yield Estimate(
                    term=_name(column, level),
                    unit=column.unit if column else "",
                    reference=references.get(column),
                    coefficient=value,
                    se=error,
                    ratio=ratio,
                    low=low,
                    high=high,
                    p=math.erfc(abs(value / error) / math.sqrt(2)),
                )

    def _left_out(self, state: State) -> Iterator[str]:
        empty, collinear = (self._having(role, state) for role in (_EMPTY, _COLLINEAR))
        anywhere = " within any site" if self.time else ""
        if levels := [_name(*term) for term in empty if term[1] is not None]:
            everyone = ", or at each site all at risk or none do" if self.time else ""
            yield f"Left out because no complete row has the level{everyone}: {listed(levels, 40)}."
        if constant := [_name(*term) for term in empty if term[1] is None]:
            yield (
                f"Left out because the values do not vary{anywhere}, or are tiny beside their "
                f"bounds: {listed(constant, 40)}."
            )
        if collinear:
            yield (
                f"Left out as constant or collinear with earlier terms{anywhere}, whose estimates "
                f"include their effect: {listed([_name(*term) for term in collinear], 40)}."
            )

    def _problem(self, state: State, rows: int, events: int) -> str | None:
        ended = state["status"][0]
        if ended == _CONVERGED:
            return None
        if ended == _NO_CONTRAST and not rows:
            return (
                "No estimates: no row is complete. Leave out the features that are often missing."
            )
        if ended == _NO_CONTRAST:
            return (
                f"No estimates: {'every' if events else 'no'} complete row has the event. "
                "Check the study's label and row filter."
            )
        growing = zip(self._terms, state["growing"], strict=True)
        names = listed([_name(*term) for term, grows in growing if grows and term[0]], 40)
        if ended == _SEPARATED:
            return (
                f"No estimates: the outcome is separated by {names or 'the features'}, so a "
                "coefficient is infinite. Leave out such features, or merge their rare levels."
            )
        return (
            "No estimates: the fit did not converge, which usually means that some features "
            "separate the outcome or nearly repeat one another. Try fewer features."
        )


def _name(column: Column | None, level: str | None) -> str:
    if not column:
        return "Intercept"
    return column.name if level is None else f"{column.name}={level}"


def _curve(group: str, grid: Floats, censored: Floats, events: Floats) -> Curve:
    used = censored + events > 0.5
    times, censored, events = grid[used], censored[used].round(), events[used].round()
    at_risk = (censored + events)[::-1].cumsum()[::-1]
    survival, low, high = with_interval(at_risk, events)
    return Curve(
        group=group,
        times=times.tolist(),
        at_risk=at_risk.tolist(),
        events=events.tolist(),
        censored=censored.tolist(),
        survival=survival.tolist(),
        low=low.tolist(),
        high=high.tolist(),
        median=next(iter(times[survival <= 0.5 + 1e-12]), None),
    )
