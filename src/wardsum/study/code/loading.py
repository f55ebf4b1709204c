"""Turning a study's source into a model. Sites do this only inside the sandbox."""

from types import ModuleType

import torch

from wardsum.study.code.importing import Program
from wardsum.study.code.source import Code
from wardsum.study.tensors import Tensors


def load_module(code: Code) -> ModuleType:
    return Program(code).main


def build_model(
    module: ModuleType, code: Code, input_shape: tuple[int, ...], classes: int
) -> torch.nn.Module:
    model = getattr(module, code.model)(model_inputs(input_shape), classes)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{code.model} returned a {type(model).__name__}, not a torch.nn.Module")
    return model


def model_inputs(input_shape: tuple[int, ...]) -> int | tuple[int, ...]:
    """A number for a table; channels, height and width for images."""
    return input_shape[0] if len(input_shape) == 1 else input_shape


def to_torch(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}


def weights_of(model: torch.nn.Module) -> Tensors:
    return {
        name: (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
        for name, tensor in model.state_dict().items()
    }
