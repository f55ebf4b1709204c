"""A fitted regression as figures and as text. One that failed has no estimates."""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Literal

from wardsum.data.schema import listed
from wardsum.learning.findings import Findings, TextTable, figure, text_table, with_unit
from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.design import Design, Term
from wardsum.learning.methods.statistics.newton import Role, Status, status
from wardsum.record import Record
from wardsum.text import counted

Z_95 = NormalDist().inv_cdf(0.975)
_FEW_EVENTS_PER_TERM = 10

Measure = Literal["Odds ratio", "Hazard ratio"]


class Estimate(Record):
    """For one of the schema's units, or against the reference level. Wald's interval and p."""

    term: str
    unit: str
    reference: str | None
    coefficient: float
    se: float
    ratio: float
    low: float
    high: float
    p: float

    def cells(self) -> list[str]:
        against = f" vs {self.reference}" if self.reference else ""
        # A narrow interval needs more digits, or a ratio for one mg/dL would read 1.00.
        narrow = 10 * (self.high - self.low)
        low, ratio, high = (figure(v, min(v, narrow)) for v in (self.low, self.ratio, self.high))
        return [
            with_unit(self.term, self.unit) + against,
            figure(self.coefficient, self.se),
            figure(self.se),
            ratio,
            f"{low} to {high}",
            "< 0.001" if self.p < 0.001 else f"{self.p:.3f}",
        ]


class Fit(Findings):
    title: str
    measure: Measure
    rows: int
    dropped: int  # for a missing value
    events: int
    estimates: tuple[Estimate, ...]
    problem: str | None  # why there are no estimates; also among the notes

    def tables(self) -> list[TextTable]:
        headings = ["", "Coefficient", "SE", self.measure, "95% CI", "p"]
        rows = [estimate.cells() for estimate in self.estimates]
        return [text_table(self.title, headings, rows)] if rows else []


def fit_of(design: Design, state: State, title: str, measure: Measure) -> Fit:
    rows, dropped, events = (round(state[name][0]) for name in ("rows", "dropped", "events"))
    problem = _problem(design, state, rows, events)
    estimates = () if problem else tuple(_estimates(design, state))
    notes = [
        f"The model uses {counted(rows, 'complete row')} with {counted(events, 'event')}, and "
        f"drops {counted(dropped, 'row')} with a missing value.",
        "A number's ratio is for one unit more. A value beyond its bounds counts as the bound.",
        *_left_out(design, state),
    ]
    rarer = min(events, rows - events) if design.intercept else events
    if problem:
        notes.insert(0, problem)
    elif rarer < _FEW_EVENTS_PER_TERM * (len(estimates) - design.intercept):
        notes.append(
            f"There are fewer than {_FEW_EVENTS_PER_TERM} events (or non-events) for each term, "
            "so the estimates may be too large and their intervals unreliable."
        )
    return Fit(
        title=title,
        measure=measure,
        rows=rows,
        dropped=dropped,
        events=events,
        estimates=estimates,
        problem=problem,
        notes=tuple(notes),
    )


def _having(role: Role, design: Design, state: State) -> list[Term]:
    return [t for t, held in zip(design.terms, state["roles"], strict=True) if held == role]


def _estimates(design: Design, state: State) -> Iterator[Estimate]:
    references = {t.column: t.level for t in _having(Role.REFERENCE, design, state)}
    for place, term in enumerate(design.terms):
        if state["roles"][place] == Role.FITTED:
            value, error = (state[name][place] / term.scale for name in ("trial", "errors"))
            low, ratio, high = (math.exp(min(value + z * error, 700)) for z in (-Z_95, 0, Z_95))
            yield Estimate(
                term=term.name,
                unit=term.column.unit if term.column else "",
                reference=references.get(term.column),
                coefficient=value,
                se=error,
                ratio=ratio,
                low=low,
                high=high,
                p=math.erfc(abs(value / error) / math.sqrt(2)),
            )


def _left_out(design: Design, state: State) -> Iterator[str]:
    empty, collinear = (_having(role, design, state) for role in (Role.EMPTY, Role.COLLINEAR))
    anywhere = "" if design.intercept else " within any site"
    if levels := [term.name for term in empty if term.level is not None]:
        everyone = "" if design.intercept else ", or at each site all at risk or none do"
        yield f"Left out because no complete row has the level{everyone}: {listed(levels, 40)}."
    if constant := [term.name for term in empty if term.level is None]:
        yield (
            f"Left out because the values do not vary{anywhere}, or are tiny beside their bounds: "
            f"{listed(constant, 40)}."
        )
    if collinear:
        yield (
            f"Left out as constant or collinear with earlier terms{anywhere}, whose estimates "
            f"include their effect: {listed([term.name for term in collinear], 40)}."
        )


def _problem(design: Design, state: State, rows: int, events: int) -> str | None:
    ended = status(state)
    if ended == Status.CONVERGED:
        return None
    if ended == Status.NO_CONTRAST and not rows:
        return "No estimates: no row is complete. Leave out the features that are often missing."
    if ended == Status.NO_CONTRAST:
        return (
            f"No estimates: {'every' if events else 'no'} complete row has the event. "
            "Check the study's label and row filter."
        )
    growing = zip(design.terms, state["growing"], strict=True)
    names = listed([term.name for term, grows in growing if grows and term.column], 40)
    if ended == Status.SEPARATED:
        return (
            f"No estimates: the outcome is separated by {names or 'the features'}, so a "
            "coefficient is infinite. Leave out such features, or merge their rare levels."
        )
    return (
        "No estimates: the fit did not converge, which usually means that some features separate "
        "the outcome or nearly repeat one another. Try fewer features."
    )
