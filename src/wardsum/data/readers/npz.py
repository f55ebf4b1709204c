"""The images of an .npz file, read one at a time."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from wardsum.data.geometry import Geometry
from wardsum.data.readers.display import Scan, check_volume
from wardsum.data.schema import Imaging
from wardsum.errors import WardsumError
from wardsum.text import visible

_MAX_ARCHIVE_BYTES = 8 << 30
_SPLITS = ("train", "val", "valid", "validation", "test")
_ARRAYS = [("images", "labels"), ("x", "y"), ("X", "y")] + [
    pair for s in _SPLITS for pair in [(f"{s}_images", f"{s}_labels"), (f"x_{s}", f"y_{s}")]
]


class Archive(NamedTuple):
    path: Path
    lengths: dict[str, int]  # of each array of images
    labels: NDArray[Any] | None
    patient_ids: NDArray[Any] | None

    def scans(self, imaging: Imaging | None) -> Iterator[tuple[str, Callable[[], Scan]]]:
        read = reading(self.path)(_scan)
        with reading(self.path), zipfile.ZipFile(self.path) as archive:
            for key in self.lengths:
                with archive.open(f"{key}.npy") as file:
                    for number, values in enumerate(_rows(file)):
                        yield f"{key}[{number}]", partial(read, values, imaging)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except WardsumError:
        raise
    except Exception as error:  # zipfile, zlib and numpy each have their own errors for damage
        raise WardsumError(
            f"Cannot read {visible(path.name)}: {visible(str(error))}.",
            "Save arrays `images` and `labels`, or `train_images`, `train_labels`, `test_images` "
            "and `test_labels`, with numpy.savez.",
        ) from None


def open_archive(path: Path) -> Archive:
    with reading(path), zipfile.ZipFile(path) as archive, np.load(path) as arrays:
        if sum(member.file_size for member in archive.infolist()) > _MAX_ARCHIVE_BYTES:
            raise ValueError(f"it unpacks to more than {_MAX_ARCHIVE_BYTES >> 30} GB")
        lengths, labels = {}, []
        for images, names in _ARRAYS:
            if images in arrays.files:
                with archive.open(f"{images}.npy") as file:
                    lengths[images] = _header(file)[0][0]
                labels.append(arrays.get(names))
        if not sum(lengths.values()):
            raise ValueError("it holds no images")
        pairs = zip(labels, lengths.values(), strict=True)
        given = [y.reshape(length, -1) for y, length in pairs if y is not None and len(y) == length]
        if len(given) != len(labels) and any(y is not None for y in labels):
            raise ValueError("it does not have one label for each image")
        joined = np.concatenate(given) if given else None
        return Archive(path, lengths, joined, arrays.get("patient_ids"))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first = npy.read_magic(file) == (1, 0)
    shape, by_columns, kind = (
        npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    )(file)
    if not 3 <= len(shape) <= 5 or 0 in shape[1:] or kind.kind not in "biuf":
        raise ValueError(f"an array of {kind} and shape {shape} is not grey or colour images")
    check_volume(*shape[1:])
    return shape, by_columns, kind


def _rows(file: IO[bytes]) -> Iterator[NDArray[Any]]:
    shape, by_columns, kind = _header(file)
    if by_columns:  # no image lies in one piece
        file.seek(0)
        yield from npy.read_array(file)
        return
    for _ in range(shape[0]):
        yield np.frombuffer(file.read(math.prod(shape[1:]) * kind.itemsize), kind).reshape(
            shape[1:]
        )


def _scan(values: NDArray[Any], imaging: Imaging | None) -> Scan:
    """Three axes are a volume, unless the last or the first is 1 or 3 long, as channels are."""
    if values.ndim == 3 and values.shape[2] in (1, 3):
        values = np.moveaxis(values, 2, 0)[:, None]
    elif values.ndim == 3 and values.shape[0] in (1, 3):
        values = values[:, None]
    elif values.ndim == 3 and values.shape[2] in (2, 4):
        raise ValueError("its images seem to have a channel for transparency")
    values = values.reshape((1, 1, *values.shape)[-4:])
    if not np.isfinite(values).all():
        raise ValueError("pixels must be finite numbers")
    geometry, top = Geometry(values.shape[:0:-1]), 1 if values.dtype.kind in "fb" else 255
    scan = Scan(values.astype(np.uint8) if values.dtype == bool else values, geometry)
    if geometry.is_flat and len(values) in (1, 3) and 0 <= values.min() <= values.max() <= top:
        levels = values * 255.0 if top == 1 else values
        shown = np.asarray(levels.round(), np.uint8)
        exact = top == 255 or np.allclose(levels, shown, rtol=0, atol=1e-3)
        return scan._replace(shown=shown, fits_a_screen=exact)
    if imaging and not imaging.pixels and geometry.is_flat:
        raise ValueError("pixels must be whole numbers from 0 to 255, or fractions from 0 to 1")
    return scan
