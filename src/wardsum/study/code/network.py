"""A study's network alone, as an ONNX model from "x" to "y" for any number of rows."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from wardsum.errors import WardsumError
from wardsum.learning.export.traced import OPSET
from wardsum.privacy.graph.run import ChunkRunner, Program, checked_state, require_valid
from wardsum.privacy.graph.spec import Graph
from wardsum.study.code.sliced import segmented, takes_slices


class _Calling(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor], owner: nn.Module | None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def of_module(model: nn.Module, shaped: Callable[[Tensor], Tensor], x: Tensor) -> bytes:
    rows = {"x": {0: torch.export.Dim("rows")}}
    return bytes(
        _exported(_Calling(lambda x: shaped(model(x)), model), x, rows).SerializeToString()
    )


def of_graph(graph: Graph, weights: Mapping[str, Tensor], x: Tensor) -> bytes:
    """A traced graph describes one row, so ONNX scans the rows with it."""
    require_valid(graph)
    by_slice = takes_slices(graph, x)
    state = checked_state(graph, weights, x.new_empty(0, *graph.input_shape) if by_slice else x)
    run = ChunkRunner(Program(graph, graph.prediction), x.shape[2] if by_slice else 1)

    def stack(rows: Tensor) -> Tensor:
        return run(state, {"x": rows}, {})(-1)

    def one_row(row: Tensor) -> Tensor:
        return segmented(graph, stack, row) if by_slice else stack(row[None])[0]

    model = _exported(_Calling(one_row, None), x[0], None)
    body = onnx.compose.add_prefix_graph(model.graph, "row/")
    scan = helper.make_node("Scan", ["x"], ["y"], body=body, num_scan_inputs=1)
    ends = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    model.graph.CopyFrom(helper.make_graph([scan], "rows", [next(ends)], [next(ends)]))
    return bytes(model.SerializeToString())


def _exported(module: nn.Module, x: Tensor, dynamic_shapes: Any) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists libraries that are absent.
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (x,),
                input_names=["x"],
                output_names=["y"],
                opset_version=OPSET,
                dynamic_shapes=dynamic_shapes,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise WardsumError(
            f"PyTorch cannot export this network to ONNX: {cause}",
            "Its `forward` may not branch on the rows' values or leave PyTorch.",
        ) from None
    assert program
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # Their notes hold tracebacks, with this machine's paths.
    for parts in (
        [graph],
        graph.node,
        graph.input,
        graph.output,
        graph.value_info,
        graph.initializer,
    ):
        for part in parts:
            part.ClearField("metadata_props")
    return model
