"""A trained model as one ONNX file, which is held to `predict` before it is handed over."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from wardsum.errors import WardsumError

try:
    import onnx
    import onnxruntime
    from google.protobuf.message import Message
    from onnx import helper
except ModuleNotFoundError:
    raise WardsumError(
        "Exporting needs the `onnx` extra.", "In Wardsum's folder, run: pip install '.[onnx]'"
    ) from None

from wardsum.data.schema import Schema
from wardsum.data.schema.mock import mock_table
from wardsum.data.table import Table
from wardsum.learning.answers import cases_of, reasons_for
from wardsum.learning.export.columns import Columns, feeds
from wardsum.learning.export.traced import OPSET, Recording, Traced, unboxed
from wardsum.learning.methods.chain import for_model
from wardsum.learning.outcomes.masks import Masked
from wardsum.learning.task import Task
from wardsum.learning.tensors import pack
from wardsum.study.code.job import Job
from wardsum.study.features import Features
from wardsum.study.trained import Run, TrainedModel
from wardsum.text import visible

_TRACED_ROWS, _CHECKED_ROWS, _CHECKED_IMAGES = 3, 200, 8
_TOLERANCE = 1e-3
_LARGEST_FILE = 2**31 - 1  # protobuf's limit
_IR_VERSION, _ML_OPSET = 8, 2
_REMEDY = "Use `wardsum predict`, or see what can be exported in docs/predicting.md."


def exported(model: TrainedModel, run: Run) -> bytes:
    task = model.task
    recording = Recording()
    columns = Columns(recording, task, _made_up(model, _TRACED_ROWS))
    if predictor := model.predictor:
        outputs = predictor.outputs(columns.scores(predictor.formulas))
    else:
        outputs = _through_steps(model, columns, run)
    with _exporting(f"An outcome of the kind {task.outcome.kind!r}"):
        found = _predictions(model, outputs, task.outcome.exported_predictions)
        answers = {name: unboxed(values) for name, values in found.items()}
    whole = _assembled(model, recording, columns, answers)
    content: bytes = whole.SerializeToString()
    # Few made-up rows may pass the study's filter, so the check also reads what lies behind it.
    whole.graph.output.extend(_declared(values.name, values) for values in answers.values())
    _require_same_answers(model, whole, answers, run)
    return content


def _through_steps(model: TrainedModel, columns: Columns, run: Run) -> Traced:
    chain = model.manifest.chain
    x = columns.encoded()
    if model.task.encoder:
        parts = Features(model.task).parts(x.sample, action="export-features")
        x = _through_graph("features", x, model.task.input_shape[0], parts, run)
    for method in chain.methods:
        with _exporting(f"The step {method.name!r}"):
            x = unboxed(method.exported_inputs(x, chain.view(method, model.state)))
    outputs = _through_network(model, unboxed(for_model(x)), run)
    for method in chain.methods:
        with _exporting(f"The step {method.name!r}"):
            outputs = unboxed(method.exported_outputs(outputs, chain.view(method, model.state)))
    return outputs


def _predictions(model: TrainedModel, outputs: Any, usual: Callable[[Any], Any]) -> dict[str, Any]:
    return model.predictor.predictions(outputs, usual) if model.predictor else usual(outputs)


@contextmanager
def _exporting(part: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        raise WardsumError(f"{part} cannot be exported to ONNX ({error}).", _REMEDY) from error


def _made_up(model: TrainedModel, rows: int) -> Table:
    task = model.task
    return mock_table(Schema(columns=task.stored, image=task.image, pixels=task.pixels), rows)


def _through_network(model: TrainedModel, x: Traced, run: Run) -> Traced:
    assert model.manifest.model
    if model.manifest.model.built_in:
        return x
    job = Job.of(model.manifest, "export").to_bytes()
    parts = {"job": job, "weights": pack(model.weights), "rows": pack({"x": x.sample})}
    return _through_graph("network", x, model.manifest.model.outputs, parts, run)


def _through_graph(
    name: str, x: Traced, width: int, parts: Mapping[str, bytes], run: Run
) -> Traced:
    network = onnx.load_model_from_string(run(parts, _LARGEST_FILE))
    if network.functions or _reads_files(network):
        raise WardsumError("The network's ONNX graph is not complete in itself.", _REMEDY)
    graph, recording = onnx.compose.add_prefix_graph(network.graph, f"{name}/"), x.recording
    recording.nodes += [helper.make_node("Identity", [x.name], [f"{name}/x"]), *graph.node]
    recording.constants += graph.initializer
    return Traced(recording, f"{name}/y", np.zeros((_TRACED_ROWS, width), np.float32))


def _reads_files(message: Message) -> bool:
    """The graph comes from a study's code, and is about to run outside the sandbox."""
    if isinstance(message, onnx.TensorProto):
        return bool(message.external_data)
    values = (value for field, value in message.ListFields() if field.message_type)
    return any(any(map(_reads_files, [v] if isinstance(v, Message) else v)) for v in values)


