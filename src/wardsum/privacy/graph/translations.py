"""How torch's operations are written in the allowed ones.

A translation gets the builder, torch's own result, and the operation's arguments in schema order
with defaults filled in. Its result is reshaped to match torch's. None means that it does not cover
this case, which is then left to torch's decompositions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wardsum.privacy.graph.builder import Builder, Operand, Value
from wardsum.privacy.graph.operations import BINARY, UNARY

Translation = Callable[..., Value | None]
Ints = Sequence[int]


def _direct(name: str, g: Builder, out: Tensor, *operands: Operand | None) -> Value:
    return g.call(name, *(operand for operand in operands if operand is not None))


def _unchanged(g: Builder, out: Tensor, x: Tensor, *_: Any) -> Value | None:
    return g.value(x) if out.dtype == x.dtype else None


def _cast(g: Builder, out: Tensor, x: Tensor, *_: Any) -> Value:
    if out.dtype == torch.bool:
        return g.call("ne", x, 0)
    whole = x.is_floating_point() and not out.is_floating_point()
    return g.call("trunc", x) if whole else g.value(x)


def _add(name: str, g: Builder, out: Tensor, x: Tensor, other: Operand, alpha: float) -> Value:
    value = g.call(name, x, other if alpha == 1 else g.call("mul", other, alpha))
    return g.call("ne", value, 0) if out.dtype == torch.bool else value


def _div(g: Builder, out: Tensor, x: Tensor, other: Operand, rounding: str | None = None) -> Value:
    value = g.call("div", x, other)
    return g.call(rounding, value) if rounding else value


def _pow(g: Builder, out: Tensor, x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, int | float):
        return g.call("pow", x, exponent=exponent)
    return g.call("exp", g.call("mul", g.call("log", x), exponent))


def _logical(name: str, g: Builder, out: Tensor, x: Tensor, other: Operand) -> Value | None:
    truths = g.call("ne", x, 0), g.call("ne", other, 0)
    return g.call(name, *truths) if out.dtype == torch.bool else None


def _not(g: Builder, out: Tensor, x: Tensor) -> Value | None:
    return g.call("eq", x, 0) if out.dtype == torch.bool else None


def _clamp(g: Builder, out: Tensor, x: Tensor, low: Operand | None, high: Operand | None) -> Value:
    value = g.value(x)
    for beyond, limit in [("lt", low), ("gt", high)]:
        if limit is not None:
            value = g.call("where", g.call(beyond, value, limit), limit, value)
    return value


def _reduce(
    name: str, g: Builder, out: Tensor, x: Tensor, dims: Ints | None = None, *_: Any
) -> Value:
    if not x.ndim:
        return g.value(x)
    axes = dims if isinstance(dims, Sequence) and dims else range(x.ndim)
    return g.call(name, x, dim=tuple(axis % x.ndim for axis in axes))


def _variance(
    g: Builder, out: Tensor, x: Tensor, dims: Any = None, correction: Any = None, *_: Any
) -> Value:
    if isinstance(dims, bool):
        dims, correction = None, dims
    centred = g.call("sub", x, _reduce("mean", g, out, x, dims))
    squares = g.call("mul", centred, centred)
    axes = tuple(axis % x.ndim for axis in dims or range(x.ndim))
    count = x.numel() // out.numel() - (1 if correction is None else correction)
    return g.call("div", g.call("sum", squares, dim=axes), count)


def _along(name: str, g: Builder, out: Tensor, x: Tensor, dim: int, *_: Any) -> Value:
    return g.call(name, x, dim=dim % x.ndim)


def _slice(
    g: Builder, out: Tensor, x: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return g.call("slice", x, dim=dim % x.ndim, start=start, end=end, step=step)


def _select(g: Builder, out: Tensor, x: Tensor, dim: int, index: int) -> Value:
    return _slice(g, out, x, dim, index, index + 1 or None, 1)


def _take(g: Builder, x: Tensor, dim: int, indices: Operand) -> Value:
    """The entries of `x` at `indices` along one dimension."""
    order = (dim, *(axis for axis in range(x.ndim) if axis != dim))
    flat = g.reshape(indices, (math.prod(g.value(indices).shape),))
    if dim == 0:
        return g.call("embedding", x, flat)
    taken = g.call("embedding", g.call("permute", x, dims=order), flat)
    return g.call("permute", taken, dims=tuple(map(order.index, range(x.ndim))))


def _index(g: Builder, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Value | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(index.dtype == torch.bool for _, index in given):
        raise ValueError("a mask gives it a shape that depends on values. Use torch.where")
    wrapped = [
        g.call("add", index, g.call("mul", g.call("lt", index, 0), x.shape[dim]))
        for dim, index in given
    ]
    if len(given) == 1:
        return _take(g, x, given[0][0], wrapped[0])
    if len(given) != len(indices):
        return None
    flat = wrapped[0]
    for size, index in zip(x.shape[1:], wrapped[1:], strict=False):
        flat = g.call("add", g.call("mul", flat, size), index)
    rows = math.prod(x.shape[: len(given)])
    return g.call("embedding", g.reshape(x, (rows, x.numel() // rows)), flat)


def _pad(g: Builder, out: Tensor, x: Tensor, widths: Ints, fill: float) -> Value | None:
    if min(widths) < 0:
        return None
    value = g.value(x)
    for dim, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2], strict=False):
        start, end = (
            [g.call("expand", fill, size=(*value.shape[:dim], width, *value.shape[dim + 1 :]))]
            if width
            else []
            for width in (before, after)
        )
        value = g.call("cat", *start, value, *end, dim=dim)
    return value


def _matmul(g: Builder, out: Tensor, x: Tensor, other: Tensor) -> Value:
    left = g.reshape(x, (1, *x.shape)) if x.ndim == 1 else x
    right = g.reshape(other, (*other.shape, 1)) if other.ndim == 1 else other
    return g.call("matmul", left, right)


TRANSLATIONS: dict[str, Translation] = {
    **{name: partial(_direct, name) for name in (*UNARY, *BINARY, "linear", "where")},
    **dict.fromkeys(("alias", "clone", "squeeze", "unsqueeze", "view", "_unsafe_view"), _unchanged),
    **dict.fromkeys(("bmm", "dot", "matmul", "mm", "mv"), _matmul),
    **{name: partial(_add, name) for name in ("add", "sub")},
    **{name: partial(_reduce, name) for name in ("amax", "mean", "sum")},
    **{name: partial(_along, name) for name in ("log_softmax", "softmax")},
    **dict.fromkeys(("bitwise_and", "logical_and"), partial(_logical, "minimum")),
    **dict.fromkeys(("bitwise_or", "logical_or"), partial(_logical, "maximum")),
    **dict.fromkeys(("bitwise_not", "logical_not"), _not),
    **dict.fromkeys(("clamp", "hardtanh"), _clamp),
    **dict.fromkeys(("to", "_to_copy"), _cast),
    "cat": lambda g, out, parts, dim: g.call("cat", *parts, dim=dim % out.ndim),
    "constant_pad_nd": _pad,
    "div": _div,
    "expand": lambda g, out, x, *_: g.call("expand", x, size=tuple(out.shape)),
    "floor_divide": partial(_div, rounding="floor"),
    "gather": lambda g, out, x, dim, index, _: g.call("gather", x, index, dim=dim % x.ndim),
    "gelu": lambda g, out, x, approximate: g.call("gelu", x, approximate=approximate),
    "index": _index,
    "index_select": lambda g, out, x, dim, index: _take(g, x, dim % x.ndim, index),
    "one_hot": lambda g, out, x, _: g.call(
        "eq", g.reshape(x, (*x.shape, 1)), torch.arange(out.shape[-1])
    ),
    "permute": lambda g, out, x, dims: g.call("permute", x, dims=tuple(d % x.ndim for d in dims)),
    "pow": _pow,
    "reciprocal": lambda g, out, x: g.call("div", 1, x),
    "rsqrt": lambda g, out, x: g.call("div", 1, g.call("sqrt", x)),
    "select": _select,
    "slice": _slice,
    "std": lambda g, *arguments: g.call("sqrt", _variance(g, *arguments)),
    "var": _variance,
}
