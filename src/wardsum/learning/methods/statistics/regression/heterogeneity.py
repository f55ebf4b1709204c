"""Cochran's test of whether each coefficient is the same at every site.

Each site fits the model to its own rows. Only the test leaves, and it sets no site apart.
"""

from dataclasses import dataclass, replace

import numpy as np

from wardsum.learning.methods.method import Rules, State
from wardsum.learning.methods.statistics.procedure import (
    Advance,
    Procedure,
    Status,
    Step,
    Sum,
    Sums,
    status,
)
from wardsum.learning.methods.statistics.regression.basis import Basis
from wardsum.learning.methods.statistics.regression.census import small_at_site
from wardsum.learning.methods.statistics.regression.errors import Errors
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.learning.methods.statistics.regression.newton import Newton
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Tensors

# With two, the test and the pooled estimate would give each site's own.
FEWEST_SITES = 3


@dataclass
class Heterogeneity(Step):
    model: Model
    rules: Rules

    def sums(self) -> dict[str, Sum]:
        """The sites, and their estimates' precisions times the powers 0, 1 and 2 of them."""
        return {"powers": Sum((4, self.model.width))}

    def start(self) -> Tensors:
        return {"heterogeneity": np.zeros((2, self.model.width))}

    def measure(self, sample: Sample, state: State) -> Sums:
        model, rules = self.model, self.rules
        small = small_at_site(sample, rules.min_cell)
        if not model.likelihood.tells_within(sample) or any(
            small[factor.parts].any() for factor in model.needed
        ):
            return {}
        within = not model.likelihood.has_intercept
        own = replace(model, name="own", within=within, draws=1, penalty=0)
        repeats = sample.visits > 1
        notes = {
            "census/used": np.array([sample.size, len(sample.starts)]),
            "census/repeated": np.array([sample.visits[repeats].sum(), repeats.sum()]),
            "census/incomplete": np.zeros(2),
            own.key("vetoed"): ~np.append(True, model.fitted(state)[1:]),
        }
        steps = Basis(own, rules), Newton(own), Errors(own, rules)
        ended = Procedure(steps).alone(sample, {**state, **notes})
        if status(ended) != Status.DONE:
            return {}
        # Without one level of a factor, its others are measured against something else.
        lacking = model.fitted(state) & ~own.fitted(ended)
        spoilt = {
            f for term, lacks in zip(own.terms, lacking, strict=True) if lacks for f, _ in term
        }
        counts = own.fitted(ended) & [bool(t) and spoilt.isdisjoint(dict(t)) for t in own.terms]
        standard = state["scale"][own.places] / model.likelihood.units(state)[1]
        estimates, errors, _ = ended[own.key("estimates")] * standard
        precisions = counts / np.where(counts, errors, 1) ** 2
        return {"powers": [counts, precisions, precisions * estimates, precisions * estimates**2]}

    def absorb(self, sums: Sums, state: State) -> Advance:
        sites, none, once, twice = sums["powers"]
        tested = sites >= max(FEWEST_SITES, self.rules.min_sites)
        statistics = (twice - once * once / np.where(tested, none, 1)).clip(0)
        return Advance({"heterogeneity": np.array([sites, statistics]) * tested})
