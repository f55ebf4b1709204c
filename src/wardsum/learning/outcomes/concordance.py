"""Harrell's concordance over all sites' patients, from counts by time and by score.

Of two patients, the first to have the event should have the higher score. Most pairs lie at two
sites, so they are compared by bins.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Metrics
from wardsum.learning.methods.wide_sums import DIGITS, from_digits, to_digits
from wardsum.learning.outcomes.scorer import Scorer, enough, three_digits
from wardsum.learning.outcomes.tally import added
from wardsum.learning.tensors import Floats, Integers

# With noise, the events must be this many times the noise on their number.
_NOISE_MARGIN = 2


class SurvivalMetrics(Metrics):
    titles = {"concordance": "Concordance"}

    kind: Literal["time-to-event"] = "time-to-event"
    concordance: float | None = None


@dataclass(frozen=True)
class _Binned(Scorer):
    """Rows by whether they had the event, by time as a share of `longest`, and by score."""

    times: ClassVar[Floats]
    scores: ClassVar[Floats]

    longest: float

    @property
    def _shape(self) -> tuple[int, int, int]:
        return 2, len(self.times) + 1, len(self.scores) + 1

    def _cells(self, outputs: NDArray[Any], y: NDArray[Any]) -> Integers:
        time = np.searchsorted(self.times, y[:, 0] / self.longest)
        score = np.searchsorted(self.scores, np.nan_to_num(outputs[:, 0]))
        return np.asarray(np.ravel_multi_index((y[:, 1] > 0, time, score), self._shape))

    def _table(self, sums: NDArray[Any]) -> Floats:
        return sums[: math.prod(self._shape)].reshape(self._shape).astype(np.float64)


@dataclass(frozen=True)
class Concordance(_Binned):
    """Each site also compares its own pairs exactly and by bins, which shows what bins cost."""

    times = (np.arange(1, 32) / 32) ** 3
    scores = 0.3 * np.sinh(np.linspace(-5.3, 5.3, 63))

    @property
    def size(self) -> int:
        return math.prod(self._shape) + 4 * DIGITS

    def sensitivity(self, norm: int) -> float:
        return math.inf

    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        cells, size = self._cells(outputs, y), math.prod(self._shape)
        binned = _binned_pairs(self._table(np.bincount(cells, minlength=size)))
        exact = _exact_pairs(y[:, 0], y[:, 1] > 0, np.nan_to_num(outputs[:, 0]))
        return np.append(added(cells, weights, size), to_digits(np.array([*exact, *binned])))

    def metrics(self, sums: Floats) -> SurvivalMetrics:
        table, own = self._table(sums), from_digits(sums[-4 * DIGITS :])
        pairs = _binned_pairs(table), own[:2], own[2:]
        everyone, exact, binned = (right / count if count else None for right, count in pairs)
        found = exact if everyone is None else everyone
        if found is not None and exact is not None and binned is not None:
            found = min(max(found + exact - binned, 0), 1)
        return SurvivalMetrics(rows=table.sum(), sums=tuple(sums.tolist()), concordance=found)

    def disclose(self, sums: Floats, patients: Floats, least: int) -> SurvivalMetrics:
        """It rests on those who had the event, and on those whose score is not the usual one."""
        whole, table = self.metrics(sums), self._table(patients)
        by_score = table.sum(axis=(0, 1))
        shown = enough(np.array([table[1].sum(), by_score.sum() - by_score.max()]), least).all()
        concordance = three_digits(whole.concordance) if shown else None
        return SurvivalMetrics(rows=whole.rows, concordance=concordance)


@dataclass(frozen=True)
class RoughConcordance(_Binned):
    """For noise, which every further cell adds to. Ties of score offset the loss of close times."""

    times = (np.arange(1, 8) / 8) ** 2
    scores = np.array([-2.6, -1.5, -0.8, -0.35, 0, 0.35, 0.8, 1.5, 2.6])

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    def sensitivity(self, norm: int) -> float:
        return 1

    def count(self, outputs: NDArray[Any], y: NDArray[Any], weights: Integers) -> Integers:
        return added(self._cells(outputs, y), weights, self.size)

    def metrics(self, sums: Floats) -> SurvivalMetrics:
        return self.estimate(sums, 0)

    def estimate(self, sums: Floats, noise: float) -> SurvivalMetrics:
        """The two cells of a pair have independent noise, so their product is unbiased."""
        table = self._table(sums)
        right, count = _binned_pairs(table)
        shown = count > 0 and table[1].sum() > _NOISE_MARGIN * noise * math.sqrt(table[1].size)
        concordance = min(max(right / count, 0), 1) if shown else None
        return SurvivalMetrics(rows=max(table.sum(), 0), concordance=concordance)


def _binned_pairs(table: Floats) -> tuple[float, float]:
    """The pairs in the right order, a tie of scores as half, and all pairs in two bins of time."""
    everyone = table.sum(axis=0)
    later = everyone.sum(axis=0) - everyone.cumsum(axis=0)
    lower = later.cumsum(axis=1) - later / 2
    return float((table[1] * lower).sum()), float((table[1].sum(axis=1) * later.sum(axis=1)).sum())


def _exact_pairs(times: Floats, events: NDArray[np.bool_], scores: Floats) -> tuple[float, float]:
    """The same for single rows. Each pair counts at the highest bit in which their turns differ."""
    turns = 2 * np.unique(times, return_inverse=True)[1] + ~events
    ranks, room = np.unique(scores, return_inverse=True)[1], len(scores)
    right = count = 0.0
    for bit in range(int(turns.max(initial=0)).bit_length()):
        group, is_later = (turns >> bit + 1) * room, (turns >> bit & 1) == 1
        later, first = np.sort((group + ranks)[is_later]), events & ~is_later
        bounds = group[first] + np.stack([0 * ranks, ranks, ranks + 1, 0 * ranks + room])[:, first]
        start, below, tied, end = np.searchsorted(later, bounds).sum(axis=1)
        right, count = right + (below + tied) / 2 - start, count + end - start
    return right, count
