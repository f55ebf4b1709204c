"""Turning a factory into a model that takes rows as sites hold them, and reading its tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from wardsum.learning.tensors import Tensors

_RESHAPING = ("Alias", "Reshape", "Select", "Slice", "Squeeze", "ToCopy", "Unsqueeze", "View")


def build_model(
    factory: Callable[..., object], input_shape: tuple[int, ...], outputs: int
) -> nn.Module:
    """A table's `inputs` is a number; an image's is its channels, height and width."""
    model = factory(input_shape[0] if len(input_shape) == 1 else input_shape, outputs)
    if not isinstance(model, nn.Module):
        raise TypeError(f"The factory returned a {type(model).__name__}, not a torch.nn.Module")
    types = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if len(types) == 1 and types != {torch.float32}:
        model.register_forward_pre_hook(partial(_cast_inputs, types.pop()))
    if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
        with in_mode(model, training=False), torch.no_grad():
            model(torch.zeros(2, *input_shape))
    return model


def _cast_inputs(dtype: torch.dtype, model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs
    )


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = [(layer, layer.training) for layer in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for layer, mode in before:
            layer.training = mode


def first_names(model: nn.Module) -> dict[str, str]:
    """For each name in the state_dict, the first that its tensor has. Tied weights share one."""
    first: dict[int, str] = {}
    tensors = model.state_dict(keep_vars=True)
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def idle_counters(model: nn.Module) -> set[str]:
    """BatchNorm reads its count of batches only if it has no momentum."""
    return {
        f"{path}.num_batches_tracked".lstrip(".")
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, _BatchNorm) and layer.momentum is not None
    }


def to_torch(tensors: Tensors) -> dict[str, Tensor]:
    return {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}


def weights_of(model: nn.Module) -> Tensors:
    """The state_dict as float32, int64 and bool, whatever types the model computes in."""

    def stored(name: str, tensor: object) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            raise TypeError(f"The state_dict may hold only real tensors, which {name} is not")
        if tensor.is_floating_point():
            return tensor.float()
        return tensor if tensor.dtype == torch.bool else tensor.long()

    return {name: stored(name, t).numpy(force=True) for name, t in model.state_dict().items()}


def activation_problems(model: nn.Module, x: Tensor) -> list[str]:
    """Probabilities that are read as logits would give wrong risks, and no error."""
    with torch.enable_grad(), in_mode(model, training=False):
        step = getattr(model(x), "grad_fn", None)
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    if step and step.name().startswith(("Sigmoid", "Softmax")):
        return ["The model ends in a sigmoid or a softmax. Return logits, and train on those."]
    return []
