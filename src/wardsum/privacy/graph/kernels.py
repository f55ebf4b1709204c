"""What each allowed operation computes, on one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from wardsum.privacy.graph.operations import COMPARISONS, RULES, Shape, aligned

_TINY = 1e-37


def _indices(values: Tensor, count: int) -> Tensor:
    # The last clamp is on integers: float32 can round a limit up past the table's end.
    return values.detach().nan_to_num().clamp(0, count).long().clamp(max=count - 1)


def _embedding(weight: Tensor, indices: Tensor) -> Tensor:
    rows = weight.index_select(0, _indices(indices, len(weight)).reshape(-1))
    return rows.reshape(indices.shape + weight.shape[1:])


def _aligned(x: Tensor, *dims: int) -> Tensor:
    """A copy with the last dimensions padded with zeros to whole cache lines."""
    widths = [width for dim in dims for width in (0, aligned(x.shape[dim]) - x.shape[dim])]
    return functional.pad(x, widths)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    if weight.shape != (aligned(outputs), aligned(inputs)):
        weight = _aligned(weight, -1, -2)
    product = _aligned(x if x.ndim == 2 else x.reshape(-1, inputs), -1) @ weight.T
    # Even a view that changes nothing costs a call each way, and a small model is mostly calls.
    if outputs != aligned(outputs):
        product = product.narrow(-1, 0, outputs)
    if bias is not None:
        product = product + bias
    return product if x.ndim == 2 else product.reshape(*x.shape[:-1], outputs)


def _matmul(x: Tensor, other: Tensor) -> Tensor:
    product = _aligned(x, -1, -2) @ _aligned(other, -1, -2)
    return product.narrow(-2, 0, x.shape[-2]).narrow(-1, 0, other.shape[-1])


def _conv2d(x: Tensor, weight: Tensor, **window: Any) -> Tensor:
    # Under vmap, this gives each row its own copy of an image that all rows share.
    x = x + weight.new_zeros(())
    return torch.conv2d(x, weight, **for_onednn(weight.shape, window))


def for_onednn(shape: Shape, window: dict[str, Any]) -> dict[str, Any]:
    """torch's own kernel rounds by a row's address.

    torch takes it for an undilated 1x1 filter, and for an image that all rows share.
    """
    return window | {"dilation": (2, 2)} if shape[2:] == (1, 1) else window


def _max_pool2d(x: Tensor, **window: Any) -> Tensor:
    """With channels last, torch does not branch on values, so padding is no quicker than data."""
    channels_last = x.detach().permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    places: Tensor = torch.ops.aten.max_pool2d_with_indices(channels_last, **window)[1].contiguous()
    return x.flatten(2).gather(2, places.flatten(2)).view(places.shape)


def _within(x: Tensor, low: float, high: float = torch.finfo(torch.float32).max) -> Tensor:
    """Keep x where exp, log and sqrt are quick; elsewhere they take up to 40 times as long."""
    return x.nan_to_num().clamp(low, high)


def _pow(x: Tensor, exponent: float) -> Tensor:
    return (x if exponent == int(exponent) else _within(x, _TINY)).pow(float(exponent))


def _compare(operation: str, x: Tensor, other: Tensor) -> Tensor:
    truth: Tensor = getattr(torch, operation)(x, other)
    return truth.float()


_OWN: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_compare, name) for name in COMPARISONS},
    **{name: partial(getattr(torch, name), keepdim=True) for name in ("amax", "mean", "sum")},
    "cat": lambda *parts, dim: torch.cat(parts, dim),
    "conv2d": _conv2d,
    "dropout": lambda x, mask, p: x * mask,
    "embedding": _embedding,
    "exp": lambda x: _within(x, -87, 87).exp(),
    "linear": _linear,
    "log": lambda x: _within(x, _TINY).log(),
    "matmul": _matmul,
    "max_pool2d": _max_pool2d,
    "pow": _pow,
    "sqrt": lambda x: _within(x, _TINY).sqrt(),
    "gather": lambda x, index, dim: x.gather(dim, _indices(index, x.shape[dim])),
    "layer_norm": lambda x, eps: functional.layer_norm(x, x.shape[-1:], eps=eps),
    "where": lambda condition, x, other: torch.where(condition != 0, x, other),
}

KERNELS: dict[str, Callable[..., Tensor]] = {
    name: _OWN.get(name) or getattr(torch.ops.aten, name) for name in RULES
}
