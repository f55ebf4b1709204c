"""A manifest of format 1 in today's terms, for showing and predicting. It is never run."""

import base64
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from wardsum.learning.task import Task
from wardsum.study.manifest import Manifest
from wardsum.study.terms import Terms
from wardsum.study.upgrade.first import FirstManifest, FirstStage

Fields = dict[str, Any]

# Format 1 pinned only the starting weights that came from a file.
_UNPINNED = base64.b64encode(bytes(32)).decode()
_REGRESSIONS = "logistic-regression", "survival"
_IMPUTERS = {"median": "medians", "model": "chained-equations"}


def converted_manifest(first: FirstManifest) -> Manifest:
    methods = [(stage, method) for stage in first.stages for method in _methods(first, stage)]
    outcome = first.task.get("outcome")
    fields = {
        **first.model_dump(include={*Terms.model_fields, "researcher_key", "seed"}),
        "task": first.task
        | {"outcome": isinstance(outcome, dict) and outcome | {"kind": "classes"}},
        "attendance": first.model_dump(include={"min_sites", "sites_per_round", "patience"}),
        "split": _split(first),
        "methods": [method for _, method in methods],
        "carriage": _carriage(first),
    }
    if first.privacy:
        fields["privacy"] = {
            **first.privacy.model_dump(include={"mechanism", "sharing", "delta", "shard_seconds"}),
            "noise": {m["name"]: s.model_dump(include={"multiplier", "unit"}) for s, m in methods},
        }
    if not first.analysis:
        fields["model"] = _model(first, Task.model_validate_json(to_json(fields["task"])))
    return Manifest.model_validate_json(to_json(fields))


def _model(first: FirstManifest, task: Task) -> Fields:
    return {
        **first.model_dump(include={"code", "graph", "tensors"}),
        "outputs": first.forest.features if first.forest else len(task.classes),
        "starting_digest": first.starting_digest or _UNPINNED,
        "class_weights": first.class_weights if isinstance(first.class_weights, tuple) else (),
    }


def _methods(first: FirstManifest, stage: FirstStage) -> Iterator[Fields]:
    """Each is named for its stage's kind, as the steps of the history are."""
    common = {"name": stage.kind, "rounds": stage.rounds}
    local = common | {"tensors": stage.tensors, "clip": stage.clip}
    training = {"strategy": first.strategy, "clip": stage.clip}
    match stage.kind:
        case "analysis" if (first.analysis or {}).get("kind") in _REGRESSIONS:
            yield common | (first.analysis or {}) | {"kind": "first-regression"}
        case "analysis":
            yield common | (first.analysis or {})
        case "imputation":
            yield common | {"kind": _IMPUTERS.get(first.impute)}
        case "statistics":
            if first.scale:
                yield common | {"kind": "scaling", "variances": stage.full}
            if first.class_weights == "balanced":
                name: str = "class-balance" if first.scale else stage.kind
                yield common | {"kind": "class-balance", "name": name}
        case "pretrain":
            name = f"pretrain-{stage.layer + 1}" if stage.layer else stage.kind
            yield local | {"kind": "pretraining", "name": name, "step": stage.layer}
        case "train" if first.dp_sgd:
            steps = {"sampling_rate", "local_steps", "learning_rate"}
            yield common | training | first.dp_sgd.model_dump(include=steps) | {"kind": "dp-sgd"}
        case "train":
            yield local | training | {"kind": "training", "labelled": first.labelled}
        case "forest":
            forest = first.forest.model_dump(exclude={"depth"}) if first.forest else {}
            yield common | forest | {"kind": "forest", "labelled": first.labelled}
        case "evaluate":
            yield common | {"kind": "evaluation", "bins": stage.bins, "by_site": first.site_figures}


def _split(first: FirstManifest) -> Fields:
    if len(first.fits) > 1:
        return {"kind": "folds", "count": first.evaluated_fits}
    if first.kept_out and first.evaluated_fits:
        return {"kind": "kept-out", "site": first.kept_out}
    start, end = first.fits[0]
    return {"kind": "holdout", "share": end - start}


def _carriage(first: FirstManifest) -> Fields:
    paillier = {"kind": "paillier", "modulus": first.modulus}
    match first.encryption:
        case "paillier":
            return paillier
        case "ckks":
            return {"kind": "ckks", "key": first.ckks_key, "bits": first.update_bits}
        case "shares":
            each = paillier if first.modulus else {"kind": "masks"}
            return {"kind": "shares", "auxiliaries": first.auxiliaries, "each": each}
    return {"kind": first.encryption}
