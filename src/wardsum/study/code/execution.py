"""Carrying out one job. Submitted code can change any of it, so none of it is a guard."""

import random
import runpy
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from wardsum.data.rows.frames import frame_from_bytes
from wardsum.learning.tensors import Tensors, pack, unpack
from wardsum.learning.training import Data, Round
from wardsum.privacy import gradients
from wardsum.privacy.graph.run import predict
from wardsum.study.code.job import Job, imported_modules
from wardsum.study.code.loading import build_model, load_module, to_torch, weights_of
from wardsum.study.messages import Outputs

_ROWS_AT_ONCE = 256


def work(parts: Mapping[str, bytes | memoryview]) -> bytes:
    job = Job.model_validate_json(bytes(parts["job"]))
    if job.action == "script":
        return _run_script(job, parts["frame"])
    weights, rows = (to_torch(unpack(bytes(parts[name]))) for name in ("weights", "rows"))
    if job.seed is not None:
        random.seed(job.seed)
        np.random.seed(job.seed)
        torch.manual_seed(job.seed)
    if job.code:
        return pack(_run_code(job, weights, rows, parts.get("frame", b"")))
    assert job.graph
    if job.action == "predict":
        return pack({"logits": predict(job.graph, weights, rows["x"]).numpy()})
    total = gradients.PatientGradients(job.graph).clipped_sum(
        weights, rows["x"], rows["y"], rows["patients"], job.clip, job.unit
    )
    return pack({"sum": total})


def _run_code(
    job: Job,
    weights: dict[str, torch.Tensor],
    rows: dict[str, torch.Tensor],
    frame: bytes | memoryview,
) -> Tensors:
    assert job.code and job.outcome
    if (
        frame
        and job.dataset
        and "syft" in job.code.source
        and "syft" in imported_modules(job.code.source)
    ):
        from wardsum.syftbox.scratch import offer_rows

        offer_rows(Path.cwd(), job.site, job.dataset, frame_from_bytes(frame))
    module = load_module(job.code)
    model = build_model(module, job.code, job.input_shape, job.outcome.outputs)
    model.load_state_dict(weights)
    if job.gpu:
        model, rows = model.cuda(), {name: tensor.cuda() for name, tensor in rows.items()}
    if job.action == "predict":
        with torch.no_grad():
            logits = [model.eval()(x) for x in torch.split(rows["x"], _ROWS_AT_ONCE)]
        return {"logits": torch.cat(logits).float().numpy()}
    if job.action == "pretrain":
        model.pretrain(job.layer, rows["x"])  # type: ignore[operator]
    else:
        if job.proximal:
            _pull_toward_start(model, job.proximal)
        read_frame = partial(frame_from_bytes, frame)
        classes, loss = job.outcome.classes, job.outcome.loss
        data = Data(rows["x"], rows["y"], classes, rows["class_weights"], read_frame, loss)
        getattr(module, job.code.train)(model.train(), data, Round(job.round, job.rounds))
    trained = weights_of(model)
    return {name: trained[name] for name in job.tensors}


def _run_script(job: Job, frame: bytes | memoryview) -> bytes:
    from wardsum.syftbox.scratch import offer_rows

    offer_rows(Path.cwd(), job.site, job.dataset, frame_from_bytes(frame))
    outputs, script = Path("outputs").resolve(), Path("main.py")
    outputs.mkdir()
    script.write_text(job.script, encoding="utf-8")
    sys.argv = [str(script)]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    written = (path for path in sorted(outputs.rglob("*")) if path.is_file())
    files = {"-".join(path.relative_to(outputs).parts): path.read_bytes() for path in written}
    return Outputs(files=files).to_bytes()


def _pull_toward_start(model: torch.nn.Module, strength: float) -> None:
    """FedProx for any training function: its term is added to each gradient."""

    def pulled(weight: torch.Tensor, start: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        return gradient + strength * (weight.detach() - start)

    for weight in model.parameters():
        if weight.requires_grad:
            weight.register_hook(partial(pulled, weight, weight.detach().clone()))  # type: ignore[no-untyped-call]
