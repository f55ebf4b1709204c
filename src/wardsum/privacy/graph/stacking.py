"""Applying an operation that is defined on one row to every row of a chunk.

A value that differs by row is a stack: the rows' values, joined along their first dimension. Most
kernels treat the entries of that dimension apart, and so take a stack as it is. Any other call goes
through `vmap`, which costs more. Either way, a row's result comes from that row alone.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from wardsum.privacy.graph.kernels import KERNELS
from wardsum.privacy.graph.operations import BINARY, UNARY, Shape, aligned
from wardsum.privacy.graph.products import shared_linear
from wardsum.privacy.graph.spec import Call

_ELEMENTWISE = {*UNARY, *BINARY, "dropout", "gelu", "pow", "where"}
_ALONG_DIM = {"amax", "cat", "gather", "log_softmax", "mean", "slice", "softmax", "sum"}
_LAYERS = {"adaptive_avg_pool2d", "avg_pool2d", "conv2d", "layer_norm", "linear", "max_pool2d"}


def stack_shape(shape: Shape, rows: int) -> Shape:
    return (rows * shape[0], *shape[1:]) if shape else (rows,)


def repeated(tensor: Tensor, rows: int) -> Tensor:
    """The stack in which every row has this value."""
    return tensor.expand(rows, *tensor.shape).reshape(stack_shape(tensor.shape, rows))


def stacked_kernel(
    call: Call, inputs: list[Shape], stacked: list[bool], result: Shape, rows: int
) -> Callable[..., Tensor]:
    """The call as a function of its inputs. Those marked `stacked` are stacks; rows share the rest.

    It returns a stack if it is given any. `inputs` and `result` are the shapes for one row.
    """
    kernel = partial(KERNELS[call.operation], **call.options)
    if not any(stacked):
        return kernel
    shape = stack_shape(result, rows)
    if call.operation == "reshape":
        return lambda x: x.reshape(shape)
    if call.operation in _ELEMENTWISE and result[:1] == (1,):
        # A stack of lower rank gains the dimensions that broadcasting would give each row.
        lifted = {
            place: (rows, *[1] * (len(result) - len(own) - 1), *own)
            for place, own in enumerate(inputs)
            if stacked[place] and len(own) < len(result)
        }
        return partial(_on_reshaped, kernel, lifted) if lifted else kernel
    if _keeps_rows_apart(call, inputs, stacked, result):
        return _linear if call.operation == "linear" else kernel
    mapped = torch.vmap(kernel, tuple(0 if stack else None for stack in stacked))
    by_row = {place: (rows, *own) for place, own in enumerate(inputs) if stacked[place]}
    return lambda *values: _on_reshaped(mapped, by_row, *values).reshape(shape)


def _on_reshaped(
    kernel: Callable[..., Tensor], shapes: dict[int, Shape], *values: Tensor
) -> Tensor:
    return kernel(*(x.reshape(shapes[i]) if i in shapes else x for i, x in enumerate(values)))


def _keeps_rows_apart(call: Call, inputs: list[Shape], stacked: list[bool], result: Shape) -> bool:
    if call.operation in _ELEMENTWISE:
        # Broadcasting must keep each stack's first dimension first, and spread the rest over it.
        return all(
            len(shape) == len(result) and shape[:1] == result[:1]
            if stack
            else len(shape) < len(result) or shape[:1] in [(), (1,)]
            for shape, stack in zip(inputs, stacked, strict=True)
        )
    if call.operation in _ALONG_DIM:
        dim = call.options["dim"]
        return all(stacked) and 0 not in (dim if isinstance(dim, tuple) else (dim,))
    return call.operation in _LAYERS and len(inputs[0]) > 1 and not any(stacked[1:])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Rows that fill whole cache lines are aligned alike without a padded copy."""
    if any(side != aligned(side) for side in weight.shape):
        return KERNELS["linear"](x, weight, bias)
    return shared_linear(x, weight, bias)
