"""Images at their own depth: what sites must agree on, and how values become a model's inputs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.schema import ImageShape, Pixels, Schema, describe_image


def joint_images(schemas: Iterable[Schema]) -> tuple[ImageShape | None, Pixels | None]:
    """The first site's images, with room for every site's slices and values."""
    held = [(schema.image, schema.pixels) for schema in schemas if schema.image]
    if not held:
        return None, None
    shape, pixels = held[0]
    if len(shape) == 4:
        shape = (shape[0], max(own[1] for own, _ in held if len(own) == 4), *shape[2:])
    if pixels:
        measured = [own for _, own in held if own]
        pixels = pixels.changed(
            type="float32",
            range=(min(own.range[0] for own in measured), max(own.range[1] for own in measured)),
            unit=max(own.unit for own in measured),
            channels=max(own.channels for own in measured),
        )
    return shape, pixels


def image_mismatches(shape: ImageShape | None, pixels: Pixels | None, schema: Schema) -> list[str]:
    if not shape or (schema.image and _fits(schema.image, shape) and _alike(schema.pixels, pixels)):
        return []
    held = "it has no images"
    if schema.image:
        held = f"its images are {describe_image(schema.image, schema.pixels)}"
    return [f"{held}; the study needs {describe_image(shape, pixels)}"]


def _fits(own: ImageShape, wanted: ImageShape) -> bool:
    """Only the depth may be less."""
    same = len(own) == len(wanted) and (own[0], own[-2:]) == (wanted[0], wanted[-2:])
    return same and own[1] <= wanted[1]


def _alike(own: Pixels | None, wanted: Pixels | None) -> bool:
    if not (own and wanted):
        return own is wanted
    units = {pixels.unit.casefold() for pixels in (own, wanted) if pixels.unit}
    orders = {tuple(map(str.casefold, p.channels)) for p in (own, wanted) if p.channels}
    return own.spacing == wanted.spacing and len(units) < 2 and len(orders) < 2


def scaled(values: Any, pixels: Pixels) -> Any:
    """From the range onto -1 to 1. What lies beyond the range stays beyond."""
    low, high = pixels.range
    return (values.astype(np.float32) - np.float32(low)) * np.float32(2 / (high - low)) - 1


def deepened(images: NDArray[Any], shape: ImageShape) -> NDArray[Any]:
    """Volumes padded to a study's depth as a site pads them: with each channel's lowest value."""
    if images.shape[1:] == shape:
        return images
    padded = np.empty((len(images), *shape), images.dtype)
    padded[:] = images.min(axis=(2, 3, 4), keepdims=True)
    padded[:, :, : images.shape[2]] = images
    return padded
