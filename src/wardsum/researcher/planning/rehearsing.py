"""Trying a study's own code on mock rows, before any owner is asked."""

import ast
import json
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from wardsum.data.rows.frames import frame_to_bytes
from wardsum.data.schema.mock import mock_table
from wardsum.learning.encoding import encode_features, with_derived
from wardsum.learning.methods.chain import CLASS_WEIGHTS, as_targets, for_model
from wardsum.learning.methods.train.local import LocalTraining
from wardsum.learning.methods.train.pretraining import Pretraining
from wardsum.learning.outcomes.masks import PADDING
from wardsum.learning.tensors import Tensors, pack
from wardsum.sandbox import Limits, Sandbox
from wardsum.study.code.job import Job
from wardsum.study.code.source import Code
from wardsum.study.features import Features
from wardsum.study.manifest import Manifest
from wardsum.study.messages import Offer

OpenSandbox = Callable[[], AbstractContextManager[Sandbox]]

# Each leaves one row over, with the usual sizes of a batch.
_ROWS, _IMAGES = 129, 9
_MOST_VALUES = 1 << 24  # Fewer large scans are tried.
_LIMITS = Limits(60, 8 << 30, 1 << 20)


def code_problems(
    manifest: Manifest, weights: Tensors, offer: Offer, open_sandbox: OpenSandbox
) -> list[str]:
    """Code too slow to finish here is left to the sites' own checks."""
    if not (manifest.model and manifest.model.code and _defines_anything(manifest.model.code)):
        return []
    parts = {"weights": pack(weights), **_mock_parts(manifest, weights, offer)}
    problems, limits = [], replace(_LIMITS, threads=1 if manifest.privacy else 0)
    with open_sandbox() as sandbox:
        for job in _jobs(manifest):
            outcome = sandbox.run(parts | {"job": job.to_bytes()}, limits)
            if outcome.output is not None:
                problems += json.loads(outcome.output)
            elif outcome.failure == "crashed":
                problems.append(f"It crashes on mock rows: {outcome.log[-1000:].strip()}")
    return list(dict.fromkeys(problems))


def _defines_anything(code: Code) -> bool:
    """A ready model with the default training function needs no rehearsal."""
    nodes = (node for text in code.listing.values() for node in ast.walk(ast.parse(text)))
    return any(isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda) for node in nodes)


def _jobs(manifest: Manifest) -> Iterator[Job]:
    site = manifest.cohort[0].email
    for method in manifest.steps:
        if isinstance(method, LocalTraining):
            job = Job.of(manifest, "train", site=site, tensors=method.tensors, rounds=method.rounds)
            if isinstance(method, Pretraining):
                job = job.changed(action="pretrain", layer=method.step)
            yield job.changed(rehearsal=True, seed=manifest.seed)


def _mock_parts(manifest: Manifest, weights: Tensors, offer: Offer) -> dict[str, bytes]:
    """The study's filter is not applied, since it might pass no mock row."""
    task = manifest.task
    count = _IMAGES if task.image else _ROWS
    table = with_derived(task, mock_table(offer.columns, 3 * count))
    if task.image:
        assert manifest.model
        # BatchNorm, which has buffers, cannot learn from one row.
        fewest = 2 if any(spec.buffer for spec in manifest.model.tensors.values()) else 1
        count = min(count, max(_MOST_VALUES // math.prod(task.image), fewest))
    table = table.take(np.flatnonzero(task.outcome.known(table.frame))[:count])
    x = for_model(encode_features(task, table))
    if task.encoder:
        x = Features(task).made_up(len(x))
    elif not task.image:
        x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-6)
    class_weights = manifest.chain.start(weights)[CLASS_WEIGHTS]
    y = as_targets(task.outcome.targets(table))
    if y.ndim == 4 and y.shape[1] > 1:  # Some of a site's scans may be short, so one of these is.
        x[0, :, -1], y[0, -1] = x.min(), PADDING
    return {
        "rows": pack({"x": x, "y": y, CLASS_WEIGHTS: class_weights}),
        "frame": frame_to_bytes(table.frame[list(task.columns)]),
    }
