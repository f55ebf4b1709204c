"""Weights that make the treated and the untreated alike, and how alike they then are."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from wardsum.data.schema.condition import MAX_CHARACTERS
from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics.procedure import Advance, Step, Sum, Sums
from wardsum.learning.methods.statistics.regression.families import Generalised
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.learning.methods.statistics.regression.sample import Block, Sample
from wardsum.learning.tensors import Floats, Tensors
from wardsum.record import Setting

Population = Literal["everyone", "treated", "overlap"]


class Propensity(Setting):
    """Weights from each row's chance of its treatment, which a logistic regression gives.

    Args:
        treatment: Who is treated, such as "drug == 'A'".
        terms: What the treatment depends on. By default, the study's other features.
        population: Whose effect is estimated: "everyone" (inverse probability weights), "treated",
            or "overlap", for patients who might have had either treatment.
    """

    treatment: str = Field(max_length=MAX_CHARACTERS)
    terms: str | None = Field(default=None, max_length=MAX_CHARACTERS)
    population: Population = "everyone"


@dataclass
class Weighting(Step):
    """It finds each term's standardised difference, before and after."""

    model: Model
    likelihood: Generalised
    population: Population

    def weights(self, sample: Sample, block: Block, state: State, draw: int) -> Floats:
        from scipy.special import expit

        explained = state[self.model.key("trial")][draw] @ block.x[self.model.places]
        scores = self.likelihood.scores(block, explained, state)
        treated = sample.values(self.likelihood.outcome, block.rows) == 1
        # The odds against the treatment that the row had.
        against = np.where(treated, -scores, scores)
        if self.population == "overlap":
            return np.asarray(expit(against))
        odds = np.exp(against)
        return np.where(treated, 1, odds) if self.population == "treated" else 1 + odds

    def sums(self) -> dict[str, Sum]:
        """For each imputation and arm: the terms, their squares, and the weighted terms."""
        return {"arms": Sum((self.model.draws, 2, 3, self.model.width))}

    def start(self) -> Tensors:
        return {self.model.key("differences"): np.zeros((2, self.model.width))}

    def measure(self, sample: Sample, state: State) -> Sums:
        sums = np.zeros(self.sums()["arms"].shape)
        for fitting in self.model.fittings(sample, state):
            for block, x, _ in fitting.blocks():
                treated = sample.values(self.likelihood.outcome, block.rows)
                weights = self.weights(sample, block, state, fitting.draw)
                for arm, own in enumerate([1 - treated, treated]):
                    sums[fitting.draw, arm] += [x @ own, x**2 @ own, x @ (own * weights)]
        return {"arms": sums}

    def absorb(self, sums: Sums, state: State) -> Advance:
        plain, squares, weighted = np.moveaxis(sums["arms"], 2, 0)
        rows = plain[..., :1]
        variances = (squares - plain * plain / rows) / (rows - 1).clip(1)
        spread = np.sqrt(variances.mean(axis=1).clip(1e-12))
        means = np.array([plain / rows, weighted / weighted[..., :1]])
        differences = ((means[:, :, 1] - means[:, :, 0]) / spread).mean(axis=1)
        return Advance({self.model.key("differences"): differences * self.model.fitted(state)})
