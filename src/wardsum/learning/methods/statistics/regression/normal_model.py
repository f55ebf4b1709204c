"""A joint normal distribution of a row's terms, and what it says of those that are missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.method import State
from wardsum.learning.tensors import Floats


@dataclass(frozen=True)
class NormalModel:
    mean: Floats
    precision: Floats

    @classmethod
    def of(cls, state: State, draw: int) -> Self:
        return cls(state["imputation/mean"][draw], state["imputation/precision"][draw])

    def moments(self, values: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """The weighted sums of the rows and of their products, as it expects them."""
        filled, products = values.copy(), np.zeros_like(self.precision)
        for rows, gaps, means, covariances in self._conditionals(values):
            filled[rows[:, None], gaps] = means
            cells = gaps[:, :, None] * len(self.mean) + gaps[:, None, :]
            spread = covariances * weights[rows, None, None]
            products += np.bincount(cells.ravel(), spread.ravel(), products.size).reshape(
                products.shape
            )
        return weights @ filled, products + (filled.T * weights) @ filled

    def drawn(self, values: Floats, random: np.random.Generator) -> Floats:
        filled = values.copy()
        for rows, gaps, means, covariances in self._conditionals(values):
            noise = random.standard_normal((*gaps.shape, 1))
            filled[rows[:, None], gaps] = means + (np.linalg.cholesky(covariances) @ noise)[..., 0]
        return filled

    def _conditionals(self, values: Floats) -> Iterator[tuple[NDArray[Any], ...]]:
        """For the rows with equally many gaps: where those are, their means and covariances."""
        missing = np.isnan(values)
        pulls, counts = np.where(missing, 0, values - self.mean) @ self.precision, missing.sum(1)
        for count in np.unique(counts[counts > 0]):
            rows = np.flatnonzero(counts == count)
            gaps = np.nonzero(missing[rows])[1].reshape(-1, count)
            covariances = np.linalg.inv(self.precision[gaps[:, :, None], gaps[:, None, :]])
            shifts = covariances @ pulls[rows[:, None], gaps, None]
            yield rows, gaps, self.mean[gaps] - shifts[..., 0], covariances
