"""What a dataset declares about its images and their masks."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from wardsum.data.schema.names import Level, listed, repeated, spelled
from wardsum.record import Record
from wardsum.text import counted, visible

MAX_SIDE = 1024
MAX_CHANNELS = 16
MAX_VOXELS = 1 << 27  # of one stored scan, in all its channels
MAX_MASK_LEVELS = 128
MARKED = "marked"  # the column that says whether a row's mask marks anything

PixelType = Literal["uint8", "int16", "uint16", "float32"]
LIMITS: dict[PixelType, tuple[int, int]] = {
    "uint8": (0, 255),
    "int16": (-32_768, 32_767),
    "uint16": (0, 65_535),
}
_Value = Annotated[float, Field(ge=-1e30, le=1e30)]
_Millimetres = Annotated[float, Field(ge=1e-4, le=1e3)]


def _within_limits(shape: tuple[int, ...]) -> tuple[int, ...]:
    if shape[0] > MAX_CHANNELS or math.prod(shape) > MAX_VOXELS:
        raise ValueError(f"an image may have {MAX_CHANNELS} channels and {MAX_VOXELS:,} values")
    return shape


# Channels, then depth for a volume, then height and width.
ImageShape = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_SIDE)], ...],
    Field(min_length=3, max_length=4),
    AfterValidator(_within_limits),
]


class Pixels(Record):
    """Values as they were measured. Images without this are 8-bit, as a screen shows them."""

    range: tuple[_Value, _Value]  # a model reads it as -1 to 1; values beyond it are kept
    type: PixelType = "float32"
    unit: str = Field(default="", max_length=40)
    # Between slices, rows and columns. Without it, slices are resized and their number is kept.
    spacing: tuple[_Millimetres, _Millimetres, _Millimetres] | None = None
    channels: tuple[Level, ...] = Field(default=(), max_length=MAX_CHANNELS)  # their names

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.range[0] >= self.range[1]:
            raise ValueError("pixels need range = [low, high]")
        return self

    @property
    def limits(self) -> tuple[float, float]:
        """What the type can hold."""
        return LIMITS.get(self.type, (-1e30, 1e30))

    def describe(self) -> str:
        low, high = map(spelled, self.range)
        parts = [f"values from {low} to {high} {visible(self.unit)}".rstrip()]
        if self.spacing:
            parts.append(f"voxels of {' x '.join(map(spelled, self.spacing[::-1]))} mm")
        if self.channels:
            parts.append(f"channels {listed(self.channels, MAX_CHANNELS)}")
        return ", ".join(parts)


class Mask(Record):
    """A table holds each voxel's place in `levels`, and a file its number in `values`.

    The first level is the background.
    """

    levels: tuple[Level, ...] = Field(min_length=2, max_length=MAX_MASK_LEVELS)
    values: tuple[Annotated[int, Field(ge=0, le=65_535)], ...]

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if len(self.values) != len(self.levels):
            raise ValueError("a mask needs one value for each level")
        if twice := repeated(self.levels) or repeated(map(str, self.values)):
            raise ValueError(f"the mask lists {listed(twice)} twice")
        return self

    def describe(self) -> str:
        pairs = zip(self.levels, self.values, strict=True)
        return ", ".join(f"{listed([level])} ({value})" for level, value in pairs)


class Imaging(NamedTuple):
    """All that a schema says of its images."""

    shape: ImageShape
    pixels: Pixels | None = None
    mask: Mask | None = None


def check_imaging(shape: ImageShape | None, pixels: Pixels | None, mask: Mask | None) -> None:
    if not shape:
        if pixels or mask:
            raise ValueError("`pixels` and `mask` need `image`")
    elif not pixels:
        if shape[0] not in (1, 3) or len(shape) == 4:
            raise ValueError("a volume, or an image that is neither grey nor RGB, needs `pixels`")
    elif pixels.spacing and len(shape) == 3:
        raise ValueError("only a volume has a spacing")
    elif len(pixels.channels) not in (0, shape[0]):
        raise ValueError("`pixels` must name every channel or none")


def describe_image(shape: tuple[int, ...], pixels: Pixels | None = None) -> str:
    channels, *depth, height, width = shape
    size = f"{width} x {height} pixels"
    if depth:
        size += f" by up to {counted(depth[0], 'slice')}"
    colours = {1: "grey"} if pixels else {1: "grey", 3: "colour"}
    parts = [size, colours.get(channels, f"{channels} channels")]
    return ", ".join([*parts, pixels.describe()] if pixels else parts)
