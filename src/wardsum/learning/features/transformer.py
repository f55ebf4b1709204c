"""DINOv2 (Oquab and others, 2023), frozen. It reads the published tensors by their own names."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from wardsum.learning.features.encoder import PATCH, Architecture
from wardsum.learning.imaging import as_imagenet

_EPSILON = 1e-6


class Transformer(nn.Module):
    """From grey or RGB images with pixels in [-1, 1] to the mean of their patches, at length 1."""

    def __init__(
        self, weights: Mapping[str, Tensor], architecture: Architecture, image: tuple[int, ...]
    ) -> None:
        super().__init__()
        self._weights, size = dict(weights), architecture.size
        self._heads, self._layers = architecture.heads, architecture.layers
        self._down, self._across = _resizing(image[1], size).T, _resizing(image[2], size)
        self._positions = _positions(weights["embeddings.position_embeddings"], size // PATCH)

    def forward(self, images: Tensor) -> Tensor:
        pixels = as_imagenet(self._down @ images @ self._across)
        projection = self._of("embeddings.patch_embeddings.projection")
        patches = functional.conv2d(pixels, *projection, stride=PATCH).flatten(2).transpose(1, 2)
        first = self._weights["embeddings.cls_token"].expand(images.shape[0], -1, -1)
        x = torch.cat([first, patches], 1) + self._positions
        for layer in range(self._layers):
            x = self._block(x, f"encoder.layer.{layer}")
        return functional.normalize(self._normalised(x, "layernorm")[:, 1:].mean(1))

    def one_by_one(self, images: Tensor) -> Tensor:
        """In a batch, an image's rounding could depend on its place, and so on other patients."""
        with torch.inference_mode():
            return torch.cat([self(image[None].clone()) for image in images])

    def _block(self, x: Tensor, name: str) -> Tensor:
        normal = self._normalised(x, f"{name}.norm1")
        query, key, value = (
            self._linear(normal, f"{name}.attention.attention.{part}")
            .reshape(*x.shape[:2], self._heads, x.shape[2] // self._heads)
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        attended = self._linear(mixed.flatten(2), f"{name}.attention.output.dense")
        x = x + self._weights[f"{name}.layer_scale1.lambda1"] * attended
        hidden = self._linear(self._normalised(x, f"{name}.norm2"), f"{name}.mlp.fc1")
        change = self._linear(functional.gelu(hidden), f"{name}.mlp.fc2")
        return x + self._weights[f"{name}.layer_scale2.lambda1"] * change

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, *self._of(name))

    def _normalised(self, x: Tensor, name: str) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self._of(name), _EPSILON)

    def _of(self, layer: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]


def _resizing(side: int, size: int) -> Tensor:
    """Bicubic resizing along one axis, as a matrix, which ONNX computes just as torch does."""
    each_pixel = torch.eye(side)[None, None]
    resized: Tensor = functional.interpolate(
        each_pixel, (side, size), mode="bicubic", antialias=True
    )
    return resized[0, 0]


def _positions(trained: Tensor, patches: int) -> Tensor:
    """The position embeddings, for a grid of so many patches a side."""
    side = math.isqrt(trained.shape[1] - 1)
    grid = trained[:, 1:].transpose(1, 2).reshape(1, -1, side, side)
    fitted = functional.interpolate(grid, (patches, patches), mode="bicubic")
    return torch.cat([trained[:, :1], fitted.flatten(2).transpose(1, 2)], 1)
