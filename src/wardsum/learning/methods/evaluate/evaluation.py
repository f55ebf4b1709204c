"""Judging the model on held-out patients, with the outcome's own scorer."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.data.schema import listed
from wardsum.learning.findings import Metrics, listed_figures
from wardsum.learning.methods.evaluate.counting import BINS, Counting, judged
from wardsum.learning.methods.evaluate.evaluated import Evaluated
from wardsum.learning.methods.evaluate.figures import headline_only, line_of
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import EXACT_UNIT, RowSums, Total, Update
from wardsum.learning.methods.statistics.columns import Grouping
from wardsum.learning.outcomes.dice import MaskMetrics
from wardsum.learning.outcomes.outcome import FINE_BINS, Scorer
from wardsum.learning.tensors import Flags, Floats, Tensors
from wardsum.record import Positive

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

# A subgroup is shown if its estimated size is this many times the noise on a sum.
_NOISE_MARGIN = 8


class Extent(IntEnum):
    """How much the public state holds."""

    NOTHING = 0
    POINT = 1  # of the learning curve
    AVERAGES = 2  # of the figures of sites that protect their small cells alone, and the rest's
    WHOLE = 3


class Evaluation(Method):
    """The sums of each round are pooled over the folds, and no single fold's figures leave.

    Its public state has a line of figures for everyone, each subgroup and each site, and the
    scorer's details for everyone.
    """

    reads = "held-out"
    protects_one_site = True
    unknown: ClassVar[str] = "an unknown outcome"  # why a patient who passes the filter is left out

    kind: Literal["evaluation"] = "evaluation"
    name: str = "evaluate"
    bins: int = Field(default=BINS, ge=2, le=256)
    by_site: bool = False
    subgroups: tuple[str, ...] = Field(default=(), max_length=10)
    # With noise and no graph: the patients that a shard holds at most, and the noise's norm.
    shard_patients: Positive = 1
    norm: Literal[1, 2] = 2

    @cached_property
    def _scorer(self) -> Scorer:
        outcome = self.task.outcome
        return (outcome.noised_scorer if self.setup.noised else outcome.scorer)(self.bins)

    @cached_property
    def _groupings(self) -> list[Grouping]:
        return [Grouping.of(self.task, name, self.task.definitions) for name in self.subgroups]

    @cached_property
    def _labels(self) -> list[str]:
        return [label for grouping in self._groupings for label in grouping.labels]

    @cached_property
    def _counting(self) -> Counting:
        levels = tuple(len(grouping.labels) for grouping in self._groupings)
        return Counting.of(self.setup, self.bins, levels)

    @property
    def _sites(self) -> tuple[str, ...]:
        return self.setup.sites if self.by_site else ()

    @property
    def _by_shard(self) -> bool:
        """Submitted code could let one patient sway every prediction; a graph cannot."""
        return self.setup.noised and self.setup.has_code and self.setup.traced is None

    def _lacks_a_model(self) -> bool:
        return not (self.setup.has_code or self.setup.built_in) and self.setup.traced is None

    def problems(self) -> list[str]:
        if self._lacks_a_model():
            return ["there is no model to evaluate"]
        if any(grouping.by_outcome for grouping in self._groupings):
            return ["the outcome makes no subgroups, since each would hold one class"]
        kept = self.rounds if self.setup.evaluated_fits > 1 else 1
        size = (kept + len(self._sites)) * self.release().size
        return too_large("The evaluation", size, "Leave out site_figures or some subgroups.")

    def describe(self) -> str:
        columns = ", ".join(own.column.name for own in self._groupings if own.column)
        parts = f", overall and by {columns}" if columns else ""
        figures = self.task.outcome.describe_figures(self.setup.rules.min_cell, self.setup.noised)
        if self.setup.noised:
            return f"{figures}{parts}"
        curve = ", and rounded headline figures as training goes on" if self.rounds > 1 else ""
        return f"how well the model does on held-out patients{parts}: {figures}{curve}"

    def warnings(self) -> list[str]:
        if self.task.outcome.kind == "mask":
            return [
                "The study's code gives the masks, so it sways each held-out patient's part in the "
                "mean Dice. Someone who knows the other patients' parts can work out the last."
            ]
        return [
            "The study's code gives the scores, so it chooses which held-out patients share a "
            "group. Someone who knows the outcomes of the rest of a group can work out the last."
        ]

    def working_bytes(self) -> int:
        return super().working_bytes() + 12 * len(self._labels)

    def release(self) -> RowSums | Update:
        if not self.setup.noised:
            return RowSums(self._counting.size, by_site=self.by_site)
        size = (1 + len(self._labels)) * self._scorer.size
        if self._by_shard:
            clip = self.shard_patients * self._sensitivity(self.norm)
            return Update({"sums": (size,)}, clip, self.by_site)
        return RowSums(size, self._sensitivity, by_site=self.by_site)

    def _sensitivity(self, norm: int) -> float:
        return self._scorer.sensitivity(norm) * math.pow(1 + len(self.subgroups), 1 / norm)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> NDArray[Any]:
        outputs, rows = judged(self.task.outcome, self._outputs(rows, runner), rows)
        fine, each_row = self.task.outcome.scorer(FINE_BINS), np.full(len(rows), EXACT_UNIT)
        runner.show_owner(fine.count(outputs, rows.y, each_row) / EXACT_UNIT)
        members = self._members(rows)
        if not self.setup.noised:
            return self._counting.count(outputs, rows, members)
        numbers, sizes = rows.by_patient
        weights = EXACT_UNIT // sizes[numbers] if self._by_shard else rows.weights
        each = (self._scorer.count(outputs[c], rows.y[c], weights[c]) for c in members)
        sums = np.concatenate([self._scorer.count(outputs, rows.y, weights), *each])
        if not self._by_shard:
            return sums
        # A crowded shard is scaled by its size. The gate's clip would depend on how it scored.
        return sums / EXACT_UNIT / max(len(sizes) / self.shard_patients, 1)

    def _outputs(self, rows: "Rows", runner: Runner) -> NDArray[Any]:
        return runner.outputs(rows)

    def _members(self, rows: "Rows") -> Flags:
        lines = [own.places(rows) == np.arange(len(own.labels))[:, None] for own in self._groupings]
        return np.vstack([np.zeros((0, len(rows)), bool), *lines])

    def start(self) -> Tensors:
        figures, details = len(self.task.outcome.metrics_type.all_titles()), self._scorer.details
        return {
            "extent": np.zeros(1, np.int64),
            "figures": np.full((1 + len(self._labels) + len(self._sites), 1 + figures), np.nan),
            "rough": np.zeros(figures, bool),
            "noise": np.zeros(1),
            "flow": np.full(4, np.nan),
            "has_details": np.zeros(len(details), bool),
            **{f"details/{name}": np.full(shape, np.nan) for name, shape in details.items()},
        }

    def absorb(self, total: Total, state: State) -> Tensors:
        """Only working notes change."""
        done = int(state.get("done", 0))
        slot = done % self.rounds if self.setup.evaluated_fits > 1 else 0
        summed = len(total.by_site) + (len(total.by_site) < len(self.setup.sites))
        added = {
            f"sums/{slot}": total.values * total.shards,
            f"variances/{slot}": (total.noise * total.shards) ** 2 * np.array([summed, 1]),
        }
        if (done + 1) % self.rounds == 0:
            added |= {f"sites/{site}": own * total.shards for site, own in total.by_site.items()}
        pooled = {name: own + (state[name] if total.fit else 0) for name, own in added.items()}
        return pooled | {"done": np.array(done + 1), "slot": np.array(slot)}

    def disclose(self, state: State) -> Tensors:
        remaining = self.setup.evaluated_fits * self.rounds - int(state.get("done", 0))
        if remaining >= self.rounds:
            return {}
        sums, slot = state[f"sums/{state['slot']}"], state["slot"]
        noise, site_noise = np.sqrt(state[f"variances/{slot}"])
        shown = self.start() | {"noise": np.array([noise])}
        if not (everyone := self._everyone(sums, noise)):
            return {}
        lines = shown["figures"]
        lines[0] = line_of(everyone)
        if remaining and not self.setup.noised:
            lines[0] = headline_only(lines[0], len(everyone.titles), self.setup.rules.min_cell)
        if remaining:
            return shown | {"extent": np.array([Extent.POINT])}
        if not self.setup.noised and self._counting.has_lone_sites(sums):
            return shown | {"extent": np.array([Extent.AVERAGES])}
        apart = {site: state[f"sites/{site}"] for site in self._sites if f"sites/{site}" in state}
        lines[1 : 1 + len(self._labels)] = self._subgroup_lines(sums, noise)
        for site, line in zip(apart, self._site_lines(apart, sums, site_noise), strict=True):
            lines[1 + len(self._labels) + self._sites.index(site)] = line
        if not self.setup.noised:
            shown["flow"] = self._counting.flow(sums, self.setup.evaluated_fits)
        details = {name: getattr(everyone, name) for name in self._scorer.details}
        return shown | {
            "extent": np.array([Extent.WHOLE]),
            "rough": np.array([name in everyone.rough for name in everyone.all_titles()]),
            "has_details": np.array([bool(own) for own in details.values()], bool),
            **{f"details/{name}": np.array(own, float) for name, own in details.items() if own},
        }

    def _everyone(self, sums: Floats, noise: float) -> Metrics | None:
        if self.setup.noised:
            return self._scorer.estimate(sums[: self._scorer.size], noise)
        return self._counting.everyone(sums)

    def _subgroup_lines(self, sums: Floats, noise: float) -> Floats:
        if not self.setup.noised:
            return self._counting.subgroups(sums)
        blocks = sums.reshape(-1, self._scorer.size)
        lines = np.array([line_of(self._scorer.estimate(own, noise)) for own in blocks])[1:]
        return np.where(lines[:, :1] > _NOISE_MARGIN * noise, lines, np.nan)

    def _site_lines(self, apart: Tensors, sums: Floats, noise: float) -> list[Floats]:
        if self.setup.noised or not apart:
            size = self._scorer.size
            return [line_of(self._scorer.estimate(own[:size], noise)) for own in apart.values()]
        blocks, others = np.array([*apart.values()]), len(self._sites) - len(apart)
        return list(self._counting.sites(blocks, sums - blocks.sum(axis=0), others))

    def result(self, state: State) -> Evaluated | None:
        if not (extent := Extent(int(state["extent"][0]))):
            return None
        kind = self.task.outcome.metrics_type
        names = list(kind.all_titles())

        def read(line: Floats, **fields: Any) -> Metrics:
            figures = dict(zip(names, listed_figures(line[1:]), strict=True))
            return kind(rows=line[0], **figures, **fields)

        def shown(labels: Sequence[str], lines: Floats) -> dict[str, Metrics]:
            pairs = zip(labels, lines, strict=True)
            return {label: read(line) for label, line in pairs if not np.isnan(line[0])}

        first, subgroups, sites = np.split(state["figures"], [1, 1 + len(self._labels)])
        held = compress(self._scorer.details, state["has_details"])
        details = {name: listed_figures(state[f"details/{name}"]) for name in held}
        found = Evaluated(
            outcome=self.task.outcome,
            everyone=read(first[0], rough=tuple(compress(names, state["rough"])), **details),
            subgroups=shown(self._labels, subgroups),
            sites=shown(self._sites, sites),
            noise=state["noise"][0],
            patients=self._flow(state["flow"]),
        )
        return found.changed(notes=tuple(self._notes(found, extent)))

    def _flow(self, counts: Floats) -> dict[str, str]:
        if np.isnan(counts).all():
            return {}
        few = f"< {self.setup.rules.min_cell}"
        filtered, unknown, included, scored = (few if np.isnan(n) else f"{n:,.0f}" for n in counts)
        return {
            **({"Excluded by the row filter": filtered} if self.task.where else {}),
            f"Excluded for {self.unknown}": unknown,
            "Included": included,
            "Evaluated": scored,
        }

    def _notes(self, found: Evaluated, extent: Extent) -> Iterator[str]:
        least = self.setup.rules.min_cell
        if extent == Extent.AVERAGES:
            yield (
                "A site protects its small cells alone, so it gave only figures that it could show "
                "by itself. Each figure is a mean over sites, weighted by held-out rows, and there "
                "are no curves, subgroups or figures for single sites."
            )
        if extent != Extent.WHOLE:
            return
        if found.everyone.rough:
            yield (
                f"A cell of the evaluation holds fewer than {least} patients, or none. It is "
                "withheld, with the cells that would give it back, and a figure that would give it "
                "back is rounded (≈) or left out."
            )
        if isinstance(found.everyone, MaskMetrics) and found.everyone.dice is None:
            few = "too few for the noise" if found.noise else f"fewer than {least}"
            yield f"There is no mean Dice, since the held-out patients with some level are {few}."
        if missing := [name for name in self._labels if name not in found.subgroups]:
            reason = (
                "The noise would swamp them."
                if found.noise
                else "They, or what subtraction would leave, hold few patients or none. If too few "
                "even together, they count with their column's largest subgroup."
            )
            yield f"There are no figures for {listed(missing, 20)}. {reason}"
        if self.by_site and len(found.sites) < len(self._sites):
            yield (
                "A site's own figures are shown only if its owner agrees, and both it and the "
                "remaining sites hold enough patients."
            )

    def sentence(self) -> str:
        return self.task.outcome.describe_estimates(self.setup.noised)
