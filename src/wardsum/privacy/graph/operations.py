"""The allow-list: each operation, the options it takes, and the shape of its result.

Every value is a float32 tensor. Truth is 0 or 1, and an index is clamped where it is used, so no
operation can raise on a value. A rule raises ValueError for whatever its kernel would refuse.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, validate_call

Shape = tuple[int, ...]
MAX_SIZE = 2**24  # float32 holds every index below this exactly
Index = Annotated[int, Field(ge=0, le=MAX_SIZE)]
Size = Annotated[int, Field(ge=1, le=MAX_SIZE)]
Number = Annotated[float, Field(ge=-1e30, le=1e30)]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def aligned(size: int) -> int:
    """A matrix's side once it is padded to whole 64-byte cache lines."""
    return size + -size % 16


def _same(x: Shape, /) -> Shape:
    return x


def _broadcast(*shapes: Shape) -> Shape:
    columns = list(zip_longest(*map(reversed, shapes), fillvalue=1))
    require(all(len({1, *column}) <= 2 for column in columns), "the shapes do not broadcast")
    return tuple(max(column) for column in reversed(columns))


def _binary(x: Shape, other: Shape, /) -> Shape:
    return _broadcast(x, other)


def _where(condition: Shape, x: Shape, other: Shape, /) -> Shape:
    return _broadcast(condition, x, other)


def _pow(x: Shape, /, *, exponent: Number) -> Shape:
    return x


def _dropout(x: Shape, /, *, p: Annotated[float, Field(ge=0, lt=1)]) -> Shape:
    return x


def _reshape(x: Shape, /, *, shape: tuple[Size, ...]) -> Shape:
    require(math.prod(x) == math.prod(shape), "the number of values changes")
    return shape


def _expand(x: Shape, /, *, size: tuple[Size, ...]) -> Shape:
    require(_broadcast(x, size) == size, "the input does not expand to that size")
    return size


def _permute(x: Shape, /, *, dims: tuple[Index, ...]) -> Shape:
    require(sorted(dims) == list(range(len(x))), "dims is not a permutation")
    return tuple(x[dim] for dim in dims)


def _along(x: Shape, /, *, dim: Index) -> Shape:
    require(dim < len(x), "there is no such dimension")
    return x


def _resized(x: Shape, dim: int, size: int) -> Shape:
    return (*_along(x, dim=dim)[:dim], size, *x[dim + 1 :])


def _slice(x: Shape, /, *, dim: Index, start: Index, end: Size, step: Size) -> Shape:
    require(start < end <= _along(x, dim=dim)[dim], "the slice is empty or out of range")
    return _resized(x, dim, len(range(start, end, step)))


def _cat(*parts: Shape, dim: Index) -> Shape:
    require(len({_resized(part, dim, 1) for part in parts}) == 1, "the parts do not line up")
    return _resized(parts[0], dim, sum(part[dim] for part in parts))


def _reduce(x: Shape, /, *, dim: tuple[Index, ...]) -> Shape:
    require(dim and len(set(dim) & set(range(len(x)))) == len(dim), "dim is not valid")
    return tuple(1 if axis in dim else size for axis, size in enumerate(x))


def _linear(x: Shape, weight: Shape, bias: Shape | None = None, /) -> Shape:
    require(len(weight) == 2 and x[-1:] == weight[1:], "the weight does not fit the input")
    require(bias in (None, weight[:1]), "the bias does not fit the weight")
    return (*x[:-1], weight[0])


def _matmul(x: Shape, other: Shape, /) -> Shape:
    require(min(len(x), len(other)) >= 2 and x[-1] == other[-2], "the matrices do not fit")
    return (*_broadcast(x[:-2], other[:-2]), x[-2], other[-1])


def _windows(x: Shape, window: Shape, stride: Shape, padding: Shape) -> Shape:
    require(len(x) == 4, "the input is not (1, channels, height, width)")
    room = [size + 2 * pad - span for size, span, pad in zip(x[2:], window, padding, strict=True)]
    require(min(room) >= 0, "the window is larger than the input")
    return tuple(free // step + 1 for free, step in zip(room, stride, strict=True))


def _conv2d(
    x: Shape,
    weight: Shape,
    /,
    *,
    stride: tuple[Size, Size],
    padding: tuple[Index, Index],
    dilation: tuple[Size, Size],
    groups: Size,
) -> Shape:
    require(len(weight) == 4 and x[1:2] == (weight[1] * groups,), "the weight does not fit")
    require(weight[0] % groups == 0, "the groups do not divide the channels")
    window = tuple(gap * (size - 1) + 1 for gap, size in zip(dilation, weight[2:], strict=True))
    require(max(padding) <= max(window), "the padding is wider than the window")
    return (x[0], weight[0], *_windows(x, window, stride, padding))


def _pool2d(
    x: Shape,
    /,
    *,
    kernel_size: tuple[Size, Size],
    stride: tuple[Size, Size],
    padding: tuple[Index, Index],
) -> Shape:
    fits = all(2 * pad <= size for pad, size in zip(padding, kernel_size, strict=True))
    require(fits, "the padding is over half the window")
    return (*x[:2], *_windows(x, kernel_size, stride, padding))


def _adaptive_pool2d(x: Shape, /, *, output_size: tuple[Size, Size]) -> Shape:
    require(len(x) == 4, "the input is not (1, channels, height, width)")
    return (*x[:2], *output_size)


def _layer_norm(x: Shape, /, *, eps: Annotated[Number, Field(ge=0)]) -> Shape:
    return _along(x, dim=0)


def _gelu(x: Shape, /, *, approximate: Literal["none", "tanh"]) -> Shape:
    return x


def _embedding(weight: Shape, indices: Shape, /) -> Shape:
    return (*indices, *_along(weight, dim=0)[1:])


def _gather(x: Shape, index: Shape, /, *, dim: Index) -> Shape:
    require(_resized(x, dim, 1) == _resized(index, dim, 1), "the index does not fit the input")
    return index


UNARY = (
    *("abs", "detach", "exp", "expm1", "floor", "log", "log1p", "log_sigmoid", "neg"),
    *("relu", "sigmoid", "sign", "silu", "sqrt", "tanh", "trunc"),
)
COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
BINARY = ("add", "div", "maximum", "minimum", "mul", "sub", *COMPARISONS)

RULES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(UNARY, _same),
    **dict.fromkeys(BINARY, _binary),
    **dict.fromkeys(("amax", "mean", "sum"), _reduce),
    **dict.fromkeys(("log_softmax", "softmax"), _along),
    **dict.fromkeys(("avg_pool2d", "max_pool2d"), _pool2d),
    "adaptive_avg_pool2d": _adaptive_pool2d,
    "cat": _cat,
    "conv2d": _conv2d,
    "dropout": _dropout,
    "embedding": _embedding,
    "expand": _expand,
    "gather": _gather,
    "gelu": _gelu,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "matmul": _matmul,
    "permute": _permute,
    "pow": _pow,
    "reshape": _reshape,
    "slice": _slice,
    "where": _where,
}


@cache
def checked_rule(operation: str) -> Callable[..., Shape]:
    """The operation's rule, which first holds its arguments to their annotations."""
    require(operation in RULES, "the operation is not allowed")
    return validate_call(config=ConfigDict(strict=True))(RULES[operation])
