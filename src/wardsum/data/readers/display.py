"""A decoded scan, and how a screen shows it: in 8 bits, the way up that radiologists read it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wardsum.data.geometry import Geometry, Turn

Shown = NDArray[np.uint8]
HOUNSFIELD = "HU"

# DICOM's axes, which run to the patient's left, back and head.
LEFT, BACK, HEAD = np.eye(3)
TO_DICOM_AXES = np.diag([-1.0, -1, 1, 1])  # from NIfTI's, and back
# Where the view's "down" and "across" point, in a sagittal, a coronal and an axial plane.
_VIEWS = ((-HEAD, BACK), (-HEAD, LEFT), (BACK, LEFT))
_MAX_PIXELS = 80_000_000
_MAX_VOXELS = 1 << 28


class Header(NamedTuple):
    """What decides which files make a row. Only DICOM states any of it."""

    is_dicom: bool = False
    patient: str = ""
    series: str = ""
    places: tuple[tuple[float, ...], ...] = ()  # of its frames, if they may be a volume's slices


class Scan(NamedTuple):
    values: NDArray[Any]  # channels, slices, rows and columns
    geometry: Geometry | None  # None for a slice that was cut from a volume
    shown: Shown | None = None  # a flat image in 8 bits, with the same axes
    caveats: tuple[str, ...] = ()
    unit: str | None = None  # None where the format does not say
    is_picture: bool = False  # it was made for a screen, and holds no measured values
    fits_a_screen: bool = False  # `shown` loses nothing, though it is no picture
    mask: NDArray[Any] | None = None  # the values in its file, with the axes of one channel

    @property
    def pixels(self) -> Shown:
        """`shown` as rows and columns, then 3 if in colour."""
        if self.shown is None:
            raise ValueError("it has no 8-bit form, so the schema needs `pixels`")
        return self.shown[0, 0] if len(self.shown) == 1 else np.moveaxis(self.shown[:, 0], 0, 2)


def check_size(*sides: int) -> None:
    if np.prod(sides, dtype=float) > _MAX_PIXELS:
        raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels")


def check_volume(*sides: int) -> None:
    if np.prod(sides, dtype=float) > _MAX_VOXELS:
        raise ValueError(f"it has more than {_MAX_VOXELS:,} voxels")


def stretched(values: NDArray[Any], window: tuple[float, float] | None = None) -> Shown:
    """By the image's own range or window, never by that of other patients' images."""
    values = np.nan_to_num(np.asarray(values, dtype=np.float64), posinf=0, neginf=0)
    low, high = window or (values.min(), values.max())
    scaled = (values - low) * (255 / ((high - low) or 1))
    return np.asarray(scaled.clip(0, 255).round(), dtype=np.uint8)


def in_slices(plane: NDArray[Any]) -> NDArray[Any]:
    """Rows, columns and perhaps colours, as a scan holds them."""
    return np.moveaxis(np.atleast_3d(plane), 2, 0)[:, None]


def is_whole(values: NDArray[Any]) -> bool:
    slices = (part for channel in values for part in channel)
    return values.dtype.kind != "f" or all((part == part.round()).all() for part in slices)


def upright(axes: tuple[int, int, int], down: ArrayLike, across: ArrayLike) -> Turn:
    """`down` and `across` are the unit directions of the last two axes, in DICOM's axes."""
    down, across = np.asarray(down, dtype=float), np.asarray(across, dtype=float)
    view_down, view_across = _VIEWS[int(np.abs(np.cross(down, across)).argmax())]
    as_stored = abs(down @ view_down) + abs(across @ view_across)
    if abs(across @ view_down) + abs(down @ view_across) > as_stored:
        axes, down, across = (axes[0], axes[2], axes[1]), across, down
    return Turn(axes, (False, bool(down @ view_down < 0), bool(across @ view_across < 0)))
