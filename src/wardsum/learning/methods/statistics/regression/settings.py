"""What all regressions have in common: their options, and the steps that those call for."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic import Field

from wardsum.data.schema import listed
from wardsum.data.schema.condition import MAX_CHARACTERS
from wardsum.data.schema.names import Level, Name
from wardsum.learning.formulas.expression import Read, columns_in, is_condition, text_of
from wardsum.learning.formulas.parsing import parse_expression
from wardsum.learning.formulas.terms import Effect, Variable, parse_terms, text_of_terms
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, Runner, Setup, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.statistics.procedure import Status, Step, status
from wardsum.learning.methods.statistics.regression.basis import Basis
from wardsum.learning.methods.statistics.regression.census import Census, Scale
from wardsum.learning.methods.statistics.regression.design import Design, Factor, Role
from wardsum.learning.methods.statistics.regression.errors import Errors
from wardsum.learning.methods.statistics.regression.families import Generalised
from wardsum.learning.methods.statistics.regression.fit import WITHHELD, Counts, Measure
from wardsum.learning.methods.statistics.regression.heterogeneity import Heterogeneity
from wardsum.learning.methods.statistics.regression.imputation import Imputation
from wardsum.learning.methods.statistics.regression.knots import Knots
from wardsum.learning.methods.statistics.regression.model import Likelihood, Model
from wardsum.learning.methods.statistics.regression.newton import Newton
from wardsum.learning.methods.statistics.regression.propensity import Propensity, Weighting
from wardsum.learning.methods.statistics.regression.reading import Reading
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors
from wardsum.text import visible

if TYPE_CHECKING:
    from wardsum.learning.methods.statistics.procedure import Procedure
    from wardsum.learning.methods.statistics.regression.noised import NoisedFit
    from wardsum.learning.methods.statistics.survival.noised import NoisedCurves
    from wardsum.learning.rows import Rows

_MOST_ROUNDS = 1000
_RESULTS = (
    *("fit/estimates", "fit/roles", "fit/shown", "heterogeneity"),
    *("propensity/differences", "propensity/roles"),
)
_POPULATIONS = {
    "everyone": "inverse probability of treatment weights",
    "treated": "weights for the effect in the treated",
    "overlap": "overlap weights",
}


class Regression(Method):
    """The options of every regression.

    Args:
        terms: A formula, such as "age * sex + log(bilirubin) + spline(creatinine, 4)". By
            default, the study's features.
        reference: The level of a category that its others are compared with.
        site_effects: Give each site its own intercept. A site's is shown if its owner agrees.
        heterogeneity: Test whether each coefficient is the same at every site. By default it is
            tested with `site_effects`.
        robust: Sandwich standard errors, clustered by patient. By default they are used if
            patients have several rows.
        penalty: On the standardised coefficients, beside the mean log-likelihood.
        l1_ratio: The penalty's kind, from 0 for ridge to 1 for the lasso.
        imputations: Keep rows with missing values, and impute those so many times.
        weights: `ws.Propensity(...)`, for the effect of a treatment. Errors are then robust.
    """

    is_analysis = True
    checks_leverage = True

    name: str = "analysis"
    rounds: int = Field(default=_MOST_ROUNDS, ge=1, le=_MOST_ROUNDS)
    terms: str | None = Field(default=None, max_length=MAX_CHARACTERS)
    reference: Mapping[Name, Level] = Field(default={}, max_length=200)
    site_effects: bool = False
    heterogeneity: bool | None = None
    robust: bool | None = None
    penalty: float = Field(default=0, ge=0, le=1e6)
    l1_ratio: float = Field(default=0, ge=0, le=1)
    imputations: Annotated[int, Field(ge=2, le=100)] | None = None
    weights: Propensity | None = None

    # What each kind says for itself

    @property
    @abstractmethod
    def _outcome(self) -> Variable: ...

    @property
    @abstractmethod
    def _reserved(self) -> list[str]:
        """The columns that are no terms by default, such as a time."""

    @property
    @abstractmethod
    def _engine(self) -> "Procedure | NoisedFit | NoisedCurves": ...

    @abstractmethod
    def _eligible(self, rows: "Rows") -> Flags:
        """The rows whose outcome makes sense."""

    @abstractmethod
    def _likelihood(self, design: Design) -> tuple[Likelihood, list[Variable]]:
        """With the variables that the terms must not determine."""

    @abstractmethod
    def _hint(self, sample: Sample) -> Floats: ...

    @property
    def _within(self) -> bool:
        return self.site_effects

    def _accounted(self, rows: "Rows") -> Flags:
        """The rows that it counts as either used or dropped."""
        return np.ones(len(rows), bool)

    def _newton(self) -> Step:
        return Newton(self.model)

    # Its terms

    def within(self, setup: Setup) -> Self:
        needed = super().within(setup)._engine.rounds
        rounds = needed if setup.noised else min(self.rounds, needed)
        return Method.within(self.changed(rounds=rounds), setup)

    def named_columns(self) -> list[str]:
        formulas = [self.terms, self.weights and self.weights.terms]
        effects = [effect for text in formulas if text for effect in parse_terms(text)]
        read = [variable.formula for effect in effects for variable in effect]
        read += [parse_expression(self.weights.treatment)] if self.weights else []
        return [name for formula in read for name in columns_in(formula)]

    def reads_features(self) -> bool:
        return self.terms is None or bool(self.weights and self.weights.terms is None)

    def _effects_of(self, terms: str | None, left_out: list[str]) -> list[Effect]:
        if terms is not None:
            return parse_terms(terms, self.task.columns)
        names = [column.name for column in self.task.features if column.name not in left_out]
        return [(Variable(Read(name)),) for name in names]

    @cached_property
    def _effects(self) -> list[Effect]:
        return self._effects_of(self.terms, self._reserved)

    @cached_property
    def _treatment(self) -> Variable:
        assert self.weights
        return Variable(parse_expression(self.weights.treatment, self.task.columns))

    @cached_property
    def _confounders(self) -> list[Effect]:
        if not self.weights:
            return []
        left_out = [*self._reserved, *columns_in(self._treatment.formula)]
        return self._effects_of(self.weights.terms, left_out)

    @cached_property
    def design(self) -> Design:
        design = Design(self.task, self.reference)
        design.add([*self._effects, *self._confounders, (self._outcome,)])
        design.add((variable,) for variable in self._likelihood(design)[1])
        design.add([(self._treatment,)] if self.weights else [])
        if self.imputations:
            # Features that no term reads still help to impute those that one does.
            read = [name for f in design.factors for name in columns_in(f.variable.formula)]
            design.add(self._effects_of(None, [*read, *self._reserved]))
        return design

    @cached_property
    def weighting(self) -> Weighting | None:
        if not self.weights:
            return None
        design, checked = self.design, self.design.add([(self._treatment,)])
        likelihood = Generalised("logistic", design.factor(self._treatment), checked[0])
        places, draws = [0, *design.add(self._confounders)], self.imputations or 1
        model = Model("propensity", design, places, likelihood, [], checked, draws=draws)
        return Weighting(model, likelihood, self.weights.population)

    @cached_property
    def model(self) -> Model:
        design = self.design
        likelihood, checked = self._likelihood(design)
        needed = [*checked, *([self._treatment] if self.weights else [])]
        return Model(
            name="fit",
            design=design,
            places=[0, *design.add(self._effects)],
            likelihood=likelihood,
            needed=[*map(design.factor, needed)],
            checked=design.add((variable,) for variable in checked),
            within=self._within,
            draws=self.imputations or 1,
            robust=True if self.weights else self.robust,
            penalty=self.penalty,
            l1_ratio=self.l1_ratio,
            weights=self.weighting.weights if self.weighting else None,
        )

    @property
    def _tests_heterogeneity(self) -> bool:
        return self.site_effects if self.heterogeneity is None else self.heterogeneity

    @property
    def _splines(self) -> list[Factor]:
        """Those whose knots are to be found."""
        return [f for f in self.design.factors if f.variable.knot_count and not f.variable.knots]

    def _fitting_steps(self) -> Iterator[Step]:
        design, rules, model = self.design, self.setup.rules, self.model
        if self._splines:
            yield Knots(self._splines, rules.min_cell)
        is_event = is_condition(self._outcome.formula)
        event = design.factor(self._outcome) if is_event else None
        yield Census(model, event, rules, self._accounted)
        yield Scale(design)
        yield Basis(model, rules)
        if self.imputations:
            yield Imputation(len(design.terms), self.imputations)
        if weighting := self.weighting:
            yield from (Basis(weighting.model, rules), Newton(weighting.model), weighting)
        yield self._newton()
        yield Errors(model, rules, self.setup.sites if self.site_effects else ())
        if self._tests_heterogeneity:
            yield Heterogeneity(model, rules)

    def _sample(self, rows: "Rows", state: State) -> Sample:
        kept = {*self.model.needed, self.design.factor(self._outcome)}
        imputed = [f for f in self.design.factors if self.imputations and f not in kept]
        return Sample(self.design, rows, state, self._eligible, imputed, self._hint)

    def working_bytes(self) -> int:
        return 192 + 16 * len(self.design.factors)

    def release(self) -> RowSums:
        return self._engine.release()

    def start(self) -> Tensors:
        return self._engine.start() | {"counts": np.zeros(len(Counts._fields))}

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        return self._engine.measure(self._sample(rows, state), len(rows), state)

    def absorb(self, total: Total, state: State) -> Tensors:
        return self._engine.absorb(total, state)

    # Planning and review

    def problems(self) -> list[str]:
        sizes = self.release().size, 2 * sum(tensor.size for tensor in self.start().values())
        large = too_large("The analysis", max(sizes), "List fewer terms, levels or imputations.")
        return [*self._term_problems(), *self.design.reference_problems(), *large]

    def _term_problems(self) -> Iterator[str]:
        for effects in self._effects, self._confounders:
            present = {frozenset(effect) for effect in [(), *effects]}
            for effect in effects:
                categories = [v for v in effect if self.design.factor(v).levels]
                if any(frozenset(effect) - {variable} not in present for variable in categories):
                    name = text_of_terms([effect])
                    yield f"{name} needs its lower terms too: write * in place of :"
                if any(self.task.outcome.column.name in columns_in(v.formula) for v in effect):
                    yield f"the term {text_of_terms([effect])} reads the outcome"
        if self.weights and not is_condition(self._treatment.formula):
            yield f"the treatment {listed([self.weights.treatment])} must be a comparison"
        if self.l1_ratio and not self.penalty:
            yield "l1_ratio needs a penalty"

    def _refused_with_noise(self, allowed: set[str]) -> list[str]:
        given = self.model_dump(exclude_defaults=True).keys() - {"name", "rounds", *allowed}
        return [f"`{option}` cannot be used with noise" for option in sorted(given)]

    def _described(self) -> str:
        """Its terms, and what its options add to the estimates."""
        parts = [f"the terms {text_of_terms(self._effects)}" if self._effects else "no terms"]
        if self._splines:
            parts.append("the knots of its splines")
        if self.site_effects:
            parts.append("the intercept of each site whose owner agrees")
        if self._tests_heterogeneity:
            parts.append("a test of whether the sites' coefficients differ")
        if self.weights:
            parts.append(
                f"standardised differences in {text_of_terms(self._confounders)} by whether "
                f"{text_of(self._treatment.formula)}, before and after weighting"
            )
        return "; ".join(parts)

    def _option_sentences(self) -> Iterator[str]:
        if any(factor.variable.knot_count for factor in self.design.factors):
            yield "Splines were restricted cubic splines."
        if self.site_effects:
            yield "Each site had its own intercept."
        if self.imputations:
            yield (
                f"Missing values were imputed {self.imputations} times from a joint normal model "
                "of the terms and the outcome, fitted by bootstrapped expectation-maximisation, "
                "and estimates were pooled by Rubin's rules."
            )
        else:
            yield "Rows with a missing value in any term were left out."
        if self.weights:
            yield (
                f"Rows had {_POPULATIONS[self.weights.population]}, from a logistic regression of "
                f"{text_of(self._treatment.formula)} on {text_of_terms(self._confounders)}."
            )
        if self.penalty:
            kind = {0.0: "ridge", 1.0: "lasso"}.get(
                self.l1_ratio, f"{self.l1_ratio:g} L1 elastic-net"
            )
            yield f"Standardised coefficients had a {kind} penalty of {self.penalty:g}."
        if self.model.robust:
            yield "Standard errors were sandwich estimates, clustered by patient."
        elif self.model.robust is None:
            yield "If patients had several rows, standard errors were clustered by patient."
        if self._tests_heterogeneity:
            yield "Heterogeneity between sites was tested by Cochran's Q."
        if chosen := [f"{visible(k)} = {visible(v)}" for k, v in self.reference.items()]:
            yield f"Reference levels were {', '.join(chosen)}."

    # Its result

    def finished(self, state: State) -> bool:
        return status(state) != Status.RUNNING

    def _disclosed_fit(self, state: State) -> Tensors:
        """A fit that failed says only how, and how many rows it had."""
        shown = {"status": state["status"], "counts": np.array(self._counts(state), np.float64)}
        if status(state) != Status.DONE:
            return shown
        fitted = zip(self.model.terms, state["fit/roles"] == Role.FITTED, strict=True)
        bent = {factor for term, kept in fitted for factor, part in term if kept and part}
        knots = state["knots"] * [[factor in bent] for factor in self.design.factors]
        results = {name: state[name] for name in _RESULTS if name in state}
        return shown | results | {"small": state["small"], "knots": knots}

    def _counts(self, state: State) -> Counts:
        if "census/used" not in state:
            return Counts()
        least = self.setup.rules.min_cell
        dropped, patients = state["census/dropped"]
        has_events = is_condition(self._outcome.formula) and status(state) != Status.FEW_OUTCOMES
        return Counts(
            rows=state["census/used"][0],
            dropped=dropped if patients >= least else WITHHELD,
            events=state["census/events"][0] if has_events else WITHHELD,
            patients_repeat=state["census/repeated"][1] >= max(least, 1),
            sites_stand_alone=state["census/alone"][0] > 0,
        )

    def _reading(self, state: State, measure: Measure) -> Reading:
        propensity = self.weighting.model if self.weighting else None
        return Reading(self.model, propensity, self.setup, state, measure)
