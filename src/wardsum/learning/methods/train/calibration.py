"""Making a privately trained model's probabilities true to its patients.

Clipping weighs down the patients whom the model gets wrong, so DP-SGD understates rare outcomes
and overstates its certainty. One noised histogram of scores by outcome is enough to fit Platt's
correction: a slope for all classes, and an intercept for each against the rest.
"""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.limits import blocks
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total, in_cells
from wardsum.learning.tensors import Floats, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# The bins' centres, in log odds. They are narrow where most scores lie.
_CENTRES = 2 * np.sinh(np.linspace(-3.6, 3.6, 49))
_EDGES = (_CENTRES[1:] + _CENTRES[:-1]) / 2
# A search on a grid keeps processors' differences in `exp` out of the state. Slopes are positive,
# so that patients keep their order.
_SLOPES = np.arange(8, 120) ** 2 / 60**2
_INTERCEPTS = np.arange(-256, 257) / 32
# The prior's standard deviations, about leaving the model as it is.
_LOG_SLOPE_SPREAD, _INTERCEPT_SPREAD = 0.7, 1.5
# With fewer patients than this many times the noise, a correction adds more error than it removes.
_PATIENTS_FOR_NOISE = 80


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

    def reads_outputs(self) -> bool:
        return True

    def release(self) -> RowSums:
        return RowSums(len(self._scored) * 2 * len(_CENTRES), in_cells(len(self._scored)))

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        outputs = runner.outputs(rows)
        counts = np.zeros((len(self._scored), 2, len(_CENTRES)), np.int64)
        for block in blocks(len(outputs), len(self.task.classes)):
            scores, y = _log_odds(outputs[block]), rows.y[block]
            for own, place in zip(counts, self._scored, strict=True):
                cells = (y == place).astype(np.int64), np.searchsorted(_EDGES, scores[:, place])
                np.add.at(own, cells, rows.weights[block])
        return counts.ravel()

    def start(self) -> Tensors:
        return {"slope": np.ones(1), "intercepts": np.zeros(len(self._scored))}

    def absorb(self, total: Total, state: State) -> Tensors:
        if total.patients < _PATIENTS_FOR_NOISE * total.noise:
            return {}
        fitted = _platt(total.values.reshape(len(self._scored), 2, -1), total.noise)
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
        return (
            "Its probabilities were recalibrated on noised counts of the training patients, unless "
            "the noise hid those counts."
        )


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
    """The slope, then the intercepts, with the least chi-squared. It allows for the noise."""
    without, within = counts[:, 0, None], counts[:, 1, None]
    # Smoothing keeps a bin's own noise out of its weight.
    smoothed = [np.convolve(own, [0.25, 0.5, 0.25], "same") for own in counts.sum(axis=1)]
    sizes, fits = np.array(smoothed).clip(0)[:, None], []
    for slope in _SLOPES:
        risk = 1 / (1 + np.exp(-slope * _CENTRES - _INTERCEPTS[:, None]))
        surplus = within * (1 - risk) - without * risk
        variance = sizes * risk * (1 - risk) + (noise**2 + 1) * (risk**2 + (1 - risk) ** 2)
        # A bin that holds little but noise would only lend the fit patterns of chance.
        misfit = (surplus**2 / variance * (sizes > 1.5 * noise)).sum(axis=2)
        misfit += (_INTERCEPTS / _INTERCEPT_SPREAD) ** 2
        total = misfit.min(axis=1).sum() + (np.log(slope) / _LOG_SLOPE_SPREAD) ** 2
        fits.append((total, slope, *_INTERCEPTS[misfit.argmin(axis=1)]))
    return np.array(min(fits)[1:])
