"""The large matrix products of a step. On AMD's processors torch's own take twice as long.

NumPy's BLAS may round a matrix's lines differently from one another. So it is given one row's
matrices at a time, and a product that spans rows goes to oneDNN, which treats them alike.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from wardsum.privacy.graph.kernels import for_onednn
from wardsum.privacy.graph.operations import Shape

_CACHED_VALUES = 2**17
_ON_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def shared_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A layer whose weight all rows share, and that so takes no gradient."""
    if not _ON_X86 or torch.compiler.is_exporting():  # ONNX has no name for oneDNN's product.
        return functional.linear(x.contiguous(), weight, bias)
    result: Tensor = _OneDnnLinear.apply(x, weight.contiguous(), bias)  # type: ignore[no-untyped-call]
    return result


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _by_onednn(x, weight, bias if bias is None else bias.contiguous())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _by_onednn(gradient, context.weight.T, None), None, None


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise.default
    result: Tensor = linear(x.contiguous(), weight, bias, "none", [], "")
    return result


def filter_gradients(
    x: Tensor, output_gradient: Tensor, shape: Shape, rows: int, window: dict[str, Any]
) -> Tensor:
    """Each row's gradient of a convolution's filter, from stacks, with its channels last."""
    if rows == 1:  # Such a row is large, and its patches would not stay in the cache.
        whole: Tensor = conv2d_weight(x, shape, output_gradient, **for_onednn(shape, window))  # type: ignore[no-untyped-call]
        return whole.movedim(1, -1)
    groups, (_, channels, height, width) = window["groups"], shape
    (above, beside), (down, across) = window["padding"], window["dilation"]
    x = functional.pad(x.permute(0, 2, 3, 1), (0, 0, beside, beside, above, above))
    x = x.unfold(1, down * (height - 1) + 1, window["stride"][0])
    x = x.unfold(2, across * (width - 1) + 1, window["stride"][1])[..., ::down, ::across]
    # By row, image, the window's place down and across, group, channel, and place in the window.
    windows = torch.unflatten(torch.unflatten(x, 3, (groups, channels)), 0, (rows, -1)).numpy()
    by_row = output_gradient.reshape(rows, len(x) // rows, groups, -1, *windows.shape[2:4])
    outputs = by_row.permute(0, 2, 3, 1, 4, 5).flatten(3).numpy()
    gradients = np.empty((*outputs.shape[:3], height * width * channels), np.float32)
    step = max(_CACHED_VALUES // windows[0].size, 1)
    for start in range(0, rows, step):
        some = slice(start, start + step)
        np.matmul(outputs[some], _patches(windows[some]), out=gradients[some])
    return torch.from_numpy(gradients)


def _patches(windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """A matrix for each row and group, with a line for each window."""
    rows, *_, groups, channels, height, width = windows.shape
    size = height * width * channels
    if channels == 1:  # The copy is quick where it has long runs to take.
        return windows.transpose(0, 4, 5, 6, 7, 1, 2, 3).copy().reshape(rows, groups, size, -1).mT
    return windows.transpose(0, 4, 1, 2, 3, 6, 7, 5).copy().reshape(rows, groups, -1, size)
