"""What each allowed operation computes, on one row."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from wardsum.privacy.graph.operations import COMPARISONS, RULES


def _indices(values: Tensor, count: int) -> Tensor:
    return values.detach().nan_to_num().clamp(0, count - 1).long()


def _embedding(weight: Tensor, indices: Tensor) -> Tensor:
    rows = weight.index_select(0, _indices(indices, len(weight)).reshape(-1))
    return rows.reshape(indices.shape + weight.shape[1:])


def _compare(operation: str, x: Tensor, other: Tensor) -> Tensor:
    truth: Tensor = getattr(torch, operation)(x, other)
    return truth.float()


_OWN: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_compare, name) for name in COMPARISONS},
    **{name: partial(getattr(torch, name), keepdim=True) for name in ("amax", "mean", "sum")},
    "cat": lambda *parts, dim: torch.cat(parts, dim),
    "dropout": lambda x, mask, p: x * mask,
    "embedding": _embedding,
    "gather": lambda x, index, dim: x.gather(dim, _indices(index, x.shape[dim])),
    "layer_norm": lambda x, eps: functional.layer_norm(x, x.shape[-1:], eps=eps),
    "where": lambda condition, x, other: torch.where(condition != 0, x, other),
}

KERNELS: dict[str, Callable[..., Tensor]] = {
    name: _OWN.get(name) or getattr(torch.ops.aten, name) for name in RULES
}
