"""The global model and what goes with it, and how each kind of sum changes them."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.metrics import Metrics
from wardsum.learning.server import fed_adam
from wardsum.learning.task import Task, input_width
from wardsum.study.layout import Layout
from wardsum.study.manifest import Manifest, Member
from wardsum.study.messages import Acceptance, Call, call_tensors, sharing_figures, starting_inputs
from wardsum.study.settings import FedAdam
from wardsum.study.summations import summations
from wardsum.study.tensors import Tensors, prefixed, under

Floats = NDArray[np.float64]

# A measurement's standard deviation is taken to be this much of half its declared range.
_USUAL_SPREAD = 0.35


class State:
    def __init__(self, manifest: Manifest, tensors: Tensors) -> None:
        self._manifest, self.tensors = manifest, tensors

    @classmethod
    def starting(cls, manifest: Manifest, weights: Tensors) -> Self:
        tensors = starting_inputs(manifest, weights)
        return cls(manifest, tensors | (prefixed("start", tensors) if manifest.fits[1:] else {}))

    def inputs(self) -> Tensors:
        return {name: self.tensors[name] for name in call_tensors(self._manifest)}

    def start_again(self) -> None:
        """Each fit starts from the same weights."""
        kept = {k: v for k, v in self.tensors.items() if k.startswith(("start/", "counts/"))}
        self.tensors = kept | under("start", kept)

    def metrics(self, site: str = "all") -> Metrics | None:
        """From the last evaluation of each fit. A site has its own only if it shared them."""
        counts = list(under(f"counts/{site}", self.tensors).values())
        tally = Layout(self._manifest, self._manifest.stages[-1]).tally
        return tally.metrics(np.sum(counts, axis=0)) if counts else None

    @property
    def finished(self) -> bool:
        """Whether an analysis needs no more of its approved rounds."""
        analysis = summations(self._manifest).get("analysis")
        return analysis is not None and analysis.finished(under("analysis", self.tensors))

    def absorb(
        self, total: NDArray[np.int64], layout: Layout, call: Call, members: list[Member]
    ) -> dict[str, Any]:
        """Take in a cohort's sum. For an evaluation, return its figures."""
        kind = layout.stage.kind
        if kind == "evaluate":
            metrics = layout.tally.metrics(self._count(layout.decode(total), layout, call))
            return metrics.model_dump(include={"accuracy", "balanced_accuracy", "auc"})
        if layout.summation:
            sums, noise = layout.decode(total), layout.total_noise(members)
            parameters = layout.summation.absorb(sums, under(kind, self.tensors), noise)
            self.tensors |= prefixed(kind, {k: np.asarray(v, float) for k, v in parameters.items()})
        elif kind == "statistics":
            self._scale(layout.decode(total), layout, call, members)
        else:
            self._move(self._mean_update(total, layout, call, members), layout)
        return {}

    def _count(self, sums: Floats, layout: Layout, call: Call) -> Floats:
        common, *blocks = sums.reshape(layout.blocks, -1)
        accepted = {s.signer: Acceptance.model_validate_json(s.body) for s in call.cohort}
        sharing, sites = sharing_figures(accepted), self._manifest.members
        counts = {site: own for site, own in zip(sites, blocks, strict=False) if site in sharing}
        # A block that no site wrote in holds nothing but noise.
        written = [*counts.values(), *([common] if len(counts) < len(accepted) else [])]
        counts["all"] = np.sum(written, axis=0)
        self.tensors |= {f"counts/{site}/{call.release.fit}": own for site, own in counts.items()}
        return counts["all"]

    def _mean_update(
        self, total: NDArray[np.int64], layout: Layout, call: Call, members: list[Member]
    ) -> Floats:
        if layout.source == "gradient":
            return layout.descent(total, members, call.release.fit)
        if layout.source == "shards":
            return layout.decode(total) / sum(member.shards for member in members)
        return np.concatenate(
            [layout.fixed_point(n, call.limits).decode(total[at]) for n, at in layout.places()]
        )

    def _move(self, update: Floats, layout: Layout) -> None:
        strategy = self._manifest.strategy
        adaptive = isinstance(strategy, FedAdam) and layout.stage.kind == "train"
        for name, step in layout.unflatten(update).items():
            # Buffers, such as BatchNorm's variance, are statistics: they are only ever averaged.
            if adaptive and not self._manifest.tensors[name].buffer:
                assert isinstance(strategy, FedAdam)
                step, self.tensors[f"moments/{name}"] = fed_adam(
                    step, self.tensors.get(f"moments/{name}"), strategy.learning_rate, strategy.tau
                )
            weights = self.tensors[f"model/{name}"] + step
            self.tensors[f"model/{name}"] = np.asarray(weights, np.float32)

    def _scale(self, sums: Floats, layout: Layout, call: Call, members: list[Member]) -> None:
        manifest, moments = self._manifest, layout.moments
        if manifest.class_weights == "balanced":
            self.tensors["class_weights"] = moments.balanced_weights(sums).astype(np.float32)
        if manifest.scale:
            declared = manifest.training_share(call.release.fit) * sum(m.patients for m in members)
            centre, scale = moments.centre_and_scale(
                sums, declared, layout.total_noise(members), _usual_scale(manifest.task)
            )
            self.tensors |= {"centre": centre.astype("f4"), "scale": scale.astype("f4")}


def _usual_scale(task: Task) -> Floats:
    """Categories and short grades fill their range; measurements seldom do."""
    measured = [
        column.kind == "number" or (column.bounds and column.bounds[1] - column.bounds[0] > 10)
        for column in task.features
        for _ in range(input_width(column))
    ]
    return np.where(np.array(measured, bool), _USUAL_SPREAD, 1.0)
