"""From a regression's disclosed state to its findings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wardsum.data.schema import listed, spelled
from wardsum.data.schema.condition import Comparison
from wardsum.learning.formulas.expression import Constant, Operation, Read, text_of
from wardsum.learning.formulas.predictor import Predictor, Scale
from wardsum.learning.methods.method import Setup, State
from wardsum.learning.methods.statistics.procedure import Status, status
from wardsum.learning.methods.statistics.regression.basis import PATIENTS_A_TERM
from wardsum.learning.methods.statistics.regression.design import Factor, Role, Term, name_of
from wardsum.learning.methods.statistics.regression.fit import (
    WITHHELD,
    Balance,
    Counts,
    Estimate,
    Fit,
    Measure,
    Spread,
    Test,
)
from wardsum.learning.methods.statistics.regression.heterogeneity import FEWEST_SITES
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.text import counted

_FEW_EVENTS_PER_TERM = 10


def shown_count(value: float) -> int | None:
    return None if value == WITHHELD else round(value)


@dataclass
class Reading:
    model: Model
    propensity: Model | None
    setup: Setup
    state: State
    measure: Measure

    def predictor(self, scale: Scale, offsets: Sequence[str] = ()) -> Predictor | None:
        if self._problem():
            return None
        summands = (*self._products(), *offsets)
        return Predictor(summands=summands, conditions=self._known_levels(), scale=scale)

    def fit(self, title: str, predictor: Predictor | None) -> Fit:
        counts = Counts(*self.state["counts"])
        rows, dropped, events = map(shown_count, (counts.rows, counts.dropped, counts.events))
        fit = Fit(
            title=title,
            measure=self.measure,
            estimates=(),
            problem=None,
            rows=rows,
            dropped=dropped,
            events=events,
        )
        if problem := self._problem():
            return fit.changed(problem=problem, notes=(problem, *self._count_notes(fit)))
        fit = fit.changed(
            estimates=(*self._estimates(), *self._site_effects()),
            formula=str(predictor),
            knots={f.name: tuple(f.knots(self.state["knots"])) for f in self._bent},
            heterogeneity=tuple(self._heterogeneity()),
            balance=tuple(self._balance()),
        )
        return fit.changed(notes=(*self._count_notes(fit), *self._left_out(), *self._cautions(fit)))

    @property
    def _least(self) -> int:
        return max(self.setup.rules.min_cell, 1)

    @cached_property
    def _fitted(self) -> list[tuple[int, Term]]:
        fitted = self.model.fitted(self.state)
        fitted[0] = self.model.likelihood.has_intercept
        return [(place, term) for place, term in enumerate(self.model.terms) if fitted[place]]

    @property
    def _bent(self) -> list[Factor]:
        parts = (own for _, term in self._fitted for own in term)
        return list({factor: None for factor, part in parts if part and not factor.levels})

    def _estimates(self) -> Iterator[Estimate]:
        references = self.model.design.references(self.state["small"] > 0)
        for place, term in self._fitted:
            factor = term[0][0] if len(term) == 1 else None
            unit = factor.column.unit if factor else ""
            reference = factor.levels[references[factor]] if factor and factor.levels else None
            yield self._estimate(place, name_of(term), unit, reference)

    def _site_effects(self) -> Iterator[Estimate]:
        shown = np.flatnonzero(self.state["fit/shown"]).tolist()
        for number in shown[1:]:
            site, first = self.setup.sites[number], self.setup.sites[shown[0]]
            yield self._estimate(self.model.width + number, f"site={site}", "", first)

    def _estimate(self, place: int, term: str, unit: str, reference: str | None) -> Estimate:
        from scipy.special import stdtr, stdtrit

        value, error, freedom = self.state["fit/estimates"][:, place].tolist()
        freedom = freedom or math.inf
        is_ratio, reach = self.measure != "Difference", error * stdtrit(freedom, 0.975)
        low, ratio, high = (
            math.exp(min(end, 700)) if is_ratio else end
            for end in (value - reach, value, value + reach)
        )
        return Estimate(
            term=term,
            unit=unit,
            reference=reference,
            coefficient=value,
            se=error or None,
            ratio=ratio if is_ratio else None,
            low=low if error else None,
            high=high if error else None,
            p=2 * stdtr(freedom, -abs(value / error)) if error else None,
        )

    def _known_levels(self) -> tuple[str, ...]:
        """An integer that is none of its levels would otherwise pass for the reference."""
        factors = dict.fromkeys(factor for _, term in self._fitted for factor, _ in term)
        return tuple(
            f"{text} >= {factor.levels[0]} and {text} <= {factor.levels[-1]}"
            for factor in factors
            if factor.levels and not factor.column.levels
            for text in [f"({text_of(factor.variable.formula)})"]
        )

    def _products(self) -> Iterator[str]:
        for place, term in self._fitted:
            if value := self.state["fit/estimates"][0, place]:
                yield " * ".join([f"{value:.10g}", *(self._part_text(*part) for part in term)])

    def _part_text(self, factor: Factor, part: int) -> str:
        formula = factor.variable.formula
        if factor.levels and isinstance(formula, Read):
            level = factor.levels[part] if factor.column.levels else float(factor.levels[part])
            return f"({Comparison(column=formula.column, operator='==', values=(level,))})"
        if factor.levels:
            level = float(part if factor.column.levels else factor.levels[part])
            return f"({text_of(Operation('==', (formula, Constant(level))))})"
        text = text_of(formula) if isinstance(formula, Read) else f"({text_of(formula)})"
        if not part:
            return text
        knots = factor.knots(self.state["knots"])
        own, before, last = knots[[part - 1, -2, -1]].tolist()
        first, second, third = (f"max({text} - {spelled(k)}, 0) ** 3" for k in (own, before, last))
        shares = (last - own) / (last - before), (before - own) / (last - before)
        bent = f"{first} - {shares[0]:.15g} * {second} + {shares[1]:.15g} * {third}"
        return f"({bent}) / {(last - knots[0]) ** 2:.15g}".replace("- -", "+ ")

    def _heterogeneity(self) -> Iterator[Spread]:
        tested = self.state.get("heterogeneity", np.zeros((2, self.model.width)))
        for term, (sites, q) in zip(self.model.terms, tested.T, strict=True):
            if sites:
                i2 = max(0, 1 - (sites - 1) / q) if q else 0
                yield Spread(term=name_of(term), i2=i2, **dict(Test.of(q, round(sites) - 1)))

    def _balance(self) -> Iterator[Balance]:
        if model := self.propensity:
            differences, fitted = self.state[model.key("differences")], model.fitted(self.state)
            for term, (before, after), kept in zip(model.terms, differences.T, fitted, strict=True):
                if kept and term:
                    yield Balance(term=name_of(term), before=before, after=after)

    def _count_notes(self, fit: Fit) -> Iterator[str]:
        if fit.rows is None:
            return
        if self.setup.noised:
            yield (
                f"The model uses the complete rows of about {counted(fit.rows, 'patient')}. Its "
                "intervals allow for the noise. A patient's rows together count once, and rows "
                "with unusual values count for less."
            )
            return
        events = "" if fit.events is None else f" with {counted(fit.events, 'event')}"
        dropped = counted(fit.dropped or 0, "row")
        if fit.dropped is None:
            dropped = f"the rows of fewer than {self._least} patients, or none,"
        yield (
            f"The model uses {counted(fit.rows, 'row')}{events}, and drops {dropped} for a value "
            "that is missing or makes no sense."
        )
        if Counts(*self.state["counts"]).sites_stand_alone:
            yield "A site that protects its cells alone does not count a few dropped rows."

    def _left_out(self) -> Iterator[str]:
        for model in filter(None, [self.model, self.propensity]):
            roles = list(zip(model.terms, self.state[model.key("roles")], strict=True))[1:]
            small, repeats = (
                listed([name_of(term) for term, own in roles if own == role], 40)
                for role in (Role.SMALL, Role.REPEATS)
            )
            start = "Left out" if model is self.model else "Left out of the propensity score"
            if small:
                yield (
                    f"{start} because fewer than {self._least} patients, or none, have the level "
                    f"or differ from the usual number: {small}. Such a level counts as the "
                    "reference."
                )
            if repeats:
                yield (
                    f"{start} because{', within each site,' * model.within} earlier terms already "
                    f"give their values for all patients, or all but a few: {repeats}. The earlier "
                    "terms' estimates include their effect."
                )

    def _cautions(self, fit: Fit) -> Iterator[str]:
        model, has_intercept = self.model, self.model.likelihood.has_intercept
        for name, knots in fit.knots.items():
            yield f"The spline of {name} has knots at {', '.join(map(spelled, knots))}."
        if fit.events is not None and fit.rows and not model.penalty:
            rarer = min(fit.events, fit.rows - fit.events) if has_intercept else fit.events
            if rarer < _FEW_EVENTS_PER_TERM * (len(self._fitted) - has_intercept):
                yield (
                    f"There are fewer than {_FEW_EVENTS_PER_TERM} events (or non-events) for each "
                    "term, so the estimates may be too large and their intervals unreliable."
                )
        patients_repeat = Counts(*self.state["counts"]).patients_repeat
        if patients_repeat and model.robust is None:
            yield "The errors are clustered by patient, since some patients have several rows."
        if patients_repeat and model.robust is False:
            yield "Some patients have several rows; errors allow for that only with robust=True."
        if model.penalty:
            yield "The penalty shrinks the estimates, so they have no usual intervals or tests."
        if model.within and has_intercept:
            shown = [self.setup.sites[site] for site in np.flatnonzero(self.state["fit/shown"])]
            yield (
                f"The intercept is {f'that of {shown[0]}' if shown else 'the mean over sites'}. A "
                "site's own is shown if its owner agrees and it has enough patients and outcomes."
            )
        if "heterogeneity" in self.state:
            yield (
                f"A term is tested for heterogeneity if at least "
                f"{max(FEWEST_SITES, self.setup.rules.min_sites)} sites can estimate it alone."
            )

    def _problem(self) -> str | None:
        rules, ended = self.setup.rules, status(self.state)
        if ended == Status.DONE:
            return None
        if self.setup.noised:
            return (
                "No estimates: the noise is too large beside what the rows say of some term. Use "
                "fewer terms, merge rare levels, or give a larger ε."
            )
        reasons = {
            Status.FEW_PATIENTS: (
                f"a model needs at least {max(rules.min_patients, self._least)} patients with "
                f"complete rows, and {PATIENTS_A_TERM} for each term. Use fewer terms, leave out "
                "those that are often missing, or give imputations=."
            ),
            Status.FEW_OUTCOMES: (
                f"fewer than {self._least} patients, or none, differ from the rest in the outcome"
                f"{' or in the treatment' * bool(self.propensity)}. Check the label and the filter."
            ),
            Status.SITE_REFUSED: (
                "a site that protects its small cells alone has too few patients or outcomes for "
                "these terms. Use fewer terms, or leave out the smallest such site."
            ),
        }
        unstable = (
            "the terms separate the outcome or all but determine it, or the fit would rest on a "
            "few patients. Use fewer terms, merge rare levels, or give penalty=."
        )
        return f"No estimates: {reasons.get(ended, unstable)}"
