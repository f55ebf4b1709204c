"""The slices of a DICOM series, or the frames of an enhanced file, as one volume."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import dcmread

from wardsum.data.geometry import Affine, Geometry, Turn
from wardsum.data.readers.dicom import (
    BURNED_IN,
    adopt_frame_tags,
    affine_of,
    frames_in,
    measured,
    unit_of,
)
from wardsum.data.readers.display import Scan, check_volume

_SAME_PLACE = 0.2  # of the gap between slices, since headers round their positions
_SAME_STEP = 1e-3


class _Slice(NamedTuple):
    values: NDArray[Any]  # rows and columns
    affine: Affine
    unit: str


def read_series(paths: Sequence[Path]) -> Scan:
    """In order of place, whatever the files' names and instance numbers say."""
    slices: list[_Slice] = []
    caveats: set[str] = set()
    for path in paths:
        slices += _slices(path, len(paths), caveats)
    first = slices[0]
    if len(slices) == 1:
        raise ValueError("it is a single slice, not a volume")
    if any(
        piece.values.shape != first.values.shape
        or not np.allclose(piece.affine[:3, :2], first.affine[:3, :2], rtol=0, atol=_SAME_STEP)
        for piece in slices
    ):
        raise ValueError("the slices of its series differ in size, spacing or direction")
    slices.sort(key=lambda piece: piece.affine[:3, 3] @ first.affine[:3, 2])
    affine = _stacked(slices)
    voxels = np.stack([piece.values for piece in slices]).T
    geometry = Geometry(voxels.shape, Turn.of_volume(affine), affine)
    return Scan(geometry.turn.applied(voxels[None]), geometry, None, tuple(caveats), first.unit)


def _slices(path: Path, files: int, caveats: set[str]) -> Iterator[_Slice]:
    tags = dcmread(path, stop_before_pixels=True)
    count = int(tags.get("NumberOfFrames") or 1)
    check_volume(files, count, tags.Rows, tags.Columns)
    if tags.SamplesPerPixel != 1 or tags.PhotometricInterpretation == "PALETTE COLOR":
        raise ValueError("its series is in colour, and so holds no measured values")
    if tags.get("BurnedInAnnotation") == "YES":
        caveats.add(BURNED_IN)
    for frame, stored in enumerate(frames_in(path, tags, range(count))):
        adopt_frame_tags(tags, frame)
        if (affine := affine_of(tags)) is None:
            raise ValueError("a slice of it states no position, direction or pixel spacing")
        yield _Slice(measured(stored, tags), affine, unit_of(tags))


def _stacked(slices: Sequence[_Slice]) -> Affine:
    """The step between slices comes from their places, so a tilted gantry's shear is kept."""
    affine = slices[0].affine.copy()
    places = np.array([piece.affine[:3, 3] for piece in slices])
    gaps = np.diff(places @ affine[:3, 2])
    if gaps.min() < _SAME_STEP:
        raise ValueError("its series has several slices at one place, such as phases or copies")
    affine[:3, 2] = (places[-1] - places[0]) / len(gaps)
    strays = places - places[0] - np.outer(range(len(places)), affine[:3, 2])
    if np.linalg.norm(strays, axis=1).max() > _SAME_PLACE * gaps.mean():
        raise ValueError(
            f"its slices are unevenly placed, {gaps.min():.3g} to {gaps.max():.3g} mm apart, "
            "so some may be missing"
        )
    return affine
