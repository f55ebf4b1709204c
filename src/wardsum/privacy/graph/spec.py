"""The graph's format, and the checks that a site makes on it. Nothing here imports torch.

A graph declares the shapes of its inputs only. Every other shape is worked out here, so it cannot
be misstated.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, StrictFloat, StrictInt, ValidationError

from wardsum.privacy.graph.operations import MAX_SIZE, Shape, Size, checked_rule, require
from wardsum.record import Record
from wardsum.text import visible

MAX_NODES = 2048
MAX_RANK = 6
MAX_STATE_VALUES = 2**24
MAX_CONSTANT_VALUES = 2**18
MAX_RESULT_VALUES = 2**25
MAX_ROW_VALUES = 2**28  # A row this large runs alone.

Name = Annotated[str, Field(min_length=1, max_length=200)]
Dimensions = Annotated[tuple[Size, ...], Field(max_length=MAX_RANK)]
Option = StrictInt | StrictFloat | Name | Annotated[Shape, Field(max_length=MAX_RANK)]


class Source(Record):
    """The row's features `x` or its label `y`."""

    kind: Literal["x", "y"]


class Weight(Record):
    """A tensor of the model's state_dict."""

    kind: Literal["state"] = "state"
    name: Name


class Constant(Record):
    """Little-endian float32 values."""

    kind: Literal["constant"] = "constant"
    shape: Dimensions
    data: bytes


class Call(Record):
    """An operation on the results of earlier nodes, named by their positions."""

    kind: Literal["call"] = "call"
    operation: Name
    inputs: Annotated[tuple[int, ...], Field(min_length=1, max_length=256)]
    options: Annotated[dict[Name, Option], Field(max_length=8)] = Field(default_factory=dict)


Node = Annotated[Source | Weight | Constant | Call, Field(discriminator="kind")]
Form = Annotated[tuple[Node, ...], Field(min_length=1, max_length=MAX_NODES)]
Tensors = Annotated[dict[Name, Dimensions], Field(max_length=MAX_NODES)]


class Graph(Record):
    """A model on one row. `training` ends in the row's loss and `prediction` in its logits."""

    version: Literal[1] = 1
    input_shape: Dimensions
    label_shape: Dimensions = Field(default=(), exclude_if=lambda shape: not shape)
    classes: Size  # how many outputs
    state: Tensors
    trainable: Tensors
    training: Form
    prediction: Form

    @property
    def operations(self) -> list[str]:
        nodes = self.training + self.prediction
        return sorted({node.operation for node in nodes if isinstance(node, Call)})


def problems(graph: Graph) -> list[str]:
    """Every reason not to run the graph. A form is read as far as its first faulty node."""
    found = list(_state_problems(graph))
    for title, form, result in [
        ("training", graph.training, ()),
        ("prediction", graph.prediction, (1, graph.classes)),
    ]:
        try:
            inferred = shapes(graph, form)
            require(inferred[-1] == result, f"it ends in shape {inferred[-1]}, not {result}")
            size = row_values(form, inferred)
            require(
                size <= MAX_ROW_VALUES,
                f"a row takes over {MAX_ROW_VALUES:,} values: {size / MAX_ROW_VALUES:.1f} times as "
                "many. Use narrower layers, or smaller inputs",
            )
            size = sum(len(node.data) // 4 for node in form if isinstance(node, Constant))
            require(size <= MAX_CONSTANT_VALUES, f"it has over {MAX_CONSTANT_VALUES:,} constants")
        except ValueError as error:
            found.append(f"In the {title} form, {error}.")
    if Source(kind="y") in graph.prediction:
        found.append("The prediction form reads the label.")
    if any(isinstance(node, Call) and node.operation == "dropout" for node in graph.prediction):
        found.append("The prediction form has dropout: pass training=self.training to it.")
    return [visible(problem) for problem in found]


def _state_problems(graph: Graph) -> Iterator[str]:
    if not graph.trainable:
        yield "The loss depends on no trainable parameter."
    for name, shape in graph.trainable.items():
        if graph.state.get(name) != shape:
            yield f"The trainable tensor {name} is not in the state with that shape."
    if sum(map(math.prod, graph.state.values())) > MAX_STATE_VALUES:
        yield f"The model has over {MAX_STATE_VALUES:,} values."


def shapes(graph: Graph, form: Form) -> list[Shape]:
    """The shape of each node's result. Raises ValueError at the first faulty node."""
    known: list[Shape] = []
    for position, node in enumerate(form):
        try:
            match node:
                case Source():
                    shape = (1, *(graph.input_shape if node.kind == "x" else graph.label_shape))
                case Weight():
                    require(node.name in graph.state, f"{node.name} is not in the state")
                    shape = graph.state[node.name]
                case Constant():
                    require(len(node.data) == 4 * math.prod(node.shape), "the data do not fit")
                    shape = node.shape
                case Call():
                    shape = result_shape(node, known)
            require(len(shape) <= MAX_RANK, f"the result has over {MAX_RANK} dimensions")
            require(math.prod(shape) <= MAX_RESULT_VALUES, "the result is too large")
            bounded = all(1 <= size <= MAX_SIZE for size in shape)
            require(bounded, f"a dimension is outside 1 to {MAX_SIZE:,}")
        except ValueError as error:
            title = node.operation if isinstance(node, Call) else node.kind
            raise ValueError(f"node {position} ({title}): {error}") from None
        known.append(shape)
    return known


def result_shape(call: Call, earlier: list[Shape]) -> Shape:
    require(all(0 <= i < len(earlier) for i in call.inputs), "an input is not an earlier node")
    try:
        return checked_rule(call.operation)(*(earlier[i] for i in call.inputs), **call.options)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"argument {first['loc'][0]}: {first['msg']}") from None


def row_values(form: Form, inferred: list[Shape]) -> int:
    """How many values one row takes on its way through a form, scratch space included."""
    total = 0
    for node, shape in zip(form, inferred, strict=True):
        if isinstance(node, Source | Call):
            total += math.prod(shape)
        if not isinstance(node, Call):
            continue
        inputs = [inferred[i] for i in node.inputs]
        if node.operation == "conv2d":  # It may unfold every window.
            total += math.prod(inputs[0][:2] + inputs[1][2:] + shape[2:])
        if node.operation == "matmul":  # It may copy both sides to broadcast them.
            total += math.prod(shape[:-2]) * sum(math.prod(side[-2:]) for side in inputs)
    return total
