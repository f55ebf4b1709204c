"""Linear, logistic and Poisson regression."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from wardsum.data.schema.condition import MAX_CHARACTERS
from wardsum.errors import WardsumError
from wardsum.learning.formulas.expression import Read, columns_in, text_of, values_of
from wardsum.learning.formulas.parsing import parse_expression
from wardsum.learning.formulas.predictor import Predictor, Scale
from wardsum.learning.formulas.terms import Variable, text_of_terms
from wardsum.learning.methods.groups import Groups
from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.events import event_of
from wardsum.learning.methods.statistics.procedure import Procedure
from wardsum.learning.methods.statistics.regression.design import Design
from wardsum.learning.methods.statistics.regression.families import Family, Generalised
from wardsum.learning.methods.statistics.regression.fit import Fit, Measure
from wardsum.learning.methods.statistics.regression.noised import NoisedFit
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.methods.statistics.regression.settings import Regression
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.outcomes.number import Number
from wardsum.learning.tensors import Flags, Floats, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class GeneralisedLinear(Regression):
    family: ClassVar[Family]
    effect: ClassVar[Measure]
    scale: ClassVar[Scale]

    offset: str | None = Field(default=None, max_length=MAX_CHARACTERS)

    @property
    def protects_one_site(self) -> bool:  # type: ignore[override]
        """The sums that find knots, imputations and weights tell of one site's small groups."""
        return not (self._splines or self.imputations or self.weights)

    @property
    def _title(self) -> str:
        return f"{self.family.capitalize()} regression"

    @cached_property
    def _outcome(self) -> Variable:
        outcome = self.task.outcome
        is_plain = isinstance(outcome, Number) or (
            isinstance(outcome, Classes) and not outcome.comparison
        )
        if self.task.image or not is_plain or not outcome.column.bounds:
            raise WardsumError(
                f"{self._title} needs columns, and a number for its label.",
                "List the study's features. A comparison can be made a number with derived=.",
            )
        return Variable(Read(outcome.column.name))

    @cached_property
    def _offsets(self) -> list[Variable]:
        return [Variable(parse_expression(self.offset, self.task.columns))] if self.offset else []

    @property
    def _reserved(self) -> list[str]:
        return [name for offset in self._offsets for name in columns_in(offset.formula)]

    @cached_property
    def _engine(self) -> Procedure | NoisedFit:
        if self.setup.noised:
            return NoisedFit(self.model, self.family)
        return Procedure(list(self._fitting_steps()))

    def _eligible(self, rows: "Rows") -> Flags:
        return np.ones(len(rows), bool)

    def _likelihood(self, design: Design) -> tuple[Generalised, list[Variable]]:
        checked = [*self._offsets, self._outcome]
        *offset, outcome = (design.add([(variable,)])[0] for variable in checked)
        return Generalised(self.family, design.factor(self._outcome), outcome, *offset), checked

    def _hint(self, sample: Sample) -> Floats:
        """A site's mean outcome stands for its effect."""
        place, state = self.model.checked[-1], sample.state
        mean = sample.values(self.design.factor(self._outcome)).mean()
        standard = (mean - state["centre"][place]) / state["scale"][place]
        return np.full(sample.size, standard if self.site_effects else 0.0)

    def named_columns(self) -> list[str]:
        offset = columns_in(parse_expression(self.offset)) if self.offset else []
        return [*super().named_columns(), *offset]

    def problems(self) -> list[str]:
        problems = super().problems()
        if any(self.design.factor(offset).levels for offset in self._offsets):
            problems.append("the offset must be a number")
        if self.setup.noised:
            problems += self._refused_with_noise({"terms", "reference"})
            if self._splines:
                problems.append("with noise, a spline needs its knots, as in spline(x, [1, 2, 5])")
            if self.family == "poisson":
                problems.append("Poisson regression cannot be run with noise")
        return problems

    def describe(self) -> str:
        counts = "rows and events" if self.family == "logistic" else "rows"
        offset = "".join(f", offset by {text_of(own.formula)}" for own in self._offsets)
        return (
            f"{self._title}{offset}: its counts of {counts}, and its coefficients and their "
            f"errors for {self._described()}"
        )

    def sentence(self) -> str:
        offset = "".join(f", with the offset {text_of(own.formula)}" for own in self._offsets)
        how = (
            "by noisy Newton steps in which each patient's influence was bounded; 95% Wald "
            "intervals allow for sampling and for the noise"
            if self.setup.noised
            else "by maximum likelihood from the sites' summed derivatives, which equals the fit "
            "to the pooled rows; intervals are 95% Wald intervals"
        )
        first = (
            f"{self._title} of {text_of(self._outcome.formula)} on "
            f"{text_of_terms(self._effects) or 'an intercept'}{offset} was fitted {how}."
        )
        return " ".join([first, *self._option_sentences()])

    def uses(self, rows: "Rows") -> Flags:
        return self._sample(rows, {}).used

    def groups(self) -> dict[str, Groups]:
        return self.design.groups()

    def disclose(self, state: State) -> Tensors:
        if self.setup.noised:
            return {name: state[name] for name in self.start()}
        return self._disclosed_fit(state)

    def result(self, state: State) -> Fit:
        title = f"{self._title} for {text_of(self._outcome.formula)}"
        return self._reading(state, self.effect).fit(title, self.predictor(state))

    def predictor(self, state: State) -> Predictor | None:
        offsets = [text_of(offset.formula) for offset in self._offsets]
        return self._reading(state, self.effect).predictor(self.scale, offsets)


