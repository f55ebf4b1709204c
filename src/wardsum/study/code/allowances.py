"""What lets an ordinary training function run on any site's rows, and within one process."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader

_NO_WORKERS = {
    "num_workers": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
    "timeout": 0,
}


@contextmanager
def loaders_without_workers() -> Iterator[None]:
    """The sandbox starts no process, so a DataLoader does its workers' part itself."""
    original = DataLoader.__init__

    @wraps(original)
    def without_workers(*arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        given.update(_NO_WORKERS)
        original(**given)

    DataLoader.__init__ = without_workers  # type: ignore[method-assign]
    try:
        yield
    finally:
        DataLoader.__init__ = original  # type: ignore[method-assign]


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
