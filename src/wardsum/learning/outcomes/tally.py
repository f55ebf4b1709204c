"""An evaluation of classes as counts, and what may be shown of them without noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics, listed_figures
from wardsum.learning.outcomes import histograms as scores
from wardsum.learning.outcomes.confusion import Confusion
from wardsum.learning.outcomes.histograms import area, expit, merged, merging
from wardsum.learning.outcomes.histograms import probabilities as probabilities
from wardsum.learning.outcomes.outcome import FINE_BINS
from wardsum.learning.outcomes.scorer import Scorer, enough, in_batches, rounded, three_digits
from wardsum.learning.tensors import Floats, Integers

# The most bins in a curve that leaves.
CURVE_BINS = 50
# Log odds further than this from the threshold share the last bin.
_REACH = 40
# A figure from fewer distinct scores than this is little more than the confusion matrix.
_FEWEST_SCORES = 4


class ClassMetrics(Metrics):
    titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC"}
    further_titles = {
        "brier": "Brier score",
        "calibration_slope": "Calibration slope",
        "calibration_intercept": "Calibration intercept",
        "mean_risk": "Mean risk",
        "observed_risk": "Observed risk",
    }

    kind: Literal["classes"] = "classes"
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    auc: float | None = None
    brier: float | None = None
    # These are for two classes, of which the second is the event.
    calibration_slope: float | None = None
    calibration_intercept: float | None = None
    mean_risk: float | None = None
    observed_risk: float | None = None

    confusion: list[list[float | None]] = []
    class_rows: list[float | None] = []
    # For each scored class, the other rows and then its own, by bin of predicted probability.
    histograms: list[list[list[float]]] = []
    risks: list[list[float]] = []  # each bin's predicted probability
    # Where the histograms are coarse: each scored class's AUC, and its standard error.
    areas: list[list[float | None]] = []
    # The standard deviation of the noise on the number right, and on a cell of the matrix.
    noises: list[float] = []

    @classmethod
    def main_figure(cls) -> str:
        return "auc"

    def loss(self) -> float | None:
        return self.brier


@dataclass(frozen=True)
class ClassScorer(Scorer):
    """Of two classes, the second is predicted where its probability is above `threshold`."""

    classes: int
    bins: int
    threshold: float = 0.5

    @property
    def scored(self) -> range:
        """Of two classes, the second says it all."""
        return range(self.classes) if self.classes > 2 else range(1, 2)

    @property
    def half(self) -> int:
        """The first bin above the threshold."""
        return self.bins // 2

    @property
    def details(self) -> Mapping[str, tuple[int, ...]]:
        return {
            "confusion": (self.classes, self.classes),
            "class_rows": (self.classes,),
            "histograms": (len(self.scored), 2, CURVE_BINS),
            "risks": (len(self.scored), CURVE_BINS),
            "areas": (len(self.scored), 2),
            "noises": (2,),
        }

    def edges_within(self, reach: float, bend: float) -> Floats:
        """In log odds, with both ends. Bins widen once they are `bend` from the threshold."""
        steps = np.arange(-self.half, self.half + 1) / self.half
        return scores.logit(self.threshold) + bend * np.sinh(steps * math.asinh(reach / bend))

    def log_odds(self, logits: NDArray[np.floating]) -> Floats:
        """A line for each scored class."""
        finite = np.nan_to_num(logits.astype(np.float64), posinf=1e30, neginf=-1e30).T
        others = (np.logaddexp.reduce(np.delete(finite, own, 0)) for own in self.scored)
        return np.array([finite[own] - rest for own, rest in zip(self.scored, others, strict=True)])

    def predicted(self, logits: NDArray[np.floating]) -> Integers:
        if self.classes > 2:
            return np.asarray(probabilities(logits).argmax(axis=1))
        return np.asarray(self.log_odds(logits)[0] > scores.logit(self.threshold), np.int64)

    def confusion(self, logits: NDArray[np.floating], y: Integers, weights: Integers) -> Integers:
        return added(y * self.classes + self.predicted(logits), weights, self.classes**2)

    def curves(self, each: list[tuple[Floats, Floats]]) -> dict[str, Any]:
        """Each scored class's histogram and risks, as fields of the metrics."""
        histograms, risks = np.zeros(self.details["histograms"]), np.zeros(self.details["risks"])
        for place, (histogram, own) in enumerate(each):
            histograms[place, :, : len(own)], risks[place, : len(own)] = histogram, own
        return {"histograms": histograms.tolist(), "risks": risks.tolist()}


