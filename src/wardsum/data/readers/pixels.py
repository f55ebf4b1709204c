"""One image file as bare pixels. Nothing else of the file, and so no header tag, is returned."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError
from wardsum.text import visible

Pixels = NDArray[np.uint8]  # height and width, then 3 if in colour

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_DICOM = (".dcm", ".dicom", ".ima")
_NIFTI = (".nii", ".nii.gz")
_MAX_PIXELS = 80_000_000
NEEDS_EXTRA = "Install the image readers: pip install 'wardsum[images]'."


class Decoded(NamedTuple):
    pixels: Pixels
    caveats: tuple[str, ...] = ()
    patient: str = ""  # only to tell that patients repeat; never kept


def is_image(path: Path) -> bool:
    name = path.name.lower()
    if name.endswith((*_PICTURES, *_DICOM, *_NIFTI)):
        return True
    if name == "dicomdir" or path.suffix[1:].isalpha():
        return False
    with path.open("rb") as file:  # scanners often give their files no extension
        return file.read(132)[128:] == b"DICM"


def decode(path: Path) -> Decoded:
    name = path.name.lower()
    reader = _picture if name.endswith(_PICTURES) else _nifti if name.endswith(_NIFTI) else _dicom
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote header values
            return reader(path)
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


def _check_size(*sides: int) -> None:
    if np.prod(sides, dtype=float) > _MAX_PIXELS:
        raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels")


def _stretched(values: NDArray[Any], window: tuple[float, float] | None = None) -> Pixels:
    """By the image's own range or window, never by that of other patients' images."""
    values = np.nan_to_num(np.asarray(values, dtype=np.float64), posinf=0, neginf=0)
    low, high = window or (values.min(), values.max())
    scaled = (values - low) * (255 / ((high - low) or 1))
    return np.asarray(scaled.clip(0, 255).round(), dtype=np.uint8)


def _picture(path: Path) -> Decoded:
    from PIL import Image, ImageOps

    with Image.open(path, formats=["PNG", "JPEG", "BMP", "TIFF"]) as stored:
        _check_size(*stored.size)
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        return Decoded(_stretched(np.asarray(image)))
    pixels = np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
    grey = pixels.ndim == 3 and (pixels == pixels[..., :1]).all()
    return Decoded(pixels[..., 0] if grey else pixels)


def _dicom(path: Path) -> Decoded:
    import pydicom
    from pydicom.pixels import processing, utils

    tags = pydicom.dcmread(path, stop_before_pixels=True)
    _check_size(tags.Rows, tags.Columns)
    frames = int(tags.get("NumberOfFrames") or 1)
    values = utils.pixel_array(path, index=frames // 2)
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        values = processing.apply_color_lut(values, tags)[..., :3]
    if values.ndim == 3:
        pixels = values if values.dtype == np.uint8 else _stretched(values)
    else:
        window = None
        if tags.get("WindowCenter") is not None and tags.get("WindowWidth"):
            centre, width = (float(np.ravel(v)[0]) for v in (tags.WindowCenter, tags.WindowWidth))
            window = centre - width / 2, centre + width / 2
        pixels = _stretched(processing.apply_modality_lut(values, tags), window)
        if tags.PhotometricInterpretation == "MONOCHROME1":  # 0 is white
            pixels = ~pixels
    caveats = ["Of a file with several frames, only the middle one is used."] * (frames > 1)
    if tags.get("BurnedInAnnotation") == "YES":
        caveats.append("Some images declare text in their pixels, which may name the patient.")
    return Decoded(pixels, tuple(caveats), str(tags.get("PatientID") or ""))


def _nifti(path: Path) -> Decoded:
    import nibabel

    volume: Any = nibabel.load(path)
    _check_size(*volume.shape[:2])
    if len(volume.shape) == 2:
        return Decoded(_stretched(np.rot90(volume.dataobj[...])))
    # Slicing the file's own axes reads one slice, where reorienting would read the volume.
    axes, directions = nibabel.io_orientation(volume.affine).T  # type: ignore[no-untyped-call]
    place: list[int | slice] = [slice(None, None, int(direction)) for direction in directions]
    upward = list(axes).index(2)
    size = volume.shape[upward]
    _check_size(*np.delete(volume.shape[:3], upward))
    place[upward] = size // 2 if directions[upward] > 0 else size - 1 - size // 2
    plane = volume.dataobj[(*place, *[0] * (len(volume.shape) - 3))]
    plane = plane if np.delete(axes, upward)[0] == 0 else plane.T
    caveat = "Of a volume, only the middle axial slice (at the first time point) is used."
    return Decoded(_stretched(np.rot90(plane)), (caveat,))
