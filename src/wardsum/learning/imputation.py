"""Federated imputation: medians, or a regression of each input on the others."""

import math

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.analyses.limits import blocks, refuse_if_large
from wardsum.learning.summation import Floats, Integers, Parameters, Sample

Inputs = NDArray[np.float32]

_BINS = 16
_NOISE_MARGIN = 3
_SWEEPS = 10
_VALUE_STEPS, _SLOPE_STEPS, _STEEPEST = 2**15, 2**16, 2**10
_CONSTANT = 1e-6  # a variance that the rounding of values would distort
_USUAL_CORRELATION = 0.3
_SMALLEST_EIGENVALUE = 0.02


def _within(values: Floats, limit: float = 1) -> Floats:
    return np.nan_to_num(values).clip(-limit, limit)


class Medians:
    """Each round counts an input's values in bins across the bin that held its median before.

    Two more bins take the values below and above.
    """

    rounds = 3
    reach = 1.0

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self.size = inputs * (_BINS + 2)
        refuse_if_large("Median imputation", self.size, 'Use impute="mean", or fewer features.')

    def sensitivity(self, norm: int) -> float:
        return self._inputs if norm == 1 else math.sqrt(self._inputs)

    def start(self) -> Parameters:
        low = np.full(self._inputs, -1.0)
        return {"low": low, "step": np.array([2 / _BINS]), "median": np.zeros(self._inputs)}

    def count(self, sample: Sample, parameters: Parameters) -> Integers:
        low, step = _within(parameters["low"]), _within(parameters["step"]).clip(1e-9)
        firsts = np.arange(self._inputs) * (_BINS + 2)
        total = np.zeros(self.size, np.int64)
        for rows in blocks(len(sample.x), self._inputs):
            x = sample.x[rows].astype(np.float64)
            # The upper bound belongs to the last bin.
            bins = np.floor((np.nan_to_num(x).clip(-1, 1 - 1e-9) - low) / step).clip(-1, _BINS) + 1
            weights = ~np.isnan(x) * sample.weights[rows, None]
            np.add.at(total, (firsts + bins.astype(np.int64)).ravel(), weights.ravel())
        return total

    def absorb(self, sums: Floats, parameters: Parameters, noise: float) -> Parameters:
        below = sums.reshape(self._inputs, -1).cumsum(axis=1)
        half = below[:, -1] / 2
        # Noise can put the median outside the bins; it then stays at their edge.
        found = (below >= half[:, None]).argmax(axis=1).clip(1, _BINS)
        start, end = (below[np.arange(self._inputs), found - back] for back in (1, 0))
        fraction = ((half - start) / (end - start).clip(1e-12)).clip(0, 1)
        low = parameters["low"] + (found - 1) * parameters["step"]
        seen = 2 * half > _NOISE_MARGIN * noise * math.sqrt(_BINS + 2)
        median = np.where(seen, low + fraction * parameters["step"], parameters["median"])
        # An input that noise hid in one round is searched for around its last estimate.
        low = np.where(seen, low, median - parameters["step"] / 2)
        return {"low": low, "step": parameters["step"] / _BINS, "median": median}

    def finished(self, parameters: Parameters) -> bool:
        return bool(parameters["step"][0] < 2 / _BINS**self.rounds)

    def fill(self, x: Inputs, parameters: Parameters) -> Inputs:
        return np.where(np.isnan(x), _within(parameters["median"]).astype(np.float32), x)


