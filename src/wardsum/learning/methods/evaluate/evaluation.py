"""Judging the model on held-out patients, with the outcome's own scorer."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, SerializeAsAny

from wardsum.learning.findings import Findings, Metrics, Plot, TextTable
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import EXACT_UNIT, RowSums, Total, Update
from wardsum.learning.outcomes.outcome import FINE_BINS, Scorer
from wardsum.learning.outcomes.registry import AnyOutcome
from wardsum.learning.tensors import Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class Evaluated(Findings):
    outcome: AnyOutcome
    everyone: SerializeAsAny[Metrics]
    sites: dict[str, SerializeAsAny[Metrics]]
    noise: float  # the standard deviation on each count

    def metrics(self) -> Metrics:
        return self.everyone

    def site_metrics(self) -> dict[str, Metrics]:
        return self.sites

    def tables(self) -> list[TextTable]:
        return self.outcome.tables({"All sites": self.everyone, **self.sites}, self.noise)

    def plots(self) -> dict[str, Plot]:
        return self.outcome.plots(self.everyone, self.noise)


class Evaluation(Method):
    """Its state has the latest sums of each fit: everyone's, then those of each site apart."""

    reads = "held-out"

    kind: Literal["evaluation"] = "evaluation"
    name: str = "evaluate"
    bins: int = Field(default=128, ge=2, le=256)
    by_site: bool = False

    @property
    def _scorer(self) -> Scorer:
        return self.task.outcome.scorer(self.bins)

    @property
    def _by_shard(self) -> bool:
        """Submitted code could let one patient sway every prediction; a graph cannot."""
        return self.setup.noised and self.setup.traced is None

    def problems(self) -> list[str]:
        has_model = self.setup.has_code or self.setup.traced is not None
        if not has_model:
            return ["there is no model to evaluate"]
        blocks = self.setup.evaluated_fits * (1 + len(self.setup.sites) if self.by_site else 1)
        return too_large("The evaluation", blocks * self._scorer.size, "Leave out site_figures.")

    def describe(self) -> str:
        return "counts of held-out patients by outcome and by predicted score"

    def release(self) -> RowSums | Update:
        if self._by_shard:
            return Update({"sums": (self._scorer.size,)}, by_site=self.by_site)
        return RowSums(self._scorer.size, self._scorer.sensitivity, by_site=self.by_site)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> NDArray[Any]:
        outputs, each_row = runner.outputs(rows), np.full(len(rows), EXACT_UNIT)
        fine = self.task.outcome.scorer(FINE_BINS)
        runner.show_owner(fine.count(outputs, rows.y, each_row) / EXACT_UNIT)
        if self._by_shard:
            return self._scorer.count(outputs, rows.y, each_row) / EXACT_UNIT
        return self._scorer.count(outputs, rows.y, rows.weights)

    def start(self) -> Tensors:
        blocks = 1 + len(self.setup.sites) if self.by_site else 1
        return {
            "sums": np.zeros((self.setup.evaluated_fits, blocks, self._scorer.size)),
            "shown": np.zeros(blocks),
            "noise": np.zeros(1),
        }

    def absorb(self, total: Total, state: State) -> Tensors:
        sums, shown = state["sums"].copy(), state["shown"].copy()
        sums[total.fit, 0], shown[0] = total.values * total.shards, 1
        for site, own in total.by_site.items():
            block = 1 + self.setup.sites.index(site)
            sums[total.fit, block], shown[block] = own * total.shards, 1
        summed = (total.fit + 1) * (len(total.by_site) + 1)
        noise = total.noise * total.shards * summed**0.5
        return {"sums": sums, "shown": shown, "noise": np.array([noise])}

    def disclose(self, state: State) -> Tensors:
        return {name: state[name] for name in self.start()}

    def result(self, state: State) -> Evaluated | None:
        if not state["shown"][0]:
            return None
        everyone, *blocks = state["sums"].sum(axis=0)
        apart = zip(self.setup.sites, blocks, state["shown"][1:], strict=False)
        return Evaluated(
            outcome=self.task.outcome,
            everyone=self._scorer.metrics(everyone),
            sites={site: self._scorer.metrics(own) for site, own, shown in apart if shown},
            noise=state["noise"][0],
        )

    def sentence(self) -> str:
        return (
            "Figures derive from summed counts, with scores in fixed bins. Intervals are 95% "
            "credible intervals under a Jeffreys prior; they include any noise, and treat rows as "
            "independent."
        )
