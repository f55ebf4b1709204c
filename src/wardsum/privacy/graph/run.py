"""Running a graph on rows.

The graph describes one row and `stacking` repeats it, so it has no way to name another row. Rows go
in chunks of one size, padded: kernels round differently at different sizes, and a graph could
magnify that difference until every row's result told how many rows there were. For the same reason
kernels must round alike at every place in a chunk, and rows take their places at random.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from wardsum.errors import WardsumError, refuse_all
from wardsum.privacy.graph.spec import (
    Call,
    Constant,
    Form,
    Graph,
    Source,
    Weight,
    problems,
    row_values,
    shapes,
)
from wardsum.privacy.graph.stacking import repeated, stacked_kernel
from wardsum.privacy.randomness import Keystream

CHUNK_ROWS = 64
CHUNK_VALUES = 2**25
# Above this, a smaller chunk saves more on padding than it adds in calls.
_LIGHT_ROW_VALUES = 2**16
# From so many chunks on, larger ones save more in calls than the last adds in padding.
_MANY_CHUNKS = 12


class Program:
    """One form of a graph that has passed `require_valid`."""

    def __init__(self, graph: Graph, form: Form) -> None:
        self.nodes = form
        self.shapes = shapes(graph, form)
        self.row_values = row_values(form, self.shapes)
        self.constants = {
            position: torch.tensor(np.frombuffer(node.data, "<f4")).reshape(node.shape)
            for position, node in enumerate(form)
            if isinstance(node, Constant)
        }


class ChunkRunner:
    """Runs a program on stacks of `size` rows.

    The state named in `own` comes as stacks too. The results of the `watched` nodes require a
    gradient, one for each row.
    """

    def __init__(
        self, program: Program, size: int, own: Collection[str] = (), watched: Collection[int] = ()
    ) -> None:
        self._program, self._size, self._watched = program, size, watched
        self._kernels: dict[int, Callable[..., Tensor]] = {}
        self._stacked: list[bool] = []
        self._to_repeat: set[int] = set()
        for position, node in enumerate(program.nodes):
            stacked = isinstance(node, Source) or (isinstance(node, Weight) and node.name in own)
            if isinstance(node, Call):
                result = program.shapes[position]
                inputs = [program.shapes[i] for i in node.inputs]
                stacks = [self._stacked[i] for i in node.inputs]
                if node.operation == "dropout":
                    inputs, stacks = [*inputs, result], [*stacks, True]
                self._kernels[position] = stacked_kernel(node, inputs, stacks, result, size)
                stacked = any(stacks)
            if position in watched and not stacked:
                self._to_repeat.add(position)
            self._stacked.append(stacked or position in watched)

    def __call__(
        self, state: Mapping[str, Tensor], rows: Mapping[str, Tensor], masks: Mapping[int, Tensor]
    ) -> Callable[[int], Tensor]:
        """Run, and return what gives a node's result as a stack. `masks` serve dropout nodes."""
        values: list[Tensor] = []
        for position, node in enumerate(self._program.nodes):
            if position in self._kernels:
                assert isinstance(node, Call)
                inputs = [values[i] for i in node.inputs]
                if position in masks:
                    inputs.append(masks[position])
                value = self._kernels[position](*inputs)
            elif node.kind == "state":
                value = state[node.name]
            elif node.kind == "constant":
                value = self._program.constants[position]
            else:
                value = rows[node.kind]
            if position in self._to_repeat:
                value = repeated(value, self._size)
            values.append(value.requires_grad_() if position in self._watched else value)
        return lambda i: values[i] if self._stacked[i] else repeated(values[i], self._size)


def predict(graph: Graph, state: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """The logits of each row of `x`, as (rows, classes)."""
    require_valid(graph)
    program = Program(graph, graph.prediction)
    state = checked_state(graph, state, x)
    size = chunk_rows(program.row_values)
    run = ChunkRunner(program, size)
    logits = torch.empty(len(x), graph.classes)
    with steady_arithmetic(), torch.no_grad():
        for rows in torch.split(shuffled(torch.arange(len(x))), size):
            logits[rows] = run(state, {"x": padded(x[rows], size)}, {})(-1)[: len(rows)]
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


def chunk_rows(values_per_row: int, usual_rows: int = 0) -> int:
    """`usual_rows` must be public, since the size of a chunk changes how its rows round."""
    # A chunk that is not a whole number of vectors would send its last rows through scalar code.
    size = CHUNK_ROWS if values_per_row <= _LIGHT_ROW_VALUES else CHUNK_ROWS // 2
    if size * values_per_row > CHUNK_VALUES:
        return 1
    many = usual_rows >= _MANY_CHUNKS * size and 2 * size * values_per_row <= CHUNK_VALUES
    return 2 * size if many else size


def shuffled(rows: Tensor) -> Tensor:
    """In a secret order, a row that replaces padding moves no other row to a new place."""
    return rows[Keystream().words(len(rows)).argsort()]


def padded(rows: Tensor, size: int) -> Tensor:
    """A stack of `size` float32 rows."""
    chunk = torch.zeros(size, *rows.shape[1:])
    chunk[: len(rows)] = rows.detach()
    return chunk


@contextmanager
def steady_arithmetic() -> Iterator[None]:
    """One thread, so that all rows round alike, and no subnormal numbers, which are slow."""
    threads = torch.get_num_threads()
    with ExitStack() as restore:
        # Setting the number, even to what it is, makes torch forget its prepared convolutions.
        if threads > 1:
            torch.set_num_threads(1)
            restore.callback(torch.set_num_threads, threads)
        if any(pool.num_threads > 1 for pool in _numpys_threads().lib_controllers):
            restore.enter_context(_numpys_threads().limit(limits=1))
        restore.enter_context(np.errstate(all="ignore"))
        torch.set_flush_denormal(True)
        restore.callback(torch.set_flush_denormal, False)
        yield


@cache
def _numpys_threads() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
