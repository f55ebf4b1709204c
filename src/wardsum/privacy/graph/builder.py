"""Turning the tensors of a running model into the nodes of a graph."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from wardsum.privacy.graph.operations import Shape
from wardsum.privacy.graph.spec import Call, Constant, Node, Option, result_shape


@dataclass(frozen=True)
class Value:
    """A node's result."""

    position: int
    shape: Shape


Operand = Value | Tensor | float


class Builder:
    """Collects nodes, and knows which node each tensor holds. Any other tensor is a constant."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._shapes: list[Shape] = []
        self._writes: Counter[int] = Counter()
        # Keeping each tensor stops Python from giving its id to another.
        self._held: dict[int, tuple[Tensor, Value, int]] = {}
        self._constants: dict[Constant, Value] = {}

    def append(self, node: Node, shape: Shape) -> Value:
        self._nodes.append(node)
        self._shapes.append(shape)
        return Value(len(self._nodes) - 1, shape)

    def call(self, operation: str, *operands: Operand, **options: Option) -> Value:
        inputs = tuple(self.value(operand).position for operand in operands)
        node = Call(operation=operation, inputs=inputs, options=options)
        return self.append(node, result_shape(node, self._shapes))

    def reshape(self, operand: Operand, shape: Shape) -> Value:
        value = self.value(operand)
        return value if value.shape == shape else self.call("reshape", value, shape=tuple(shape))

    def bind(self, tensor: Tensor, value: Value, *, written: bool = False) -> None:
        self._writes[memory(tensor)] += written
        self._held[id(tensor)] = (tensor, value, self._writes[memory(tensor)])

    def follows(self, tensor: Tensor) -> bool:
        """Whether the tensor may depend on the row or on the model's state."""
        return memory(tensor) in self._writes

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Tensor) and self.follows(operand):
            _, value, writes = self._held.get(id(operand), (None, None, None))
            if value is None or writes != self._writes[memory(operand)]:
                raise ValueError(
                    "its input was changed through a view, or taken from .data. "
                    "Build a new tensor, with torch.cat or torch.where"
                )
            return value
        array = torch.as_tensor(operand).detach().float().numpy().astype("<f4")
        node = Constant(shape=array.shape, data=array.tobytes())
        if node not in self._constants:
            self._constants[node] = self.append(node, node.shape)
        return self._constants[node]

    def form(self, output: Value) -> tuple[Node, ...]:
        """The nodes that `output` needs, ending with it."""
        needed = {output.position}
        for position in range(output.position, -1, -1):
            if position in needed and isinstance(node := self._nodes[position], Call):
                needed.update(node.inputs)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        return tuple(
            node.model_copy(update={"inputs": tuple(moved[i] for i in node.inputs)})
            if isinstance(node, Call)
            else node
            for node in (self._nodes[old] for old in moved)
        )


def memory(tensor: Tensor) -> int:
    """The same number for a tensor and all its views."""
    return tensor.untyped_storage().data_ptr() or id(tensor)
