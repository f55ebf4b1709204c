"""How every scan is shown: in 8 bits, and the way up that radiologists read it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Pixels = NDArray[np.uint8]  # height and width, then 3 if in colour

# DICOM's axes, which run to the patient's left, back and head.
LEFT, BACK, HEAD = np.eye(3)
# Where the view's "down" and "across" point, in a sagittal, a coronal and an axial plane.
_VIEWS = ((-HEAD, BACK), (-HEAD, LEFT), (BACK, LEFT))
_MAX_PIXELS = 80_000_000


class Decoded(NamedTuple):
    pixels: Pixels
    caveats: tuple[str, ...] = ()


def check_size(*sides: int) -> None:
    if np.prod(sides, dtype=float) > _MAX_PIXELS:
        raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels")


def stretched(values: NDArray[Any], window: tuple[float, float] | None = None) -> Pixels:
    """By the image's own range or window, never by that of other patients' images."""
    values = np.nan_to_num(np.asarray(values, dtype=np.float64), posinf=0, neginf=0)
    low, high = window or (values.min(), values.max())
    scaled = (values - low) * (255 / ((high - low) or 1))
    return np.asarray(scaled.clip(0, 255).round(), dtype=np.uint8)


def upright(plane: NDArray[Any], down: ArrayLike, across: ArrayLike) -> NDArray[Any]:
    """`down` and `across` are the unit directions of the plane's two axes, in DICOM's axes."""
    down, across = np.asarray(down, dtype=float), np.asarray(across, dtype=float)
    view_down, view_across = _VIEWS[int(np.abs(np.cross(down, across)).argmax())]
    as_stored = abs(down @ view_down) + abs(across @ view_across)
    if abs(across @ view_down) + abs(down @ view_across) > as_stored:
        plane, down, across = plane.swapaxes(0, 1), across, down
    if down @ view_down < 0:
        plane = plane[::-1]
    if across @ view_across < 0:
        plane = plane[:, ::-1]
    return plane
