"""What may be shown of a confusion matrix whose size and number of errors are known."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wardsum.learning.methods.statistics.suppression import hidden_cells
from wardsum.learning.outcomes.scorer import enough
from wardsum.learning.tensors import Flags, Floats, Integers

# A balanced accuracy that the withheld cells could move by more is left out.
_MOST_DOUBT = 0.025


@dataclass(frozen=True)
class Confusion:
    """True classes by predicted ones, in rows and in shares of patients."""

    rows: Floats
    patients: Floats
    least: int

    @cached_property
    def nearly_constant(self) -> bool:
        """If all but a few get one prediction, the accuracy would tell the outcomes of the few."""
        predicted = self.patients.sum(axis=0)
        return not enough(predicted.sum() - predicted.max(), self.least)

    def levelled(self) -> "Confusion":
        if not self.nearly_constant:
            return self
        usual = np.eye(len(self.rows))[self.patients.sum(axis=0).argmax()]
        rows, patients = (np.outer(own.sum(axis=1), usual) for own in (self.rows, self.patients))
        return Confusion(rows, patients, self.least)

    @cached_property
    def small_classes(self) -> Flags:
        return ~enough(self.patients.sum(axis=1), self.least)

    @cached_property
    def hidden_classes(self) -> Flags:
        """Those whose size is withheld."""
        return hidden_cells(self.patients.sum(axis=1), self.least)

    @cached_property
    def hidden_lines(self) -> Flags:
        """The classes whose hits are withheld. The accuracy would give back a single one."""
        hits, sizes = self.patients.diagonal(), self.patients.sum(axis=1)
        hidden = self.hidden_classes | ~enough(np.minimum(hits, sizes - hits), self.least)
        if hidden.sum() == 1:
            hidden[np.where(hidden, np.inf, sizes).argmin()] = True
        return hidden

    def shown(self) -> Floats:
        """NaN where withheld."""
        cells = np.where(self.hidden_lines[:, None], np.nan, self.rows)
        for line in np.flatnonzero(~self.hidden_lines):
            others = np.delete(np.arange(len(cells)), line)
            cells[line, others[hidden_cells(self.patients[line, others], self.least)]] = np.nan
        return cells

    def sizes(self) -> Floats:
        return np.where(self.hidden_classes, np.nan, self.rows.sum(axis=1))

    def accuracy(self) -> float | None:
        """Beside one large class, it would count the small ones."""
        if (~self.small_classes).sum() < 2 or not enough(self.patients.trace(), self.least):
            return None
        return float(self.rows.trace() / self.rows.sum())

    def balanced_accuracy(self) -> float | None:
        """Where cells are withheld, the middle of what the figures that are shown allow."""
        if self.hidden_classes.any():
            return None
        sizes = self.rows.sum(axis=1)
        held = sizes > 0
        worst, best = (1 - np.mean(misses[held] / sizes[held]) for misses in self._extremes)
        return float(worst + best) / 2 if best - worst <= 2 * _MOST_DOUBT else None

    def likely_positives(self) -> float | None:
        """Of two classes, how many are predicted the second, in the same way."""
        alarms, misses = np.mean(self._extremes, axis=0)
        is_near = np.ptp(self._extremes, axis=0).max() < 2 * self.least
        return float(self.rows[1].sum() - misses + alarms) if is_near else None

    @cached_property
    def _extremes(self) -> Floats:
        """Each class's misses if the small classes had all they could, and if the large had."""
        sizes, hidden = self.rows.sum(axis=1), self.hidden_lines
        misses = sizes - self.rows.diagonal()
        low, high = np.where(hidden, 0, misses), np.where(hidden, sizes, misses)
        if hidden.sum() == 2:
            self._narrow(low, high, misses, int(hidden.argmax()))
        order = np.argsort(sizes, kind="stable")
        return np.array([_filled(low, high, misses.sum(), own) for own in (order, order[::-1])])

    def _narrow(self, low: Floats, high: Floats, misses: Floats, line: int) -> None:
        """Two lines leave one unknown. A small cell puts it near an end of its range: say which."""
        fewest = max(0, misses.sum() - high.sum() + high[line])
        most = min(high[line], misses.sum() - low.sum())
        if most - fewest + 1 >= 2 * self.least:
            if misses[line] < fewest + self.least:
                high[line] = fewest + self.least - 1
            elif misses[line] > most - self.least:
                low[line] = most - self.least + 1


def _filled(low: Floats, high: Floats, total: float, order: Integers) -> Floats:
    """Counts between the bounds that add up to `total`, of which the first in `order` take most."""
    room, filled = (high - low)[order], low.copy()
    filled[order] += (total - low.sum() - (room.cumsum() - room)).clip(0, room)
    return filled
