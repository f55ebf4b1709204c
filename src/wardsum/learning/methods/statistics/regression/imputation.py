"""Multiple imputation by the bootstrap and EM, after Honaker and King (2010).

Each imputation has its own normal model of all terms and the outcome, fitted to its own random
weighting of the patients. A level, a logarithm or an interaction is just another term.
"""

from dataclasses import dataclass

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.statistics import linear_algebra
from wardsum.learning.methods.statistics.procedure import Advance, Step, Sum, Sums
from wardsum.learning.methods.statistics.regression.normal_model import NormalModel
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Tensors

_RIDGE = 1e-6  # for terms that repeat one another
# EM has settled when a round moves no moment by more than this share of its standard error.
_SETTLED = 0.02


@dataclass
class Imputation(Step):
    width: int
    draws: int
    rounds = 100

    def sums(self) -> dict[str, Sum]:
        return {
            "weight": Sum((self.draws,)),
            "values": Sum((self.draws, self.width)),
            "products": Sum((self.draws, linear_algebra.triangle_size(self.width))),
        }

    def start(self) -> Tensors:
        return {
            "imputation/mean": np.zeros((self.draws, self.width)),
            "imputation/precision": np.tile(np.eye(self.width), (self.draws, 1, 1)),
        }

    def measure(self, sample: Sample, state: State) -> Sums:
        sums = {name: np.zeros(kind.shape) for name, kind in self.sums().items()}
        for block in sample.standard_blocks():
            rows = sample.with_hint(block)
            visits = np.diff(block.starts, append=len(rows))
            for draw in range(self.draws):
                random = sample.random(self.draws + draw, block.rows.stop)
                weights = random.exponential(size=len(visits)).repeat(visits)
                values, products = NormalModel.of(state, draw).moments(rows, weights)
                sums["weight"][draw] += weights.sum()
                sums["values"][draw] += values
                sums["products"][draw] += linear_algebra.triangle(products)
        return sums

    def absorb(self, sums: Sums, state: State) -> Advance:
        means, products = (sums[name] / sums["weight"][:, None] for name in ("values", "products"))
        precisions = []
        for mean, own in zip(means, products, strict=True):
            covariance = (
                linear_algebra.square(own) - mean[:, None] * mean + _RIDGE * np.eye(self.width)
            )
            root = linear_algebra.whitening(covariance, np.ones(self.width, bool))
            precisions.append(linear_algebra.product(root.T, root))
        moments = np.hstack([means, products])
        moved = np.abs(moments - state.get("imputation/moments", np.inf)).max()
        changes = {
            "imputation/mean": means,
            "imputation/precision": np.array(precisions),
            "imputation/moments": moments,
        }
        settled = moved * np.sqrt(sums["weight"][0]) < _SETTLED
        # What still moves after so many rounds is what the rows say next to nothing about.
        last = "tries" in state and state["tries"][0] + 1 >= self.rounds
        return Advance(changes, again=not (settled or last))
