"""Kaplan-Meier curves and a Cox model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field

from wardsum.data.schema import as_number, listed, spelled
from wardsum.errors import WardsumError
from wardsum.learning.findings import with_unit
from wardsum.learning.formulas.expression import Operation, Read, text_of
from wardsum.learning.formulas.predictor import Predictor
from wardsum.learning.formulas.terms import Variable, text_of_terms
from wardsum.learning.methods.groups import Groups
from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.columns import Grouping, named
from wardsum.learning.methods.statistics.events import event_of
from wardsum.learning.methods.statistics.procedure import Procedure, Status, Step, status
from wardsum.learning.methods.statistics.regression.design import Design, Factor, name_of
from wardsum.learning.methods.statistics.regression.fit import WITHHELD, Counts, Fit, Test
from wardsum.learning.methods.statistics.regression.reading import shown_count
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.methods.statistics.regression.settings import Regression
from wardsum.learning.methods.statistics.survival import diagnostics, noised
from wardsum.learning.methods.statistics.survival.cox import (
    NewtonOnCommonRiskSets,
    PartialLikelihood,
)
from wardsum.learning.methods.statistics.survival.curves import FIELDS, Curves, landmarks
from wardsum.learning.methods.statistics.survival.findings import Curve, SurvivalResult, TermTest
from wardsum.learning.methods.statistics.survival.times import Cells, Times, Timing
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors
from wardsum.record import Positive
from wardsum.text import counted, visible

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_CURVES = "curves", "medians", "log_rank", "untimed"
_DIAGNOSTICS = "concordance", "proportional_hazards", "baseline"


@dataclass(frozen=True)
class _AmongComplete:
    """The curves use more rows than the model does, whose groups must count only its own."""

    groups: Groups
    method: "Survival"

    @property
    def size(self) -> int:
        return self.groups.size

    def count(self, rows: "Rows") -> Integers:
        return self.groups.count(rows.take(self.method.complete(rows)))

    def small(self, counts: Integers, least: int) -> Flags:
        return self.groups.small(counts, least)


class Survival(Regression):
    """Kaplan-Meier curves and a Cox model. The study's label is the event.

    Args:
        time: The column that holds the time to the event, or to the last follow-up.
        by: A column with a curve for each of its levels.
        entry: The column that holds the time after which a row is at risk.
        stratify: Whether each site has its own baseline hazard.
        horizon: The time by which the model predicts each row's risk.
        intervals: With noise, the most steps that a curve has. By default it suits the noise.
        terms, reference, robust, penalty, l1_ratio: As for `ws.LogisticRegression`.
        heterogeneity, imputations, weights: Likewise.
        site_effects: Refused, since `stratify` does its work.
    """

    kind: Literal["survival"] = "survival"
    time: str
    by: str | None = None
    entry: str | None = None
    stratify: bool = True
    horizon: Positive | None = None
    intervals: Annotated[int, Field(ge=1, le=noised.MOST_INTERVALS)] | None = None

    @cached_property
    def _outcome(self) -> Variable:
        return Variable(event_of(self.task, "Survival analysis")[0])

    @cached_property
    def _timing(self) -> Timing:
        own = Design(self.task, {})
        event = own.factor(self._outcome)
        column = Grouping.of(self.task, self.by, self.task.features).column
        by = column and Variable(Read(column.name), as_category=True)
        entry = self._time_factor(own, self.entry, "entry") if self.entry else None
        time = self._time_factor(own, self.time, "time")
        return Timing(time, event, entry, own.factor(by) if by else None, self.horizon)

    def _time_factor(self, design: Design, name: str, option: str) -> Factor:
        column = named(name, self.task.features, option)
        if any(as_number(level) is None for level in column.levels):
            raise WardsumError(
                f"The {option} column {listed([column.name])} is a category.",
                "Name the number that holds the time to the event or to the last follow-up.",
            )
        read = Read(column.name)
        # Arithmetic reads a category's levels, such as whole months, as the numbers they spell.
        return design.factor(Variable(Operation("max", (read, read)) if column.levels else read))

    @property
    def _reserved(self) -> list[str]:
        names = {"time": self.time, "entry": self.entry}
        return [named(v, self.task.features, option).name for option, v in names.items() if v]

    @property
    def _within(self) -> bool:
        return self.stratify

    @property
    def _has_model(self) -> bool:
        return bool(self._effects) and not self.setup.noised

    @cached_property
    def _curves(self) -> Curves:
        return Curves(self._timing, self.setup.rules.min_cell)

    @cached_property
    def _engine(self) -> Procedure | noised.NoisedCurves:
        if self.setup.noised:
            return noised.NoisedCurves(self._timing, self.intervals or noised.MOST_INTERVALS)
        return Procedure([Times(self._timing), self._curves, *self._model_steps()])

    def _model_steps(self) -> Iterator[Step]:
        if self._has_model:
            yield from self._fitting_steps()
            yield diagnostics.Concordance(self.model, self._timing)
            yield diagnostics.ProportionalHazards(self.model, self._timing)
            if self.horizon:
                yield diagnostics.Baseline(self.model, self._timing)

    def _newton(self) -> Step:
        if self.stratify:
            return super()._newton()
        return NewtonOnCommonRiskSets(self.model, self._timing)

    def _eligible(self, rows: "Rows") -> Flags:
        return self._timing.eligible(rows)

    def _accounted(self, rows: "Rows") -> Flags:
        return self._eligible(rows)

    def _likelihood(self, design: Design) -> tuple[PartialLikelihood, list[Variable]]:
        return PartialLikelihood(self._timing), []

    def _hint(self, sample: Sample) -> Floats:
        """The site's Nelson-Aalen hazard over each row's time, as White and Royston advise."""
        rows = self._timing.follow_up(sample.rows).take(sample.order)
        cells = Cells.exact(rows)
        (at_risk,), (events,) = cells.counts(rows, np.zeros(sample.size, np.int64), 1)
        hazard, (firsts, stops) = np.append(0, (events / at_risk).cumsum()), cells.spans(rows)
        return np.asarray(hazard[stops] - hazard[firsts])

    def named_columns(self) -> list[str]:
        return [*filter(None, [self.time, self.by, self.entry]), *super().named_columns()]

    def problems(self) -> list[str]:
        problems = super().problems()
        if self.setup.noised:
            return problems + self._refused_with_noise({"time", "by", "intervals"})
        if self.site_effects:
            problems.append("a Cox model has no site_effects; stratify=True allows for the sites")
        if self.intervals:
            problems.append("`intervals` is for a study with noise")
        options = self.model_dump(exclude_defaults=True).keys() & Regression.model_fields.keys()
        if not self._has_model and (unused := options - {"name", "rounds", "terms"}):
            problems.append(f"{listed(sorted(unused))} is for a Cox model, which has no terms here")
        return problems

    def tuned(self, noise: float, patients: float) -> Self:
        suited = noised.suited_intervals(noise, patients / len(self._timing.labels))
        return self.changed(intervals=self.intervals or suited)

    def describe(self) -> str:
        by = f" by {visible(self._timing.by.name)}" if self._timing.by else ""
        curves = f"survival curves over {visible(self._reserved[0])}{by}"
        if self.setup.noised:
            return f"{curves}, from counts of events and censorings in each interval of time"
        curves += (
            f", each step of which holds the events of at least {self.setup.rules.min_cell} "
            f"patients, with numbers at risk, median times{' and a log-rank test' * bool(by)}"
        )
        if not self._has_model:
            return curves
        baseline = f", its baseline hazard at {spelled(self.horizon)}" if self.horizon else ""
        return (
            f"{curves}; and a Cox model's counts of rows and events, its concordance, its tests of "
            f"proportional hazards{baseline}, and its coefficients and their errors for "
            f"{self._described()}"
        )

    def sentence(self) -> str:
        start = f"Time to {text_of(self._outcome.formula)} was estimated by the Kaplan-Meier method"
        if self.setup.noised:
            return (
                f"{start} from noised counts in intervals of time; 95% intervals allow for "
                "sampling and for the noise."
            )
        sentences = [
            f"{start}{', allowing for late entry' * bool(self.entry)}, with 95% Greenwood "
            "intervals on the log-log scale and times rounded up to three significant digits."
        ]
        if self.by:
            sentences.append("Groups were compared by the log-rank test.")
        if self._has_model:
            sentences += [
                f"A Cox model of {text_of_terms(self._effects)}"
                f"{', stratified by site,' * self.stratify} was fitted with Efron's method for "
                "ties. Proportional hazards were tested on scaled Schoenfeld residuals, and "
                "discrimination was measured by Harrell's C.",
                *self._option_sentences(),
            ]
        return " ".join(sentences)

    def uses(self, rows: "Rows") -> Flags:
        return self._eligible(rows)

    def complete(self, rows: "Rows") -> Flags:
        """The rows that the model uses."""
        return self._sample(rows, {}).used

    def groups(self) -> dict[str, Groups]:
        of_model = self.design.groups() if self._has_model else {}
        return self._curves.groups() | {k: _AmongComplete(v, self) for k, v in of_model.items()}

    def disclose(self, state: State) -> Tensors:
        shown = {name: state[name] for name in ("status", *_CURVES)}
        if not self._has_model:
            return shown
        if status(state) == Status.DONE:
            shown |= {name: state[name] for name in _DIAGNOSTICS if name in state}
        return shown | self._disclosed_fit(state)

    def _counts(self, state: State) -> Counts:
        """They follow from the overall curve's, so that the two differ by no small group."""
        counts, least = super()._counts(state), self.setup.rules.min_cell
        times, _, events, censored = state["curves"][0, :4]
        steps = times != WITHHELD
        if not steps.any() or counts.rows == WITHHELD:
            return counts._replace(events=WITHHELD)
        rows = (events + censored)[steps].sum() - max(counts.dropped, 0)
        lost, others = state["census/dropped_events"], state["census/dropped_others"]
        few_censored = counts.dropped > 0 and state["census/others"][1] < least
        if counts.events == WITHHELD or few_censored:
            used_events = WITHHELD
        elif counts.dropped == WITHHELD:
            used_events = events[steps].sum()
        elif min(lost[1], others[1]) >= least:
            used_events = events[steps].sum() - lost[0]
        else:
            used_events = WITHHELD
        return counts._replace(rows=rows, events=used_events)

    def result(self, state: State) -> SurvivalResult:
        curves, cox = list(self._drawn(state)), self._cox(state)
        column, (statistic, df) = named(self.time, self.task.features, "time"), state["log_rank"]
        concordance = state.get("concordance", [WITHHELD])[0]
        has_baseline, baseline = state.get("baseline", (0, 0))
        times = landmarks(max(c.times[-1] for c in curves), self.horizon) if curves else []
        return SurvivalResult(
            event=text_of(self._outcome.formula),
            time=with_unit(column.name, column.unit),
            landmarks=tuple(sorted({*times} & {t for curve in curves for t in curve.times})),
            curves=tuple(curves),
            cox=cox,
            log_rank=Test.of(statistic, round(df)) if df else None,
            concordance=None if concordance == WITHHELD else concordance,
            proportional_hazards=tuple(self._hazard_tests(state)),
            horizon=self.horizon,
            log_baseline_hazard=baseline if has_baseline else None,
            notes=(*self._notes(state, curves), *(cox.notes if cox else ())),
        )

    def _drawn(self, state: State) -> Iterator[Curve]:
        labels = ["Overall", *self._timing.labels]
        for label, curve, medians in zip(labels, state["curves"], state["medians"], strict=True):
            if (steps := curve[0] != WITHHELD).any():
                fields = dict(zip(FIELDS, curve[:, steps].tolist(), strict=True))
                median, low, high = (None if time == WITHHELD else time for time in medians)
                yield Curve(group=label, **fields, median=median, median_low=low, median_high=high)

    def _cox(self, state: State) -> Fit | None:
        if not self._has_model:
            return None
        title = f"Cox model for {text_of(self._outcome.formula)}"
        title += ", stratified by site" * self.stratify
        return self._reading(state, "Hazard ratio").fit(title, self.predictor(state))

    def predictor(self, state: State) -> Predictor | None:
        if not self._has_model:
            return None
        has_baseline, baseline = state.get("baseline", (0, 0))
        found = self._reading(state, "Hazard ratio").predictor("log hazard")
        return found and found.changed(baseline=baseline if has_baseline else None)

    def _hazard_tests(self, state: State) -> Iterator[TermTest]:
        if (statistics := state.get("proportional_hazards", np.zeros(1)))[0]:
            places = np.flatnonzero(self.model.fitted(state)).tolist()
            for place in places:
                test = Test.of(statistics[place], 1)
                yield TermTest(term=name_of(self.model.terms[place]), **dict(test))
            yield TermTest(term="all terms", **dict(Test.of(statistics[0], len(places))))

    def _notes(self, state: State, curves: list[Curve]) -> Iterator[str]:
        least, drawn = max(self.setup.rules.min_cell, 1), {curve.group for curve in curves}
        lacking = listed([label for label in self._timing.labels if label not in drawn], 40)
        if isinstance(self._engine, noised.NoisedCurves):
            yield (
                "The counts are noised, and the intervals allow for that. A patient's rows "
                "together count once. Follow-up is censored at the schema's bound, "
                f"{spelled(float(self._engine.grid[-1]))}, and a curve ends where the noise hides "
                "those still at risk. With noise there is no Cox model or log-rank test."
            )
            if lacking:
                yield f"The noise leaves no curve for {lacking}."
            return
        untimed = shown_count(state["untimed"][0])
        few = f"The rows of fewer than {least} patients, or none,"
        yield (
            f"{few if untimed is None else counted(untimed, 'row')} are dropped for a time that is "
            f"missing or negative{', or not after entry' * bool(self.entry)}"
            f"{', or for a missing group' * bool(self.by)}."
        )
        if least > 1:
            yield (
                f"Each step of a curve holds the events of at least {least} patients. Counts of "
                f"rows may be off by those of fewer than {least} patients in each group, so that "
                f"none shows a small one. A median needs {2 * least} patients."
            )
        if lacking:
            yield f"No curve, since fewer than {least} patients, or none, had the event: {lacking}."
        if lacking and self.by and least > 1:
            yield "The log-rank test compares only the groups that have a curve, if two do."
        if curves and "Overall" not in drawn:
            yield "There is no overall curve, since subtracting the others would give theirs."
        if Counts(*state["counts"]).patients_repeat and not self.entry:
            yield (
                "Some patients have several rows. The curves, their intervals and the log-rank "
                "test take each row for another patient; keep one row a patient with `where`."
            )
        if self.weights:
            yield "The curves, the log-rank test and the concordance are not weighted."
        if self.horizon and status(state) == Status.DONE and not state.get("baseline", [1])[0]:
            yield (
                f"No risks by the horizon: fewer than {least} patients had the event by then, or "
                "were followed for so long."
            )
