"""Translations of whole layers and losses. See `translations` for their form."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wardsum.privacy.graph.builder import Builder, Operand, Value
from wardsum.privacy.graph.translations import Ints, Translation

_NO_REDUCTION, _MEAN = 0, 1


def _affine(g: Builder, x: Value, weight: Tensor | None, bias: Tensor | None, shape: Ints) -> Value:
    for operation, tensor in [("mul", weight), ("add", bias)]:
        if tensor is not None:
            x = g.call(operation, x, g.reshape(tensor, tuple(shape)))
    return x


def _per_channel(x: Tensor) -> Ints:
    return (x.shape[1], *[1] * (x.ndim - 2))


def _normalised(g: Builder, x: Tensor, groups: int, eps: float) -> Value:
    grouped = g.reshape(x, (groups, x.numel() // groups))
    return g.reshape(g.call("layer_norm", grouped, eps=eps), x.shape)


def _layer_norm(
    g: Builder, out: Tensor, x: Tensor, shape: Ints, weight: Any, bias: Any, eps: float, _: bool
) -> Value:
    return _affine(g, _normalised(g, x, x.numel() // math.prod(shape), eps), weight, bias, shape)


def _group_norm(
    g: Builder, out: Tensor, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: bool
) -> Value:
    return _affine(g, _normalised(g, x, len(x) * groups, eps), weight, bias, _per_channel(x))


def _instance_norm(
    g: Builder, out: Tensor, x: Tensor, weight: Any, bias: Any, *settings: Any
) -> Value:
    return _group_norm(g, out, x, x.shape[1], weight, bias, settings[-2], False)


def _pair(sizes: Ints, dimensions: int = 2, fill: int = 1) -> tuple[int, int]:
    return (sizes[0] if dimensions == 2 else fill, sizes[-1])


def _convolution(
    g: Builder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Value | None:
    stride, padding, dilation, transposed, _, groups = settings
    dimensions = x.ndim - 2
    if transposed and (dimensions, groups, max(dilation)) == (2, 1, 1):
        value = _transposed(g, out, x, weight, _pair(stride), _pair(padding))
        return value and _affine(g, value, None, bias, _per_channel(out))
    if transposed or dimensions > 2:
        return None
    planes = [
        g.reshape(tensor, (*tensor.shape[:2], *_pair(tensor.shape[2:], dimensions)))
        for tensor in (x, weight)
    ]
    value = g.call(
        "conv2d",
        *planes,
        stride=_pair(stride, dimensions),
        padding=_pair(padding, dimensions, 0),
        dilation=_pair(dilation, dimensions),
        groups=groups,
    )
    return _affine(g, value, None, bias, (len(weight), 1, 1))


def _transposed(
    g: Builder, out: Tensor, x: Tensor, weight: Tensor, stride: Ints, padding: Ints
) -> Value | None:
    """An ordinary convolution with the mirrored filter, over the input with zeros put between."""
    before, after, *window = weight.shape
    if any(pad >= side for pad, side in zip(padding, window, strict=True)):
        return None
    value = g.reshape(x, (1, len(x) * before, x.shape[2], 1, x.shape[3], 1))
    for axis, step in zip((3, 5), stride, strict=True):
        if step > 1:
            size = (*value.shape[:axis], step - 1, *value.shape[axis + 1 :])
            value = g.call("cat", value, g.call("expand", 0, size=size), dim=axis)
    value = g.reshape(value, (len(x), before, x.shape[2] * stride[0], x.shape[3] * stride[1]))
    taps = g.call("permute", g.reshape(weight, (before, after, math.prod(window))), dims=(2, 1, 0))
    taps = g.call("embedding", taps, torch.arange(math.prod(window) - 1, -1, -1))
    mirrored = g.reshape(g.call("permute", taps, dims=(1, 2, 0)), (after, before, *window))
    margins = tuple(side - 1 - pad for side, pad in zip(window, padding, strict=True))
    plain = {"stride": (1, 1), "dilation": (1, 1)}
    value = g.call("conv2d", value, mirrored, padding=margins, groups=1, **plain)
    for axis in (2, 3):
        value = g.call("slice", value, dim=axis, start=0, end=out.shape[axis], step=1)
    return value


def _enlarged(g: Builder, out: Tensor, x: Tensor, _: Any, *scales: Any) -> Value:
    """Nearest-neighbour upsampling. torch goes by a given factor, whatever size it rounds to."""
    *rest, height, width = x.shape
    is_fraction = any(scale and np.mod(scale, 1).any() for scale in scales)
    if is_fraction or out.shape[-2] % height or out.shape[-1] % width:
        raise ValueError("it can enlarge only by a whole factor")
    planes, down, across = math.prod(rest), out.shape[-2] // height, out.shape[-1] // width
    apart = g.reshape(x, (planes, height, 1, width, 1))
    return g.call("expand", apart, size=(planes, height, down, width, across))


def _images(g: Builder, x: Tensor) -> Value:
    return g.reshape(x, (1, math.prod(x.shape[:-2]), *x.shape[-2:]))


def _pool(
    name: str,
    g: Builder,
    out: Tensor,
    x: Tensor,
    size: Ints,
    stride: Ints,
    padding: Ints,
    *rest: Any,
) -> Value:
    if name == "max_pool2d":
        dilation, ceil_mode = rest
        plain = max(dilation) == 1
    else:
        ceil_mode, count_padding, divisor = rest
        plain = not divisor and (count_padding or not any(padding))
    if ceil_mode or not plain:
        raise ValueError("only its kernel_size, stride and padding can be set. Drop the others")
    window = {
        "kernel_size": _pair(size),
        "stride": _pair(stride or size),
        "padding": _pair(padding),
    }
    return g.call(name, _images(g, x), **window)


def _pool1d(
    g: Builder, out: Tensor, x: Tensor, size: Ints, stride: Ints, padding: Ints, *rest: Any
) -> Value:
    window = _pair(size, 1), _pair(stride or size, 1), _pair(padding, 1, 0)
    return _pool("max_pool2d", g, out, x, *window, *rest)


def _dropout(g: Builder, out: Tensor, x: Tensor, p: float, training: bool) -> Value:
    return g.call("dropout", x, p=p) if training and p else g.value(x)


def _channel_dropout(g: Builder, out: Tensor, x: Tensor, p: float, training: bool) -> Value:
    ones = torch.ones(len(x), *_per_channel(x))
    return g.call("mul", x, _dropout(g, out, ones, p, training))


def _embedding(
    g: Builder, out: Tensor, weight: Tensor, indices: Tensor, padding: int, scaled: bool, _: bool
) -> Value:
    if scaled:
        raise ValueError("it cannot scale gradients by frequency. Drop scale_grad_by_freq")
    value = g.call("embedding", weight, indices)
    if padding < 0:
        return value
    fixed = g.reshape(g.call("eq", indices, padding), (*indices.shape, 1))
    return g.call("where", fixed, g.call("detach", value), value)


def _negative_log_likelihood(
    g: Builder,
    out: Tensor,
    log_probabilities: Operand,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float = 0.0,
) -> Value:
    """A mean is over positions. torch's divides by the weights, which on one row cancels them."""
    terms = g.value(log_probabilities)
    axis = min(1, len(terms.shape) - 1)
    classes = terms.shape[axis]
    if weight is not None:
        spread = (classes, *[1] * (len(terms.shape) - axis - 1))
        terms = g.call("mul", terms, g.reshape(weight, spread))
    average = g.call("mean", terms, dim=(axis,))
    if target.is_floating_point():
        picked = g.call("sum", g.call("mul", terms, target), dim=(axis,))
    else:
        labels = g.reshape(target, average.shape)
        picked = g.call("gather", terms, labels, dim=axis)
    if smoothing:
        shares = g.call("mul", picked, 1 - smoothing), g.call("mul", average, smoothing)
        picked = g.call("add", *shares)
    # A class is never negative, but a mask's padding is.
    if ignored >= 0 or (math.prod(average.shape) > 1 and not target.is_floating_point()):
        picked = g.call("where", g.call("eq", labels, ignored), 0, picked)
    loss = g.call("neg", picked)
    if reduction == _NO_REDUCTION or math.prod(loss.shape) == 1:
        return loss
    return g.call("mean" if reduction == _MEAN else "sum", loss, dim=tuple(range(len(loss.shape))))


def _cross_entropy(g: Builder, out: Tensor, logits: Tensor, *settings: Any) -> Value:
    log_probabilities = g.call("log_softmax", logits, dim=min(1, logits.ndim - 1))
    return _negative_log_likelihood(g, out, log_probabilities, *settings)


LAYERS: dict[str, Translation] = {
    **{name: partial(_pool, name) for name in ("avg_pool2d", "max_pool2d")},
    "adaptive_avg_pool2d": lambda g, out, x, size: g.call(
        "adaptive_avg_pool2d", _images(g, x), output_size=_pair(size)
    ),
    "convolution": _convolution,
    "cross_entropy_loss": _cross_entropy,
    "dropout": _dropout,
    "embedding": _embedding,
    "feature_dropout": _channel_dropout,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "max_pool1d": _pool1d,
    "nll_loss_nd": _negative_log_likelihood,
    "upsample_nearest2d": _enlarged,
}
