"""Before a fit: who is in it, and the scale of its terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wardsum.learning.methods.method import Rules, State
from wardsum.learning.methods.statistics.procedure import (
    WIDE,
    Advance,
    Procedure,
    Status,
    Step,
    Sum,
    Sums,
    status,
)
from wardsum.learning.methods.statistics.regression.basis import Basis
from wardsum.learning.methods.statistics.regression.design import Design, Factor, Role
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Flags, Tensors, prefixed, under

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

_PRECISION = 1e-16  # of a variance, beside the square of the mean
# Each is counted in rows and in patients.
_SETS = (
    *("used", "events", "others"),
    *("dropped", "dropped_events", "dropped_others", "repeated", "incomplete"),
)


def small_at_site(sample: Sample, least: int) -> Flags:
    """The parts of factors that too few of one site's own patients have."""
    rows, groups = sample.rows.take(sample.used), sample.design.groups()
    flags = {name: own.small(own.count(rows), least) for name, own in groups.items()}
    return sample.design.small_parts(flags)


@dataclass
class Census(Step):
    """A site that protects its cells alone also says here what the fit must leave out.

    If its own patients are too few for the fit, it says that and nothing else.
    """

    model: Model
    event: Factor | None
    rules: Rules
    accounted: Callable[["Rows"], Flags]

    def sums(self) -> dict[str, Sum]:
        design = self.model.design
        return dict.fromkeys(_SETS, Sum((2,))) | {
            "alone": Sum(),
            "refused": Sum(),
            "small": Sum((design.part_count,)),
            "repeats": Sum((self.model.width,)),
        }

    def start(self) -> Tensors:
        design = self.model.design
        return {"small": np.zeros(design.part_count), "knots": design.start_knots()}

    def measure(self, sample: Sample, state: State) -> Sums:
        counts, least = self._counts(sample), sample.rows.site_min_cell
        if not least or not sample.size:
            return counts
        small = small_at_site(sample, least) | self._screened(state)
        basis = Basis(self.model, self.rules.changed(min_cell=least))
        own = {**state, **_census(counts), "small": small * 1.0}
        own = Procedure([Scale(self.model.design), basis]).alone(sample, own)
        if status(own) != Status.DONE or self._lacks_outcomes(small):
            return {"refused": 1}
        hidden = [name for name in _SETS[3:] if counts[name][1] < least]
        return {name: count for name, count in counts.items() if name not in hidden} | {
            "alone": 1,
            "small": small,
            "repeats": own[self.model.key("roles")] == Role.REPEATS,
        }

    def absorb(self, sums: Sums, state: State) -> Advance:
        small = self._screened(state) | (sums["small"] > 0)
        if sums["refused"]:
            return Advance(failure=Status.SITE_REFUSED)
        if sums["used"][1] < max(self.rules.min_patients, self.rules.min_cell, 1):
            return Advance(failure=Status.FEW_PATIENTS)
        changes = _census(sums) | {
            "census/alone": np.array([sums["alone"]]),
            "small": small * 1.0,
            self.model.key("vetoed"): sums["repeats"] > 0,
        }
        few_events = self.event and sums["events"][1] < max(self.rules.min_cell, 1)
        lacking = few_events or self._lacks_outcomes(small)
        return Advance(changes, failure=Status.FEW_OUTCOMES if lacking else None)

    def _screened(self, state: State) -> Flags:
        return self.model.design.small_parts(under("small", state))

    def _lacks_outcomes(self, small: Flags) -> bool:
        return any(small[factor.parts].any() for factor in self.model.needed)

    def _counts(self, sample: Sample) -> dict[str, tuple[int, int]]:
        rows, used = sample.rows, sample.used
        events = self.event.values(rows.frame) == 1 if self.event else np.zeros_like(used)
        dropped = self.accounted(rows) & ~used
        repeated, incomplete = np.zeros((2, len(used)), bool)
        repeated[sample.order] = (sample.visits > 1).repeat(sample.visits)
        for factor in sample.imputed:
            incomplete[sample.order] |= np.isnan(sample.values(factor))
        sets = used, used & events, used & ~events, dropped, dropped & events, dropped & ~events
        return {
            name: (int(chosen.sum()), sample.count_patients(chosen))
            for name, chosen in zip(_SETS, (*sets, repeated, incomplete), strict=True)
        }


def _census(counts: Sums) -> Tensors:
    return prefixed("census", {name: np.array(counts[name], np.float64) for name in _SETS})


@dataclass
class Scale(Step):
    """Each term's mean and spread, from the true values, so that later sums stay in range."""

    design: Design

    def sums(self) -> dict[str, Sum]:
        shape = (len(self.design.terms),)
        return {"known": Sum(shape), "values": Sum(shape, WIDE), "squares": Sum(shape, WIDE)}

    def start(self) -> Tensors:
        width = len(self.design.terms)
        return {"centre": np.zeros(width), "scale": np.ones(width)}

    def measure(self, sample: Sample, state: State) -> Sums:
        known, values, squares = np.zeros((3, len(self.design.terms)))
        for block in sample.under(state).raw_blocks():
            missing = np.isnan(block.x)
            block.x[missing] = 0
            known += block.x.shape[1] - missing.sum(axis=1)
            values += block.x.sum(axis=1)
            squares += np.einsum("ij,ij->i", block.x, block.x)
        return {"known": known, "values": values, "squares": squares}

    def absorb(self, sums: Sums, state: State) -> Advance:
        centre, second = (sums[name] / sums["known"].clip(1) for name in ("values", "squares"))
        scale = np.sqrt(np.maximum(second - centre * centre, _PRECISION * second))
        centre[0], scale[0] = 0, 1
        return Advance({"centre": centre, "scale": np.where(scale > 0, scale, 1)})
