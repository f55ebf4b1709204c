"""A site's images as a public network's features. They are computed once for a study."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.datasite.release.blanks import Blank
from wardsum.datasite.release.pacing import Part
from wardsum.datasite.release.refusals import RunFailed
from wardsum.datasite.release.runs import GRAPH_PATIENCE, Runs
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import unpack
from wardsum.sandbox import Limits
from wardsum.study.code.job import WORKED
from wardsum.study.features import Features

# Every image is the same work, so a quarter of a batch shows how long all of them may take.
_MARGIN, _REHEARSED_SHARE = 1.5, 0.25


def with_features(rows: Rows, runs: Runs) -> Rows:
    task = runs.manifest.task
    if runs.blank or not (task.encoder and task.image):  # Blank rows come with made-up features.
        return rows
    features, image = Features(task), task.image
    features.weights  # noqa: B018  A missing file is the site's own fault, and no breach.
    most = runs.member.most_rows
    rehearsed = min(max(int(features.batch * _REHEARSED_SHARE), 1), most)

    def rehearsal(blank: Blank) -> Callable[[], object]:
        images = np.random.default_rng(0).uniform(-1, 1, (rehearsed, *image)).astype("f4")
        return partial(_run, features, runs, 1, images)

    def of_batch(batch: slice) -> NDArray[np.float32]:
        return features.of(rows.by_batch("x")[batch], partial(_run, features, runs, GRAPH_PATIENCE))

    part = Part("computing features", margin=_MARGIN, scale=most / rehearsed)
    work = partial(rows.computed, of_batch, work=4 * math.prod(image))
    return rows.changed(x=runs.pacer.run(part, work, rehearsal))


def _run(
    features: Features, runs: Runs, patience: float, images: NDArray[np.float32]
) -> NDArray[Any]:
    policy = runs.policy()
    limits = Limits(
        policy.run_seconds * patience,
        policy.run_memory_mb << 20,
        features.byte_limit,
        threads=1 if runs.manifest.privacy else policy.threads,
    )
    outcome = runs.sandbox.run(features.parts(images, timed=True), limits)
    if outcome.output is None:
        runs.log(f"[features] {outcome.failure}\n{outcome.log}")
        raise RunFailed(outcome.failure or "crashed")
    answer = unpack(outcome.output)
    runs.pacer.clock.count(float(answer[WORKED]))
    return answer["features"]