@dataclass(frozen=True)
class Tally(ClassScorer):
    """The confusion matrix, and each class's histogram of scores against the rest.

    With the finest bins it also sums squared errors, risks and the scores' moments within each bin,
    which make its figures exact.
    """

    @cached_property
    def _edges(self) -> Floats:
        return self.edges_within(_REACH, 2)

    @property
    def _middles(self) -> Floats:
        return (self._edges[1:] + self._edges[:-1]) / 2

    @property
    def _cells(self) -> int:
        return len(self.scored) * 4 * self.half

    @property
    def _is_exact(self) -> bool:
        return self.bins >= FINE_BINS

    @property
    def size(self) -> int:
        moments = 2 + (2 * self._cells if self.classes == 2 else 0)
        return self.classes**2 + self._cells + (moments if self._is_exact else 0)

    def sensitivity(self, norm: int) -> float:
        return float((1 + len(self.scored) + (4 if self._is_exact else 0)) ** (1 / norm))

    @in_batches
    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        edges, bins = self._edges, 2 * self.half
        log_odds = self.log_odds(outputs).clip(edges[0], edges[-1])
        places = np.searchsorted(edges[1:-1], log_odds)
        cells = (y == np.array(self.scored)[:, None]) * bins + places
        parts = [self.confusion(outputs, y, weights), *(added(c, weights, 2 * bins) for c in cells)]
        if self._is_exact:
            risks = probabilities(outputs)
            squares = ((risks - (y[:, None] == np.arange(self.classes))) ** 2).sum(axis=1) / 2
            parts.append((np.stack([squares, risks[:, 1]]) * weights).astype(np.int64).sum(axis=1))
        if self._is_exact and self.classes == 2:
            within = (log_odds[0] - edges[places[0]]) / np.diff(edges)[places[0]]
            parts += [added(cells[0], (within**n * weights).astype(int), 2 * bins) for n in (1, 2)]
        return np.concatenate(parts)

    def _read(self, sums: Floats) -> tuple[Floats, Floats, Floats]:
        matrix, cells, moments = np.split(sums, np.cumsum([self.classes**2, self._cells]))
        return matrix.reshape(self.classes, -1), cells.reshape(len(self.scored), 2, -1), moments

    def metrics(self, sums: Floats) -> ClassMetrics:
        confusion, histograms, moments = self._read(sums)
        rows, figures = confusion.sum(), rates(confusion)
        areas = [area(rest, own) for rest, own in histograms if rest.any() and own.any()]
        if rows and self.classes == 2:
            figures |= scores.risk_figures(histograms[0], self._middles)
        if rows and self._is_exact:
            figures["brier"] = moments[0] / rows * (1 if self.classes == 2 else 2)
        if rows and self._is_exact and self.classes == 2:
            # Two points in each bin, with the mean and the spread of the scores there.
            mean, square = moments[2:].reshape(2, 2, -1) / histograms[0].clip(1e-12)
            spread = np.sqrt((square - mean**2).clip(0))
            points = [
                self._edges[:-1] + (mean + s) * np.diff(self._edges) for s in (-spread, spread)
            ]
            figures |= scores.calibration(np.tile(histograms[0] / 2, 2), np.hstack(points))
            figures["mean_risk"] = moments[1] / rows
        return ClassMetrics(
            sums=tuple(sums.tolist()),
            rows=rows,
            auc=float(np.mean(areas)) if areas else None,
            confusion=confusion.tolist(),
            class_rows=confusion.sum(axis=1).tolist(),
            histograms=histograms.tolist(),
            risks=[expit(self._middles).tolist()] * len(self.scored),
            **figures,
        )

    def disclose(self, sums: Floats, patients: Floats, least: int) -> ClassMetrics:
        (matrix, histograms, _), (held, shares, _) = self._read(sums), self._read(patients)
        confusion = Confusion(matrix, held, least).levelled()
        withheld, sizes = bool(confusion.hidden_lines.any()), matrix.sum(axis=1)
        each = [
            _Scores(self._middles, histogram, own, least, self.half if self.classes == 2 else 0)
            for histogram, own in zip(histograms, shares, strict=True)
        ]
        areas, curves = np.full((len(each), 2), np.nan), []
        for place, (own, scored) in enumerate(zip(each, self.scored, strict=True)):
            areas[place, 0], sized = own.area(), not confusion.hidden_classes[scored]
            if sized and not np.isnan(areas[place, 0]):
                areas[place, 1] = scores.area_error(areas[place, 0], *own.rows.sum(axis=1))
            curves.append(own.curve(blur=withheld) if sized else (np.zeros((2, 0)), np.zeros(0)))
        known = areas[~np.isnan(areas[:, 0]), 0]
        figures: dict[str, Any] = {
            "accuracy": confusion.accuracy(),
            "balanced_accuracy": confusion.balanced_accuracy(),
            "auc": three_digits(known.mean()) if len(known) else None,
        }
        if self.classes == 2 and not confusion.hidden_classes.any():
            figures |= each[0].figures(blur=withheld) | {"observed_risk": sizes[1] / sizes.sum()}
            if withheld and not confusion.nearly_constant:
                figures["mean_risk"] = each[0].mean_risk_with(confusion.likely_positives())
        elif not confusion.small_classes.any() and self.classes > 2:
            briers = [own.figures(blur=withheld)["brier"] for own in each]
            figures["brier"] = None if None in briers else three_digits(sum(filter(None, briers)))
        rough = [name for name in figures if withheld and name not in _EXACT_BESIDE_SMALL_CELLS]
        rough += ["accuracy"] if confusion.nearly_constant else []
        rough += ["auc"] if len(known) < len(each) else []
        return ClassMetrics(
            rows=sizes.sum(),
            rough=tuple(rough),
            confusion=listed_figures(confusion.shown()),
            class_rows=listed_figures(confusion.sizes()),
            areas=listed_figures(areas),
            **self.curves(curves),
            **figures,
        )


