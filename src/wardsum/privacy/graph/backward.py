"""Each row's gradient, for a chunk of rows."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wardsum.privacy.graph.run import Program, chunk_rows, padded
from wardsum.privacy.graph.spec import Call, Graph, State
from wardsum.privacy.randomness import Keystream


@dataclass(frozen=True)
class Factors:
    """One tensor's gradient for each row r: the outer product of `left[r]` and `right[r]`.

    Without `right`, `left[r]` is the gradient itself, flattened.
    """

    left: Tensor
    right: Tensor | None = None


class RowGradients:
    """Differentiates a valid graph's loss on up to `size` rows at a time."""

    def __init__(self, graph: Graph) -> None:
        self._trainable = graph.trainable
        self._program = program = Program(graph, graph.training)
        self.one_pass = _one_pass_weights(graph, program)
        self._general = [name for name in graph.trainable if name not in self.one_pass]
        self._dropouts = {
            position: node.options["p"]
            for position, node in enumerate(program.nodes)
            if isinstance(node, Call) and node.operation == "dropout"
        }
        # Any other use of a weight may take a gradient of the weight's size for each row.
        repeated = sum(
            math.prod(program.shapes[i])
            for node in program.nodes
            if isinstance(node, Call)
            for i in node.inputs
            if isinstance(source := program.nodes[i], State) and source.name in self._general
        )
        self.size = chunk_rows(program.row_values + repeated)

    def __call__(self, state: Mapping[str, Tensor], x: Tensor, y: Tensor) -> list[Factors]:
        """The factors of each trainable tensor, in order."""
        program, size = self._program, self.size
        # Each row gets its own view of a tensor, and so its own gradient.
        copies = {name: _for_each_row(state[name], size) for name in self._general}
        # The gradient of a zero added to a layer's output is the gradient at that output.
        offsets = {
            layer: _for_each_row(torch.zeros(program.shapes[layer]), size)
            for layer, _ in self.one_pass.values()
        }

        def forward(
            copies: dict[str, Tensor],
            row: dict[str, Tensor],
            masks: dict[int, Tensor],
            offsets: dict[int, Tensor],
        ) -> tuple[Tensor, dict[str, Tensor]]:
            values = program.evaluate({**state, **copies}, row, masks, offsets)
            inputs = {name: values[i] for name, (_, i) in self.one_pass.items() if i is not None}
            return values[-1], inputs

        leaves: dict[str | int, Tensor] = dict([*copies.items(), *offsets.items()])
        rows = {"x": padded(x, size), "y": padded(y, size)}
        with torch.enable_grad():
            losses, inputs = torch.vmap(forward)(copies, rows, self._masks(), offsets)
            total = losses.sum().requires_grad_()
            found = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)

        def flat(tensor: Tensor) -> Tensor:
            return tensor.detach().reshape(size, -1)[: len(x)]

        gradients = dict(zip(leaves, map(flat, found), strict=True))
        return [
            Factors(
                gradients[self.one_pass[name][0] if name in self.one_pass else name],
                flat(inputs[name]) if name in inputs else None,
            )
            for name in self._trainable
        ]

    def _masks(self) -> dict[int, Tensor]:
        # Masks must be secret. From a known stream, one more row would shift every later row's.
        stream, masks = Keystream(), {}
        for position, rate in self._dropouts.items():
            assert isinstance(rate, int | float)
            shape = (self.size, *self._program.shapes[position])
            count = math.prod(shape)
            draws = stream.words((count + 1) // 2).view(np.uint32)[:count]
            mask = (draws >= int(rate * 2**32)) * np.float32(1 / (1 - rate))
            masks[position] = torch.from_numpy(mask).reshape(shape)
        return masks


def _for_each_row(tensor: Tensor, rows: int) -> Tensor:
    return tensor.expand(rows, *tensor.shape).requires_grad_()


def _one_pass_weights(graph: Graph, program: Program) -> dict[str, tuple[int, int | None]]:
    """The tensors whose only use is in one linear layer applied to one vector.

    Each comes with the layer's position and, unless it is the bias, that of the layer's input.
    """
    calls = {i: node for i, node in enumerate(program.nodes) if isinstance(node, Call)}
    names = {i: node.name for i, node in enumerate(program.nodes) if isinstance(node, State)}
    output = len(program.nodes) - 1
    uses = Counter(names.get(i) for call in calls.values() for i in call.inputs)
    uses[names.get(output)] += 1
    return {
        names[i]: (position, factor)
        for position, call in calls.items()
        if call.operation == "linear" and math.prod(program.shapes[position][:-1]) == 1
        for i, factor in zip(call.inputs[1:], (call.inputs[0], None), strict=False)
        if names.get(i) in graph.trainable and uses[names[i]] == 1
    }
