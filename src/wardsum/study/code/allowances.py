"""Hooks that let an ordinary training function run on any site's rows, with any strategy."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def allow_batches_of_one(model: nn.Module) -> None:
    """One value has no variance, so BatchNorm then uses its running statistics."""
    paused: set[nn.Module] = set()

    def pause(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs and inputs[0].ndim > 1 and inputs[0][:, 0].numel() == 1:
            paused.add(layer.eval())

    def resume(layer: nn.Module, *_: object) -> None:
        if layer in paused:
            paused.remove(layer.train())

    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(pause)
            layer.register_forward_hook(resume)


def pull_toward_start(model: nn.Module, strength: float) -> None:
    """FedProx for any training function: its term is added to each gradient."""

    def pulled(weight: Tensor, start: Tensor, gradient: Tensor) -> Tensor:
        return gradient + strength * (weight.detach() - start)

    for weight in model.parameters():
        if weight.requires_grad:
            weight.register_hook(partial(pulled, weight, weight.detach().clone()))  # type: ignore[no-untyped-call]


def correct_gradients(model: nn.Module, corrections: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Scaffold for any training function. The answer keeps the mean of the gradients so far."""
    means = {
        name: correction.new_zeros(correction.shape) for name, correction in corrections.items()
    }
    seen = Counter[str]()

    def corrected(name: str, gradient: Tensor) -> Tensor:
        seen[name] += 1
        means[name] += (gradient.detach().to_dense() - means[name]) / seen[name]
        return corrections[name].to(gradient.dtype) + gradient

    for name in corrections:
        model.get_parameter(name).register_hook(partial(corrected, name))  # type: ignore[no-untyped-call]
    return means
