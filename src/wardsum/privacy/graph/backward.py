"""Each row's gradient, for a chunk of rows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wardsum.privacy.graph.products import filter_gradients
from wardsum.privacy.graph.run import ChunkRunner, Program, chunk_rows, padded
from wardsum.privacy.graph.spec import Call, Graph, Weight
from wardsum.privacy.graph.stacking import repeated, stack_shape
from wardsum.privacy.randomness import Keystream


@dataclass(frozen=True)
class Factors:
    """One tensor's gradient for each row r: the outer product of `left[r]` and `right[r]`.

    Without `right`, `left[r]` is the gradient itself, flattened; a filter's has its channels last.
    """

    left: Tensor
    right: Tensor | None = None


@dataclass(frozen=True)
class _Use:
    """The layer that a weight or bias belongs to."""

    position: int
    call: Call
    is_bias: bool


class RowGradients:
    """Differentiates a valid graph's loss on up to `size` rows at a time."""

    def __init__(self, graph: Graph, usual_rows: int = 0) -> None:
        self._trainable = graph.trainable
        self._program = program = Program(graph, graph.training)
        layers = _sole_layers(graph, program)
        self._filters = {
            name: use for name, use in layers.items() if use.call.operation == "conv2d"
        }
        self.one_pass = {name: use for name, use in layers.items() if name not in self._filters}
        self._general = [name for name in graph.trainable if name not in layers]
        self._watched = sorted({use.position for use in layers.values()})
        self._dropouts = {
            position: node.options["p"]
            for position, node in enumerate(program.nodes)
            if isinstance(node, Call) and node.operation == "dropout"
        }
        # Any other use of a weight may take a gradient of the weight's size for each row.
        copied = sum(
            math.prod(program.shapes[i])
            for node in program.nodes
            if isinstance(node, Call)
            for i in node.inputs
            if isinstance(source := program.nodes[i], Weight)
            and source.name in graph.trainable
            and source.name not in self.one_pass
        )
        self.size = chunk_rows(program.row_values + copied, usual_rows)
        self._run = ChunkRunner(program, self.size, set(self._general), set(self._watched))

    def __call__(self, state: Mapping[str, Tensor], x: Tensor, y: Tensor) -> list[Factors]:
        """The factors of each trainable tensor, in order. A layer's tensors share their `left`."""
        size, count = self.size, len(x)
        # Each row gets its own copy of a tensor, and so its own gradient.
        copies = {name: repeated(state[name], size).requires_grad_() for name in self._general}
        rows = {"x": padded(x, size), "y": padded(y, size)}
        with torch.enable_grad():
            result = self._run({**state, **copies}, rows, self._masks())
            wanted: dict[str | int, Tensor] = {i: result(i) for i in self._watched}
            wanted.update(copies.items())
            total = result(-1).sum().requires_grad_()
            found = torch.autograd.grad(total, list(wanted.values()), materialize_grads=True)
        gradients = dict(zip(wanted, found, strict=True))
        for name, use in self._filters.items():
            image, shape = result(use.call.inputs[0]).detach(), self._trainable[name]
            output = gradients.pop(use.position)
            gradients[name] = filter_gradients(image, output, shape, size, use.call.options)

        def flat(stack: Tensor) -> Tensor:
            return stack.reshape(size, -1)[:count]

        lefts = {key: flat(gradient) for key, gradient in gradients.items()}

        def factors(name: str) -> Factors:
            if (use := self.one_pass.get(name)) is None:
                return Factors(lefts[name])
            right = None if use.is_bias else flat(result(use.call.inputs[0]).detach())
            return Factors(lefts[use.position], right)

        return [factors(name) for name in self._trainable]

    def put_in_order(self, sums: Sequence[Tensor]) -> None:
        """Lay out each tensor's flat sum of gradients as the tensor is, in place."""
        for (name, shape), flat in zip(self._trainable.items(), sums, strict=True):
            if name in self._filters:
                flat.copy_(flat.view(shape[0], -1, shape[1]).mT.flatten().clone())

    def _masks(self) -> dict[int, Tensor]:
        # Masks must be secret. From a known stream, one more row would shift every later row's.
        stream, masks = Keystream(), {}
        for position, rate in self._dropouts.items():
            assert isinstance(rate, int | float)
            shape = stack_shape(self._program.shapes[position], self.size)
            count = math.prod(shape)
            draws = stream.words((count + 1) // 2).view(np.uint32)[:count]
            mask = (draws >= int(rate * 2**32)) * np.float32(1 / (1 - rate))
            masks[position] = torch.from_numpy(mask.reshape(shape))
        return masks


def _sole_layers(graph: Graph, program: Program) -> dict[str, _Use]:
    """The tensors whose only use is in a convolution, or in a linear layer applied to one vector.

    Rows can share these, since a row's gradient follows from the layer's input and output.
    """
    calls = {i: node for i, node in enumerate(program.nodes) if isinstance(node, Call)}
    names = {i: node.name for i, node in enumerate(program.nodes) if isinstance(node, Weight)}
    output = len(program.nodes) - 1
    uses = Counter(names.get(i) for call in calls.values() for i in call.inputs)
    uses[names.get(output)] += 1
    return {
        names[i]: _Use(position, call, is_bias=bool(place))
        for position, call in calls.items()
        if call.operation == "conv2d"
        or (call.operation == "linear" and math.prod(program.shapes[position][:-1]) == 1)
        for place, i in enumerate(call.inputs[1:])
        if names.get(i) in graph.trainable and uses[names[i]] == 1
    }