class Regression:
    """Linear chained equations, all fitted from the moments of each pair of inputs.

    Sites release the upper triangle of VᵀV, where a row of V is its values (0 if missing) and
    then which of them are known.
    """

    rounds = 1
    reach = 1.0

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self.size = inputs * (2 * inputs + 1)
        refuse_if_large("Model imputation", self.size, 'Use impute="median", or fewer features.')

    def sensitivity(self, norm: int) -> float:
        return self.size if norm == 1 else math.sqrt(self.size)

    def start(self) -> Parameters:
        slopes = np.zeros((self._inputs, self._inputs))
        return {"mean": np.zeros(self._inputs), "slopes": slopes, "done": np.zeros(1)}

    def count(self, sample: Sample, parameters: Parameters) -> Integers:
        width = 2 * self._inputs
        total = np.zeros((width, width), np.int64)
        for rows in blocks(len(sample.x), width):
            x = sample.x[rows].astype(np.float64)
            # Each row becomes integers up to the root of its weight. No product then exceeds the
            # weight, and a block's sums stay below 2^53, where floats are exact.
            roots = np.floor(np.sqrt(sample.weights[rows, None]))
            factors = np.rint(np.hstack([_within(x), ~np.isnan(x)]) * roots)
            total += (factors.T @ factors).astype(np.int64)
        return total[np.triu_indices(width)]

    def absorb(self, sums: Floats, parameters: Parameters, noise: float) -> Parameters:
        inputs = self._inputs
        moments = np.zeros((2 * inputs, 2 * inputs))
        upper = np.triu_indices(2 * inputs)
        moments[upper] = moments.T[upper] = sums
        rows = moments[inputs:, inputs:].clip(max(1e-9, _NOISE_MARGIN * noise))
        means = (moments[:inputs, inputs:] / rows).clip(-1, 1)  # of one input, where both are known
        covariance = moments[:inputs, :inputs] / rows - means * means.T
        error = math.sqrt(3) * noise / rows
        variance = np.maximum(covariance.diagonal(), error.diagonal()).clip(_CONSTANT, 1)
        scale = np.sqrt(np.outer(variance, variance))

        # Shrink each correlation by its uncertainty, so that few rows or much noise give the mean.
        doubt = (error / scale) ** 2 + 1 / rows
        correlation = (covariance / scale).clip(-1, 1) / (1 + doubt / _USUAL_CORRELATION**2)
        correlation *= np.outer(variance > _CONSTANT, variance > _CONSTANT)
        np.fill_diagonal(correlation, 1)
        # Pairs come from different rows and can contradict one another. The most negative
        # eigenvalue shows by how much.
        values, vectors = np.linalg.eigh(correlation)
        values = values.clip(max(_SMALLEST_EIGENVALUE, -2 * values[0]))
        precision = (vectors / values) @ vectors.T / scale
        slopes = np.eye(inputs) - precision / precision.diagonal()[:, None]
        return {"mean": means.diagonal().copy(), "slopes": slopes, "done": np.ones(1)}

    def finished(self, parameters: Parameters) -> bool:
        return bool(parameters["done"][0])

    def fill(self, x: Inputs, parameters: Parameters) -> Inputs:
        """Start from the means, then predict each missing input in turn, several times over.

        The arithmetic is on integers, and exact. In floats a row's rounding would depend on its
        place in the batch, and hostile slopes could magnify that into a trace of other patients.
        """
        mean = np.rint(_within(parameters["mean"]) * _VALUE_STEPS)
        slopes = np.rint(_within(parameters["slopes"], _STEEPEST) * _SLOPE_STEPS)
        intercepts = mean * _SLOPE_STEPS - slopes @ mean
        filled = x.copy()
        for rows in blocks(len(x), self._inputs):
            missing = np.isnan(x[rows])
            values = np.where(missing, mean, np.rint(x[rows].clip(-1, 1) * _VALUE_STEPS))
            gaps = [(i, np.flatnonzero(missing[:, i])) for i in np.flatnonzero(missing.any(axis=0))]
            for place, lacking in gaps * _SWEEPS:
                predicted = (values[lacking] @ slopes[place] + intercepts[place]) / _SLOPE_STEPS
                values[lacking, place] = np.rint(predicted).clip(-_VALUE_STEPS, _VALUE_STEPS)
            filled[rows][missing] = values[missing] / _VALUE_STEPS
        return filled
