"""Image files as bare pixels, with no header tag but their geometry."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.geometry import Geometry
from wardsum.data.readers.display import Header, Scan, Shown, check_size, in_slices, stretched
from wardsum.data.readers.layouts import Entry
from wardsum.errors import WardsumError
from wardsum.text import visible

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_FORMATS = ["PNG", "JPEG", "BMP", "TIFF"]
_DICOM = (".dcm", ".dicom", ".ima")
_NIFTI = (".nii", ".nii.gz")
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
NEEDS_EXTRA = "Install the image readers: pip install '.[images]' in the Wardsum folder."
_EXPORT_AGAIN = "Export it again, uncompressed if it is DICOM, or take it out of the dataset."
_WHOLE_SERIES = (
    "Export the whole series again, or take it out. To make each slice a row, "
    "give a schema of flat images (docs/images.md)."
)


def is_image(path: Path) -> bool:
    name = path.name.lower()
    if name.endswith((*_PICTURES, *_DICOM, *_NIFTI)):
        return True
    if name == "dicomdir" or path.suffix[1:].isalpha():
        return False
    with path.open("rb") as file:  # scanners often give their files no extension
        return file.read(132)[128:] == b"DICM"


def header_of(path: Path) -> Header | None:
    """None if the file is no scan."""
    if path.name.lower().endswith((*_PICTURES, *_NIFTI)):
        return Header()
    with _reading(path):
        from wardsum.data.readers.dicom import read_header

        return read_header(path)


def read_entry(root: Path, entry: Entry, *, whole: bool) -> Scan:
    """With its further channels and its mask. Unless `whole`, a NIfTI volume gives one slice."""
    paths = [root / name for name in entry.files]
    if entry.is_series:
        with _reading(root / entry.title, _WHOLE_SERIES):
            from wardsum.data.readers.dicom_series import read_series

            scan = read_series(paths)
    else:
        scan = decode(paths[0], whole=whole)
        if paths[1:]:
            further = [_on_grid(scan, path, decode(path, whole=True)) for path in paths[1:]]
            scan = Scan(np.concatenate([scan.values, *further]), scan.geometry, None, scan.caveats)
    if scan.values.dtype.kind == "f" and not np.isfinite(scan.values).all():
        scan = scan._replace(
            values=np.nan_to_num(scan.values, posinf=0, neginf=0),
            caveats=(*scan.caveats, "Values that are no finite numbers are read as 0."),
        )
    if entry.mask:
        path = root / entry.mask
        return scan._replace(mask=_on_grid(scan, path, _mask(path))[0])
    return scan


def _on_grid(scan: Scan, path: Path, other: Scan) -> NDArray[Any]:
    with _reading(path, "Export it on exactly the grid of its image, and in a like format."):
        if not (scan.geometry and other.geometry):
            raise ValueError("it is for a volume, and the schema has flat images")
        return np.stack([scan.geometry.adopted(own, other.geometry) for own in other.values])


def decode(path: Path, *, whole: bool = False) -> Scan:
    with _reading(path):
        if path.name.lower().endswith(_PICTURES):
            return _picture(path)
        if path.name.lower().endswith(_NIFTI):
            from wardsum.data.readers.nifti import is_one_slice, read_nifti, read_slice

            return read_nifti(path) if whole and not is_one_slice(path) else read_slice(path)
        from wardsum.data.readers.dicom import read_dicom

        return read_dicom(path)


@contextmanager
def _reading(path: Path, remedy: str = _EXPORT_AGAIN) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote header values
            yield
    except ImportError:
        raise WardsumError(f"Cannot read {visible(path.name)}.", NEEDS_EXTRA) from None
    except Exception as error:  # each decoder has its own errors for a damaged file
        raise WardsumError(
            f"Cannot read the image {visible(str(path))}: {visible(str(error), lines=True)}", remedy
        ) from None


def fitted(pixels: Shown, channels: int, height: int, width: int) -> Shown:
    """Channels first, at the given size."""
    if pixels.shape != ((height, width) if channels == 1 else (height, width, 3)):
        try:
            from PIL import Image
        except ImportError:
            raise WardsumError("The images must be resized.", NEEDS_EXTRA) from None
        image = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels[None] if channels == 1 else pixels.transpose(2, 0, 1)


def _picture(path: Path) -> Scan:
    from PIL import Image, ImageOps, TiffImagePlugin

    caveats, white_is_zero = [], False
    with Image.open(path, formats=_FORMATS) as stored:
        check_size(*stored.size)
        if stored.mode.startswith("RGB") and re.search(r"(RGB[AX]?|LA);16", str(stored.tile)):
            caveats.append("Pictures with 16 bits for each colour are read in 8.")
        if isinstance(stored, TiffImagePlugin.TiffImageFile):
            white_is_zero = stored.tag_v2.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
            if stored.is_animated:
                caveats.append("Of a TIFF file with several pages, only the first is used.")
        image = ImageOps.exif_transpose(stored)
    geometry = Geometry((*image.size, 1))
    if image.mode.startswith(("I", "F")):  # Pillow inverts only the depths up to 8 bits itself
        values = np.asarray(image)
        shown = stretched(values)
        if white_is_zero:
            values, shown = -values if image.mode == "F" else ~values, ~shown
        return Scan(in_slices(values), geometry, in_slices(shown), tuple(caveats))
    pixels = np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
    grey = pixels.ndim == 3 and (pixels == pixels[..., :1]).all()
    pixels = in_slices(pixels[..., 0] if grey else pixels)
    return Scan(pixels, geometry, pixels, tuple(caveats), is_picture=True)


def _mask(path: Path) -> Scan:
    """A palette's numbers are the levels, whatever colours show them."""
    scan = decode(path, whole=True)
    with _reading(path, "Save each mask as PNG or NIfTI, with one whole number for each level."):
        if path.name.lower().endswith(_PICTURES):
            from PIL import Image, ImageOps

            with Image.open(path, formats=_FORMATS) as stored:
                if stored.mode == "P":
                    return scan._replace(
                        values=in_slices(np.asarray(ImageOps.exif_transpose(stored)))
                    )
                has_alpha = stored.mode in ("LA", "RGBA")
                if has_alpha and np.ptp(np.asarray(stored)[..., -1]) and not np.ptp(scan.values):
                    raise ValueError("it is a mask that marks by transparency alone")
        elif not path.name.lower().endswith(_NIFTI):
            raise ValueError("a mask cannot be a DICOM file")
        if len(scan.values) > 1:
            raise ValueError("it is a mask in colours or with several channels")
    return scan
