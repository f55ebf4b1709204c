"""What Wardsum 0.1 showed of an evaluation, from the sums that its researcher kept."""

import math

import numpy as np

from wardsum.learning.findings import Metrics
from wardsum.learning.methods.evaluate.evaluated import Evaluated
from wardsum.learning.outcomes.histograms import area, expit
from wardsum.learning.outcomes.tally import ClassMetrics
from wardsum.learning.tensors import Floats, Tensors, under
from wardsum.study.manifest import Manifest
from wardsum.study.upgrade.first import FirstManifest


def first_evaluation(first: FirstManifest, manifest: Manifest, kept: Tensors) -> Evaluated | None:
    """From a checkpoint's latest counts of each fit: everyone's, and those of some sites apart."""
    blocks, classes = ["all", *first.members], len(manifest.task.classes)
    metrics: dict[str, Metrics] = {
        block: _metrics(np.sum([*by_fit.values()], axis=0), classes)
        for block in blocks
        if (by_fit := under(f"counts/{block}", kept))
    }
    if not metrics:
        return None
    noise = first.evaluation_noise(classes) * math.sqrt(first.evaluated_fits * len(metrics))
    everyone = metrics.pop("all")
    return Evaluated(outcome=manifest.task.outcome, everyone=everyone, sites=metrics, noise=noise)


def _metrics(counts: Floats, classes: int) -> ClassMetrics:
    """Right and wrong, the confusion matrix, and histograms that were even in log odds."""
    (right, wrong), matrix, cells = np.split(counts.clip(0), [2, 2 + classes**2])
    confusion, scored = matrix.reshape(classes, -1), classes if classes > 2 else 1
    histograms = cells.reshape(scored, 2, -1) * scored
    bins = histograms.shape[2]
    edges = expit(np.linspace(-1, 1, bins + 1) * min(8, bins / 2))
    edges[[0, -1]] = 0, 1
    recalls = [line[own] / line.sum() for own, line in enumerate(confusion) if line.any()]
    areas = [area(rest, own) for rest, own in histograms if rest.any() and own.any()]
    return ClassMetrics(
        rows=right + wrong,
        accuracy=right / (right + wrong) if right + wrong else None,
        balanced_accuracy=float(np.mean(recalls)) if recalls else None,
        auc=float(np.mean(areas)) if areas else None,
        confusion=confusion.round(2).tolist(),
        class_rows=confusion.round(2).sum(axis=1).tolist(),
        histograms=histograms.round(2).tolist(),
        risks=[((edges[1:] + edges[:-1]) / 2).tolist()] * scored,
    )
