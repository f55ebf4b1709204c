"""Carrying out one job. Submitted code can change any of it, so none of it is a guard."""

import json
import runpy
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from wardsum.data.bundles import unbundled
from wardsum.data.rows.array_files import viewed_arrays
from wardsum.data.rows.frames import frame_from_bytes
from wardsum.errors import refuse_all
from wardsum.files import write_folder
from wardsum.learning.features.transformer import Transformer
from wardsum.learning.tensors import pack, prefixed, under, unpack
from wardsum.privacy import gradients
from wardsum.study.code import sliced
from wardsum.study.code.allowances import correct_gradients
from wardsum.study.code.job import CORRECTION, GRADIENT, MAPPED_ROWS, STATE, WORKED, Job
from wardsum.study.code.loading import to_torch, weights_of
from wardsum.study.code.rehearsal import rehearse
from wardsum.study.code.run import Named, Run
from wardsum.study.messages import NewOutputs

Parts = Mapping[str, bytes | memoryview]


def work(parts: Parts) -> bytes:
    job = Job.model_validate_json(bytes(parts["job"]))
    if job.action == "script":
        return _run_script(job, parts)
    weights, rows = (to_torch(unpack(bytes(parts[name]))) for name in ("weights", "rows"))
    if MAPPED_ROWS in parts:
        rows |= to_torch(viewed_arrays(memoryview(parts[MAPPED_ROWS])))
    if job.action in ("export", "export-features"):
        return _export(job, weights, rows)
    if job.code:
        return _run_code(job, weights, rows, parts)
    if job.action == "features":
        if job.timed:  # Subnormal numbers would make some images slower than others.
            torch.set_flush_denormal(True)
        answer = {"features": _transformer(job, weights, rows).one_by_one(rows["x"]).numpy()}
    elif job.action == "predict":
        assert job.graph
        answer = {"logits": sliced.predicted(job.graph, weights, rows["x"]).numpy()}
    else:
        assert job.graph
        sample = sliced.as_rows(job.graph, rows["x"], rows["y"], rows["patients"])
        total = gradients.PatientGradients(job.graph, job.usual_rows).clipped_sum(
            weights, *sample, job.clip, job.unit
        )
        answer = {"sum": total}
    return pack(answer | ({WORKED: np.array(time.process_time())} if job.timed else {}))


def _transformer(job: Job, weights: Named, rows: Named) -> Transformer:
    assert job.architecture
    return Transformer(weights, job.architecture, rows["x"].shape[1:])


def _export(job: Job, weights: Named, rows: Named) -> bytes:
    from wardsum.study.code import network

    if job.action == "export-features":
        return network.of_module(_transformer(job, weights, rows), lambda x: x, rows["x"])
    assert job.outcome
    if job.graph:
        return network.of_graph(job.graph, weights, rows["x"])
    return network.of_module(Run(job, weights).model, job.outcome.answers, rows["x"])


def _run_code(job: Job, weights: Named, rows: Named, parts: Parts) -> bytes:
    assert job.code
    frame = parts.get("frame", b"")
    if frame and job.dataset and "syft" in job.code.imports:
        from wardsum.syftbox.scratch import offer_rows

        offer_rows(Path.cwd(), job.site, job.dataset, frame_from_bytes(frame))
    if job.rehearsal:
        return json.dumps(rehearse(job, weights, rows, frame)).encode()
    run = Run(job, weights)
    if job.action == "build":
        return pack(weights_of(run.model))
    if job.gpu:
        rows = {name: tensor.cuda() for name, tensor in rows.items()}
    if job.action == "predict":
        return pack({"logits": run.outputs(rows["x"]).numpy(force=True)})
    if job.action == "differentiate":
        return pack(run.gradient(rows, frame))
    mean_gradients = correct_gradients(run.model, under(CORRECTION, rows))
    state = run.train(job.round, rows, frame, bytes(parts.get(STATE, b"")))
    refuse_all("This round's work would be lost:", run.problems, "See docs/training-code.md.")
    trained = weights_of(run.model)
    seen = prefixed(GRADIENT, {k: mean.numpy(force=True) for k, mean in mean_gradients.items()})
    kept = {STATE: np.frombuffer(state, np.uint8)} if state else {}
    return pack({name: trained[name] for name in job.tensors} | kept | seen)


def _run_script(job: Job, parts: Parts) -> bytes:
    from wardsum.syftbox.scratch import offer_files, offer_rows

    if "files" in parts:
        offer_files(Path.cwd(), job.site, job.dataset, unbundled(bytes(parts["files"])))
    else:
        offer_rows(Path.cwd(), job.site, job.dataset, frame_from_bytes(parts["frame"]))
    outputs, script = Path("outputs").resolve(), Path(next(iter(job.script)))
    outputs.mkdir()
    write_folder(Path.cwd(), {path: text.encode() for path, text in job.script.items()})
    sys.argv = [str(script)]
    sys.path[:0] = [str(script.parent.resolve()), str(Path.cwd())]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    written = [path for path in sorted(outputs.rglob("*")) if path.is_file()]
    files = {"-".join(path.relative_to(outputs).parts): path.read_bytes() for path in written}
    if len(files) < len(written):
        raise ValueError("Two outputs have one name once their folders are joined to it by '-'.")
    return NewOutputs(files=files).to_bytes()
