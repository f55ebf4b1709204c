"""The global model and what goes with it, and how each kind of sum changes them."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.data.task import Task, input_width
from wardsum.learning.metrics import Metrics
from wardsum.learning.server import fed_adam
from wardsum.study.layout import Layout
from wardsum.study.manifest import Manifest, Member
from wardsum.study.messages import Call, call_tensors
from wardsum.study.settings import FedAdam
from wardsum.study.tensors import Tensors, prefixed, under

Floats = NDArray[np.float64]

# A measurement's standard deviation is taken to be this much of half its declared range.
_USUAL_SPREAD = 0.35


class State:
    def __init__(self, manifest: Manifest, tensors: Tensors) -> None:
        self._manifest, self.tensors = manifest, tensors

    @classmethod
    def starting(cls, manifest: Manifest, weights: Tensors) -> Self:
        specs = call_tensors(manifest)
        tensors = prefixed("model", weights) | {
            "centre": np.zeros(specs["centre"].shape, np.float32),
            "scale": np.ones(specs["scale"].shape, np.float32),
            "class_weights": np.ones(specs["class_weights"].shape, np.float32),
        }
        if isinstance(manifest.class_weights, tuple):
            tensors["class_weights"] = np.array(manifest.class_weights, np.float32)
        return cls(manifest, tensors | (prefixed("start", tensors) if manifest.fits[1:] else {}))

    def inputs(self) -> Tensors:
        return {name: self.tensors[name] for name in call_tensors(self._manifest)}

    def start_again(self) -> None:
        """Each fit starts from the same weights."""
        kept = {k: v for k, v in self.tensors.items() if k.startswith(("start/", "counts/"))}
        self.tensors = kept | under("start", kept)

    def counts(self) -> Floats | None:
        """The last evaluation of each fit, added up."""
        counts = list(under("counts", self.tensors).values())
        return np.sum(counts, axis=0) if counts else None

    def metrics(self) -> Metrics | None:
        counts, stage = self.counts(), self._manifest.stages[-1]
        return None if counts is None else Layout(self._manifest, stage).tally.metrics(counts)

    def absorb(
        self, total: NDArray[np.int64], layout: Layout, call: Call, members: list[Member]
    ) -> dict[str, Any]:
        """Take in a cohort's sum. For an evaluation, return its figures."""
        if layout.stage.kind == "evaluate":
            counts = self.tensors[f"counts/{call.release.fit}"] = total * layout.step_size
            metrics = layout.tally.metrics(counts)
            return metrics.model_dump(include={"accuracy", "balanced_accuracy", "auc"})
        if layout.stage.kind == "statistics":
            self._scale(total * layout.step_size, layout, call, members)
        else:
            self._move(self._mean_update(total, layout, call, members), layout)
        return {}

    def _mean_update(
        self, total: NDArray[np.int64], layout: Layout, call: Call, members: list[Member]
    ) -> Floats:
        if layout.source == "gradient":
            return layout.descent(total, members, call.release.fit)
        if layout.source == "shards":
            return total * (layout.step_size / sum(member.shards for member in members))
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