def _assembled(
    model: TrainedModel, recording: Recording, columns: Columns, answers: dict[str, Traced]
) -> onnx.ModelProto:
    manifest, answered = model.manifest, columns.answered()
    results = {name: _unless(answered, values) for name, values in answers.items()}
    outputs = []
    for name, result in (results | {"answered": answered}).items():
        name = f"{name} (answer)" if name in columns.inputs else name
        recording.nodes.append(helper.make_node("Identity", [result.name], [name]))
        outputs.append(_declared(name, result))
    inputs = [_declared(name, values) for name, values in columns.inputs.items()]
    graph = helper.make_graph(recording.nodes, "wardsum", inputs, outputs, recording.constants)
    whole = helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[
            helper.make_opsetid("", OPSET),
            helper.make_opsetid("ai.onnx.ml", _ML_OPSET),
        ],
        producer_name="wardsum",
        doc_string=f"{visible(manifest.name)}: {manifest.task.outcome.describe()}. Research only.",
    )
    helper.set_model_props(whole, _metadata(model.task))
    return whole


def _metadata(task: Task) -> dict[str, str]:
    """What somebody who has only the file needs, to prepare its inputs and read its outputs."""
    read = [column.model_dump(exclude_defaults=True) for column in task.needed_to_predict]
    mask = task.outcome.mask if isinstance(task.outcome, Masked) else None
    parts = {"pixels": task.pixels, "mask": mask}
    given = {name: part.model_dump_json() for name, part in parts.items() if part}
    return {"columns": json.dumps(read), **given}


def _unless(answered: Any, values: Traced) -> Any:
    """A row without an answer has NaN, empty text, or -1 all over its mask."""
    for _ in range(values.ndim - 1):
        answered = answered[:, None]
    if values.dtype == object:
        return np.where(answered, values, np.array("", object))
    if values.dtype == np.int32:
        return np.where(answered, values, np.int32(-1))
    return np.where(answered, values.astype(np.float64), np.nan)


def _declared(name: str, values: Traced) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    return helper.make_tensor_value_info(name, kind, ["rows", *values.shape[1:]])


def _require_same_answers(
    model: TrainedModel, whole: onnx.ModelProto, answers: dict[str, Traced], run: Run
) -> None:
    task = model.task
    rows = _made_up(model, _CHECKED_IMAGES if task.image else _CHECKED_ROWS)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well.
    try:
        session = onnxruntime.InferenceSession(whole.SerializeToString(), options)
        answered, *found = session.run(None, feeds(task, rows))[len(answers) :]
    except Exception as error:  # Its errors share no base class.
        raise WardsumError(f"onnxruntime cannot run the model: {error}", _REMEDY) from None
    expected = _predictions(model, model.outputs(rows, run), task.outcome.predictions)
    same = (answered == (reasons_for(task, cases_of(task, rows), model.predictor) == "")).all()
    # A regression has no score for a row that lacks a value.
    scored = answered if model.predictor else np.ones(len(rows), bool)
    for name, ours in zip(answers, found, strict=True):
        ours, theirs = ours[scored], expected[name][scored]
        if ours.dtype == object:  # Rounding may tip a tie.
            same &= (ours != theirs).sum() <= len(rows) // 100
        elif ours.dtype == np.int32:
            same &= (ours != theirs).mean() <= _TOLERANCE
        else:
            same &= np.allclose(ours, theirs.astype(float), _TOLERANCE, _TOLERANCE, equal_nan=True)
    if not same:
        raise WardsumError(
            "On made-up rows the ONNX graph answers otherwise than `predict`, so it is not kept.",
            "A model that draws random numbers while it predicts cannot be exported. " + _REMEDY,
        )
