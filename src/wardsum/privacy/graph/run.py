"""Running a graph on rows.

The graph describes one row and `vmap` repeats it, so it has no way to name another row. Rows go in
chunks of one size, padded: kernels round differently at different sizes, and a graph could magnify
that difference until every row's result told how many rows there were. For the same reason
kernels must round alike at every place in a chunk, and rows take their places at random.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from wardsum.errors import WardsumError, refuse_all
from wardsum.privacy.graph.kernels import KERNELS
from wardsum.privacy.graph.spec import (
    Call,
    Constant,
    Form,
    Graph,
    Source,
    State,
    problems,
    row_values,
    shapes,
)
from wardsum.privacy.randomness import Keystream

CHUNK_ROWS = 64
CHUNK_VALUES = 2**25
# Above this, a smaller chunk saves more on padding than it adds in calls.
_LIGHT_ROW_VALUES = 2**16


class Program:
    """One form of a graph that has passed `require_valid`."""

    def __init__(self, graph: Graph, form: Form) -> None:
        self.nodes = form
        self.shapes = shapes(graph, form)
        self.row_values = row_values(form, self.shapes)
        self._constants = {
            position: torch.tensor(np.frombuffer(node.data, "<f4")).reshape(node.shape)
            for position, node in enumerate(form)
            if isinstance(node, Constant)
        }

    def evaluate(
        self,
        state: Mapping[str, Tensor],
        row: Mapping[str, Tensor],
        masks: Mapping[int, Tensor],
        offsets: Mapping[int, Tensor],
    ) -> list[Tensor]:
        """Every node's result. `masks` serve the dropout nodes; `offsets` are added to results."""
        values: list[Tensor] = []
        for position, node in enumerate(self.nodes):
            match node:
                case Call():
                    inputs = [values[i] for i in node.inputs]
                    if position in masks:
                        inputs.append(masks[position])
                    value = KERNELS[node.operation](*inputs, **node.options)
                case State():
                    value = state[node.name]
                case Source():
                    value = row[node.kind]
                case Constant():
                    value = self._constants[position]
            values.append(value + offsets[position] if position in offsets else value)
        return values


def predict(graph: Graph, state: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """The logits of each row of `x`, as (rows, classes)."""
    require_valid(graph)
    program = Program(graph, graph.prediction)
    state = checked_state(graph, state, x)
    size = chunk_rows(program.row_values)
    chunk_logits: Callable[[Tensor], Tensor] = torch.vmap(
        lambda row: program.evaluate(state, {"x": row}, {}, {})[-1][0]
    )
    logits = torch.empty(len(x), graph.classes)
    with steady_arithmetic(), torch.no_grad():
        for rows in torch.split(shuffled(torch.arange(len(x))), size):
            logits[rows] = chunk_logits(padded(x[rows], size))[: len(rows)]
    return logits


def require_valid(graph: Graph) -> None:
    refuse_all("The model's graph cannot be run:", problems(graph), "Trace the model again.")


def checked_state(graph: Graph, state: Mapping[str, Tensor], x: Tensor) -> dict[str, Tensor]:
    """The tensors that the graph reads, once they and the rows have the shapes it declares."""
    if x.shape[1:] != graph.input_shape:
        raise WardsumError(
            f"The graph takes rows of shape {graph.input_shape}, not {tuple(x.shape[1:])}.",
            "Trace the model with the shape of the encoded rows.",
        )
    refuse_all(
        "The weights do not fit the graph:",
        [
            f"{name!r} must have shape {shape}"
            for name, shape in graph.state.items()
            if name not in state or state[name].shape != shape
        ],
        "Send the state_dict of the model that was traced.",
    )
    return {name: state[name].detach().float().contiguous() for name in graph.state}


def chunk_rows(values_per_row: int) -> int:
    # A chunk that is not a whole number of vectors would send its last rows through scalar code.
    if values_per_row <= _LIGHT_ROW_VALUES:
        return CHUNK_ROWS
    return 32 if 32 * values_per_row <= CHUNK_VALUES else 1


def shuffled(rows: Tensor) -> Tensor:
    """In a secret order, a row that replaces padding moves no other row to a new place."""
    return rows[Keystream().words(len(rows)).argsort()]


def padded(rows: Tensor, size: int) -> Tensor:
    """A chunk of `size` float32 rows, each with the leading dimension of 1 that a graph expects."""
    chunk = torch.zeros(size, 1, *rows.shape[1:])
    chunk[: len(rows), 0] = rows.detach()
    return chunk


@contextmanager
def steady_arithmetic() -> Iterator[None]:
    """One thread, so that all rows round alike, and no subnormal numbers, which are slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
