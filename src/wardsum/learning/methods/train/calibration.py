"""Making a privately trained model's probabilities true to its patients.

Clipping weighs down the patients whom the model gets wrong, so DP-SGD understates rare outcomes
and overstates its certainty. One noised histogram of scores by outcome is enough to fit Platt's
correction: a slope for all classes, and an intercept for each against the rest.
"""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# The bins' centres, in log odds. They are narrow where most scores lie.
_CENTRES = 2 * np.sinh(np.linspace(-3, 3, 41))
_EDGES = (_CENTRES[1:] + _CENTRES[:-1]) / 2
# The prior's standard deviations, about a slope of 1 and intercepts of 0.
_SLOPE_SPREAD, _INTERCEPT_SPREAD = 0.5, 2.0
_LEAST_SLOPE = 0.02
_ITERATIONS = 200
# Rounding to this keeps processors' differences in `exp` out of the state.
_GRID = 2.0**-10


class Calibration(Method):
    budget_share = 0.1

    kind: Literal["calibration"] = "calibration"
    name: str = "calibration"
    rounds: Literal[1] = 1

    @property
    def _scored(self) -> list[int]:
        """Of two classes, the second says it all."""
        classes = len(self.task.classes)
        return list(range(classes)) if classes > 2 else [1]

    def problems(self) -> list[str]:
        """Submitted code could let one patient sway every score; a graph cannot."""
        if self.setup.noised and self.setup.traced is not None and self.task.classes:
            return []
        return ["calibration needs noise, a traced model and an outcome with classes"]

    def describe(self) -> str:
        return "counts of training patients by outcome and by predicted score, for calibration"

    def release(self) -> RowSums:
        return RowSums(len(self._scored) * 2 * len(_CENTRES), in_cells(len(self._scored)))

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        scores = _log_odds(runner.outputs(rows))
        counts = np.zeros((len(self._scored), 2, len(_CENTRES)), np.int64)
        for own, place in zip(counts, self._scored, strict=True):
            cells = (rows.y == place).astype(np.int64), np.searchsorted(_EDGES, scores[:, place])
            np.add.at(own, cells, rows.weights)
        return counts.ravel()

    def start(self) -> Tensors:
        return {"slope": np.ones(1), "intercepts": np.zeros(len(self._scored))}

    def absorb(self, total: Total, state: State) -> Tensors:
        fitted = _platt(total.values.reshape(len(self._scored), 2, -1), total.noise)
        fitted = np.rint(fitted / _GRID) * _GRID
        return {"slope": fitted[:1], "intercepts": fitted[1:]}

    def disclose(self, state: State) -> Tensors:
        return {name: state[name] for name in self.start()}

    def outputs(self, outputs: NDArray[Any], state: State) -> NDArray[Any]:
        """Logarithms of each class's corrected chance, which a softmax then sums to 1."""
        with np.errstate(all="ignore"):
            return _corrected(_log_odds(outputs), state)

    def exported_outputs(self, outputs: Any, state: State) -> Any:
        logits = outputs.astype(float)
        others = np.where(np.eye(outputs.shape[1], dtype=bool), -np.inf, logits[:, None])
        largest = others.max(2)
        rest = largest + np.log(np.exp(others - largest[:, :, None]).sum(2))
        return _corrected(logits - rest, state)

    def sentence(self) -> str:
        return "Its probabilities were recalibrated on noised counts of the training patients."


def _corrected(log_odds: Floats, state: State) -> Floats:
    intercepts = state["intercepts"]
    intercepts = intercepts * [-1, 1] if len(intercepts) == 1 else intercepts
    return np.asarray(-np.logaddexp(0, -state["slope"] * log_odds - intercepts))


def _log_odds(outputs: NDArray[Any]) -> Floats:
    """Of each class against the rest, whatever the outputs hold."""
    logits = np.nan_to_num(outputs.astype(float)).clip(-1e30, 1e30)
    blank = np.full((len(logits), 1), -np.inf)
    before = np.logaddexp.accumulate(np.hstack([blank, logits[:, :-1]]), axis=1)
    after = np.logaddexp.accumulate(np.hstack([blank, logits[:, :0:-1]]), axis=1)[:, ::-1]
    return np.asarray(logits - np.logaddexp(before, after))


def _platt(counts: Floats, noise: float) -> Floats:
    """The slope, then the intercepts: Fisher scoring that trusts a bin as far as noise allows."""
    without, within = counts[:, 0], counts[:, 1]
    # Smoothing keeps a bin's own noise out of its weight.
    sizes = np.array([np.convolve(own, [0.25, 0.5, 0.25], "same") for own in without + within])
    sizes = np.where(sizes > 2 * noise, sizes, 0)
    design = np.zeros((*sizes.shape, 1 + len(counts)))
    design[..., 0], design[..., 1:] = _CENTRES, np.eye(len(counts))[:, None]
    prior = np.array([1.0, *[0] * len(counts)])
    precision = np.array([_SLOPE_SPREAD, *[_INTERCEPT_SPREAD] * len(counts)]) ** -2
    fitted = np.zeros_like(prior)
    for _ in range(_ITERATIONS):
        risk = 1 / (1 + np.exp(-(design @ fitted).clip(-30, 30)))
        variance = sizes * risk * (1 - risk)
        trust = variance / (variance + noise**2 * (risk**2 + (1 - risk) ** 2) + 1e-12)
        surplus = within * (1 - risk) - without * risk
        score = np.einsum("cb,cbi->i", trust * surplus, design) + precision * (prior - fitted)
        information = np.diag(precision) + np.tensordot(
            design * (trust * variance)[..., None], design, ([0, 1], [0, 1])
        )
        if fitted[0] <= _LEAST_SLOPE and np.linalg.solve(information, score)[0] < 0:
            information[0, 0] = 1e30  # The slope stays positive, so that patients keep their order.
        fitted += np.linalg.solve(information, score).clip(-1, 1) / 2
        fitted[0] = max(fitted[0], _LEAST_SLOPE)
    return fitted