_EXACT_BESIDE_SMALL_CELLS = ("accuracy", "auc", "observed_risk")


class _Scores:
    """One class against the rest, in two degrees of coarseness.

    Figures come from runs of bins that each hold `least` patients, so that no score sets one
    patient apart. What is shown as a curve joins those runs until each holds `least` of the class
    and `least` of the rest.
    """

    def __init__(self, log_odds: Floats, rows: Floats, patients: Floats, least: int, cut: int):
        everyone = patients.sum(axis=0)
        starts = merging(everyone[None], least, cut)
        self.rows, self._patients = merged(rows, starts), merged(patients, starts)
        self._log_odds, self._least = log_odds[scores.medians(everyone, starts)], least
        needed = np.array([least, least, 1 + everyone.sum() / (CURVE_BINS - 2)])
        lines = np.vstack([self._patients, self._patients.sum(axis=0)])
        cut = self._cut = int(np.searchsorted(starts, cut)) if cut in starts else 0
        sides = np.hsplit(lines, [cut])
        # Where the matrix is shown, a bin across the threshold could be subtracted from it.
        if cut and all(enough(side.sum(axis=1), least).all() for side in sides):
            self._starts = np.append(merging(sides[0], needed), cut + merging(sides[1], needed))
        else:
            self._starts = merging(lines, needed)

    @property
    def _has_few_scores(self) -> bool:
        has_small_cell = not enough(self._patients, self._least).all()
        return has_small_cell and self.rows.shape[1] < _FEWEST_SCORES

    def area(self) -> float:
        """NaN where it is withheld."""
        if not (enough(self._patients.sum(axis=1), self._least) & self.rows.any(axis=1)).all():
            return math.nan
        if self._has_few_scores and len(self._starts) == 1:
            return math.nan
        rest, own = merged(self.rows, self._starts) if self._has_few_scores else self.rows
        return three_digits(float(area(rest, own))) or 0

    def curve(self, blur: bool) -> tuple[Floats, Floats]:
        """Its histogram and each bin's mean risk. Extreme risks would count the predictions."""
        if len(self._starts) == 1:
            return np.zeros((2, 0)), np.zeros(0)
        histogram = merged(self.rows, self._starts)
        sizes = histogram.sum(axis=0)
        risks = merged(self.rows.sum(axis=0) * expit(self._log_odds), self._starts) / sizes
        if blur:
            risks = np.array([*map(self._blurred, risks, sizes)])
        return histogram, np.array([three_digits(risk) for risk in risks])

    def figures(self, blur: bool) -> dict[str, float | None]:
        """Beside a withheld cell, each exact figure would be one more equation for it."""
        figures, rows = scores.risk_figures(self.rows, self._log_odds), self.rows.sum()
        if blur:
            histogram, risks = self.curve(blur=True)
            risks = risks.clip(0.25 / rows, 1 - 0.25 / rows)
            brier = None if self._has_few_scores else rounded(figures["brier"] or 0, 1 / rows)
            figures |= scores.calibration(histogram, np.log(risks / (1 - risks))) | {"brier": brier}
        return {name: three_digits(value) for name, value in figures.items()}

    def mean_risk_with(self, positives: float | None) -> float | None:
        """As if so many scored above the threshold. Risks near 0 and 1 would count how many do."""
        if positives is None or not self._cut:
            return None
        rows, sides = self.rows.sum(axis=0), np.array([0, self._cut])
        below, above = merged(rows * expit(self._log_odds), sides) / merged(rows, sides)
        return three_digits(below + (above - below) * positives / rows.sum())

    def _blurred(self, share: float, rows: float) -> float:
        return min(rounded(share, max(self._least - 1, 1) / rows), 1)


def rates(confusion: Floats) -> dict[str, Any]:
    if not (rows := confusion.sum()):
        return {}
    sizes = confusion.sum(axis=1)
    return {
        "accuracy": confusion.trace() / rows,
        "balanced_accuracy": np.mean(confusion.diagonal()[sizes > 0] / sizes[sizes > 0]),
        "observed_risk": sizes[1] / rows if len(sizes) == 2 else None,
    }


def added(cells: Integers, weights: Integers, size: int) -> Integers:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, cells, weights)
    return sums