class LogisticRegression(GeneralisedLinear):
    """Odds ratios with confidence intervals, as on the pooled rows.

    The study's label is a comparison, or a column of yes and no, true and false, or 0 and 1.

    Args:
        terms: A formula, such as "age * sex + log(bilirubin)". By default, the study's features.
        reference: For a category, the level that its others are compared with.
        offset: A formula whose coefficient is 1, such as "log(days)".
        site_effects: Give each site its own intercept. A site's is shown if its owner agrees.
        heterogeneity: Test whether each coefficient is the same at every site.
        robust: Sandwich standard errors, clustered by patient. By default they are used if
            patients have several rows.
        penalty: On the standardised coefficients, beside the mean log-likelihood.
        l1_ratio: The penalty's kind, from 0 for ridge to 1 for the lasso.
        imputations: Keep rows with missing values, and impute those so many times.
        weights: `ws.Propensity(...)`, for the effect of a treatment.
    """

    family = "logistic"
    effect = "Odds ratio"
    scale = "log odds"

    kind: Literal["logistic-regression"] = "logistic-regression"

    @cached_property
    def _outcome(self) -> Variable:
        return Variable(event_of(self.task, self._title)[0])

    def predictor(self, state: State) -> Predictor | None:
        found = super().predictor(state)
        return found and found.changed(event=event_of(self.task, self._title)[1])


class LinearRegression(GeneralisedLinear):
    """Differences in the mean of a number, with confidence intervals.

    Args:
        terms, reference, offset, robust, penalty, l1_ratio: As for `ws.LogisticRegression`.
        site_effects, heterogeneity, imputations, weights: Likewise.
    """

    family = "linear"
    needs_number = True
    effect = "Difference"
    scale = "mean"

    kind: Literal["linear-regression"] = "linear-regression"


class PoissonRegression(GeneralisedLinear):
    """Rate ratios for a count, with confidence intervals. It takes no noise.

    Args:
        offset: A formula whose coefficient is 1. With "log(days)", the rates are for each day.
        terms, reference, robust, penalty, l1_ratio: As for `ws.LogisticRegression`.
        site_effects, heterogeneity, imputations, weights: Likewise.
    """

    family = "poisson"
    needs_number = True
    effect = "Rate ratio"
    scale = "log mean"

    kind: Literal["poisson-regression"] = "poisson-regression"

    def _eligible(self, rows: "Rows") -> Flags:
        return values_of(self._outcome.formula, rows.frame) >= 0
