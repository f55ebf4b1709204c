"""Decompositions for the operations whose own in torch are missing or leave the allow-list."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = accumulate(sizes)
    return [x.narrow(dim, end - size, size) for end, size in zip(ends, sizes, strict=True)]


def _max(x: Tensor, dim: Tensor | int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return x.amax()
    if isinstance(dim, Tensor):
        return x.maximum(dim)
    return x.amax(dim, keepdim), _argmax(x, dim, keepdim)


def _min(x: Tensor, dim: Tensor | int | None = None, keepdim: bool = False) -> Any:
    found = _max(-x, -dim if isinstance(dim, Tensor) else dim, keepdim)
    return (-found[0], found[1]) if isinstance(found, tuple) else -found


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        x, dim = x.flatten(), 0
    positions = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where(x == x.amax(dim, True), positions, x.shape[dim]).amin(dim, keepdim)


REWRITES: dict[str, Callable[..., Any]] = {
    "amin": lambda x, *arguments: -(-x).amax(*arguments),
    "argmax": _argmax,
    "max": _max,
    "min": _min,
    "split_with_sizes": _split,
}
