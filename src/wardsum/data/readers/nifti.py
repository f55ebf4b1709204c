"""A NIfTI file's voxels, whole or as the one slice that a screen shows."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from wardsum.data.geometry import Geometry, Turn
from wardsum.data.readers.display import (
    TO_DICOM_AXES,
    Scan,
    check_size,
    check_volume,
    stretched,
    upright,
)
from wardsum.data.schema.imaging import MAX_CHANNELS

_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}
_UNORIENTED = "A NIfTI file states no orientation, so its left and right may be swapped."


def is_one_slice(path: Path) -> bool:
    volume: Any = nibabel.load(path)
    return 1 in _sides(volume) and set(volume.shape[3:]) <= {1}


def read_nifti(path: Path) -> Scan:
    """A fourth axis holds channels, as in the Medical Segmentation Decathlon."""
    volume: Any = nibabel.load(path, mmap=False)
    sides, channels = _sides(volume), int(np.prod(volume.shape[3:]))
    if channels > MAX_CHANNELS:
        raise ValueError(f"it has {channels} channels or time points; {MAX_CHANNELS} may be read")
    check_volume(*volume.shape)
    if not np.isfinite(volume.affine).all() or not np.linalg.det(volume.affine):
        raise ValueError("its affine does not say where its voxels lie")
    stored = volume.dataobj
    if stored.dtype.names:
        voxels = structured_to_unstructured(np.asarray(stored))[..., :3]
    elif stored.dtype.kind == "c":
        raise ValueError("its voxels are complex numbers")
    else:
        whole = stored.dtype.kind in "iu" and (stored.slope, stored.inter) == (1, 0)
        voxels = np.asarray(stored, stored.dtype.newbyteorder("=") if whole else np.float32)
    turn = _slice_turn(volume, sides.index(1)) if 1 in sides else Turn.of_volume(volume.affine)
    unit = _MILLIMETRES.get(volume.header.get_xyzt_units()[0], 1)
    geometry = Geometry(sides, turn, volume.affine, volume.header, unit)
    scan = Scan(turn.applied(np.moveaxis(voxels.reshape(*sides, -1), 3, 0)), geometry)
    is_oriented = volume.header["sform_code"] or volume.header["qform_code"]
    return scan if is_oriented else scan._replace(caveats=(_UNORIENTED,))


def read_slice(path: Path) -> Scan:
    """Of a volume, the middle axial slice. It then has no geometry."""
    volume: Any = nibabel.load(path)
    sides = _sides(volume)
    axes, signs = nibabel.io_orientation(volume.affine).T  # type: ignore[no-untyped-call]
    cut = sides.index(1) if 1 in sides else list(axes).index(2)
    check_size(*np.delete(sides, cut))
    # Slicing the file's own axes reads one slice, where reorienting would read the volume.
    place: list[int | slice] = [slice(None)] * 3 + [0] * len(volume.shape)
    place[cut] = sides[cut] // 2 if signs[cut] > 0 else (sides[cut] - 1) // 2
    plane = volume.dataobj[tuple(place[: len(volume.shape)])]
    if plane.dtype.names:
        shown = np.moveaxis(structured_to_unstructured(plane)[..., :3], -1, 0)
    else:
        shown = stretched(plane)[None]
    shown = _slice_turn(volume, cut).applied(np.expand_dims(shown, cut + 1))
    if plane.size == np.prod(volume.shape):
        return read_nifti(path)._replace(shown=shown)
    caveat = "Of a volume, only the middle axial slice (at the first time point) is used."
    return Scan(shown, None, shown, (caveat,))


def _sides(volume: Any) -> tuple[int, ...]:
    return (*volume.shape, 1)[:3]


def _slice_turn(volume: Any, cut: int) -> Turn:
    down, across = (axis for axis in range(3) if axis != cut)
    steps = (TO_DICOM_AXES @ volume.affine)[:3, [down, across]].T
    return upright((cut, down, across), *steps / np.linalg.norm(steps, axis=1, keepdims=True))
