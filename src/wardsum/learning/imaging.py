"""Preparing and augmenting batches of images with pixels in [-1, 1]. Each is treated alone."""

import math

import torch
from torch import Tensor, nn

_LEVELS = 256
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resize(x: Tensor, side: int) -> Tensor:
    if x.shape[2:] == (side, side):
        return x
    shrinks = max(x.shape[2:]) > side
    resized: Tensor = nn.functional.interpolate(x, (side, side), mode="bilinear", antialias=shrinks)
    return resized


def as_imagenet(x: Tensor) -> Tensor:
    """Normalised as public networks expect. Broadcasting turns a grey image into three channels."""
    mean, deviation = x.new_tensor([_IMAGENET_MEAN, _IMAGENET_DEVIATION])[..., None, None]
    normalised: Tensor = ((x + 1) / 2 - mean) / deviation
    return normalised


def stretch(x: Tensor) -> Tensor:
    """Move the darkest pixel to -1 and the brightest to 1."""
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    return 2 * (x - low) / (high - low).clamp(min=1e-6) - 1


def blur(x: Tensor, sigma: float) -> Tensor:
    """A Gaussian filter, with `sigma` in pixels."""
    radius = math.ceil(2 * sigma)
    bell = (-((torch.arange(-radius, radius + 1).to(x) / sigma) ** 2) / 2).softmax(0)
    kernel = torch.outer(bell, bell).expand(x.shape[1], 1, -1, -1)
    padded = nn.functional.pad(x, [radius] * 4, mode="replicate")
    return nn.functional.conv2d(padded, kernel, groups=x.shape[1])


def equalise(x: Tensor) -> Tensor:
    """Histogram equalisation over 256 levels."""
    levels = ((x.flatten(1) + 1) * (_LEVELS - 1) / 2).round().long().clamp(0, _LEVELS - 1)
    counts = x.new_zeros(len(x), _LEVELS).scatter_add_(1, levels, torch.ones_like(x.flatten(1)))
    return stretch(counts.cumsum(1).gather(1, levels).view(x.shape))


def augment(
    x: Tensor, *, degrees: float = 10, zoom: float = 0.1, shift: float = 0.05, flip: bool = False
) -> Tensor:
    """Rotate, zoom, shift and mirror at random. `zoom` and `shift` are shares of a side."""
    turn, scale, across, down, mirror = 2 * torch.rand(5, len(x), device=x.device) - 1
    angle, scale = turn * math.radians(degrees), 1 + scale * zoom
    cos, sin = scale * angle.cos(), scale * angle.sin()
    sign = torch.where(flip & (mirror < 0), -1, 1)
    # The grid runs from -1 to 1 on both axes, whatever their lengths.
    aspect = x.shape[2] / x.shape[3]
    matrix = [
        sign * cos,
        -sin * aspect,
        2 * shift * across,
        sign * sin / aspect,
        cos,
        2 * shift * down,
    ]
    grid = nn.functional.affine_grid(
        torch.stack(matrix, 1).view(-1, 2, 3), list(x.shape), align_corners=False
    )
    return nn.functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
