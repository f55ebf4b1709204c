"""One image file as bare pixels, with no header tag."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from wardsum.data.readers.display import Decoded, Pixels, check_size, stretched, upright
from wardsum.errors import WardsumError
from wardsum.text import visible

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_DICOM = (".dcm", ".dicom", ".ima")
_NIFTI = (".nii", ".nii.gz")
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
_NIFTI_TO_DICOM_AXES = np.diag([-1, -1, 1])
NEEDS_EXTRA = "Install the image readers: pip install '.[images]' in the Wardsum folder."


def is_image(path: Path) -> bool:
    name = path.name.lower()
    if name.endswith((*_PICTURES, *_DICOM, *_NIFTI)):
        return True
    if name == "dicomdir" or path.suffix[1:].isalpha():
        return False
    with path.open("rb") as file:  # scanners often give their files no extension
        return file.read(132)[128:] == b"DICM"


def patient_of(path: Path) -> str | None:
    """DICOM's patient id, or empty if the file names none; None if it is no scan."""
    if path.name.lower().endswith((*_PICTURES, *_NIFTI)):
        return ""
    with _reading(path):
        from wardsum.data.readers.dicom import patient_of_scan

        return patient_of_scan(path)


def decode(path: Path) -> Decoded:
    with _reading(path):
        if path.name.lower().endswith(_PICTURES):
            return _picture(path)
        if path.name.lower().endswith(_NIFTI):
            return _nifti(path)
        from wardsum.data.readers.dicom import read_dicom

        return read_dicom(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote header values
            yield
    except ImportError:
        raise WardsumError(f"Cannot read {visible(path.name)}.", NEEDS_EXTRA) from None
    except Exception as error:  # each decoder has its own errors for a damaged file
        raise WardsumError(
            f"Cannot read the image {visible(str(path))}: {visible(str(error), lines=True)}",
            "Export it again, uncompressed if it is DICOM, or take it out of the dataset.",
        ) from None


def fitted(pixels: Pixels, channels: int, height: int, width: int) -> Pixels:
    """Channels first, at the given size."""
    if pixels.shape != ((height, width) if channels == 1 else (height, width, 3)):
        try:
            from PIL import Image
        except ImportError:
            raise WardsumError("The images must be resized.", NEEDS_EXTRA) from None
        image = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels[None] if channels == 1 else pixels.transpose(2, 0, 1)


def _picture(path: Path) -> Decoded:
    from PIL import Image, ImageOps, TiffImagePlugin

    caveats, white_is_zero = [], False
    with Image.open(path, formats=["PNG", "JPEG", "BMP", "TIFF"]) as stored:
        check_size(*stored.size)
        if isinstance(stored, TiffImagePlugin.TiffImageFile):
            white_is_zero = stored.tag_v2.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
            if stored.is_animated:
                caveats.append("Of a TIFF file with several pages, only the first is used.")
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Pillow inverts only the depths up to 8 bits itself
        pixels = stretched(np.asarray(image))
        return Decoded(~pixels if white_is_zero else pixels, tuple(caveats))
    pixels = np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
    grey = pixels.ndim == 3 and (pixels == pixels[..., :1]).all()
    return Decoded(pixels[..., 0] if grey else pixels, tuple(caveats))


def _nifti(path: Path) -> Decoded:
    import nibabel

    volume: Any = nibabel.load(path)
    sides = (*volume.shape, 1)[:3]
    axes, signs = nibabel.io_orientation(volume.affine).T  # type: ignore[no-untyped-call]
    cut = sides.index(1) if 1 in sides else list(axes).index(2)
    check_size(*np.delete(sides, cut))
    # Slicing the file's own axes reads one slice, where reorienting would read the volume.
    place: list[int | slice] = [slice(None)] * 3 + [0] * len(volume.shape)
    place[cut] = sides[cut] // 2 if signs[cut] > 0 else (sides[cut] - 1) // 2
    plane = volume.dataobj[tuple(place[: len(volume.shape)])]
    pixels = structured_to_unstructured(plane)[..., :3] if plane.dtype.names else stretched(plane)
    steps = np.delete((_NIFTI_TO_DICOM_AXES @ volume.affine[:3, :3]).T, cut, axis=0)
    pixels = upright(pixels, *steps / np.linalg.norm(steps, axis=1, keepdims=True))
    if plane.size == np.prod(volume.shape):
        return Decoded(pixels)
    caveat = "Of a volume, only the middle axial slice (at the first time point) is used."
    return Decoded(pixels, (caveat,))
