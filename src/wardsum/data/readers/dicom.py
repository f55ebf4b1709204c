"""A DICOM frame as measured, and through the standard's steps for display (PS3.3, section C.11)."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import processing, utils

from wardsum.data.geometry import AS_PICTURED, Affine, Geometry
from wardsum.data.readers.dicom_codecs import plugin_for
from wardsum.data.readers.display import (
    BACK,
    HEAD,
    HOUNSFIELD,
    LEFT,
    TO_DICOM_AXES,
    Header,
    Scan,
    Shown,
    check_size,
    in_slices,
    stretched,
    upright,
)

_GREY = ("MONOCHROME1", "MONOCHROME2")
_COLOUR = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")  # pydicom gives these as RGB
_DRAWN_OVER_SCANS = ("SEG", "RTDOSE")
_FRAME_GROUPS = (
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "PlaneOrientationSequence",
    "PlanePositionSequence",
    "PixelMeasuresSequence",
)
_AIR = -1024
BURNED_IN = "Some images declare text in their pixels, which may name the patient."
_DIRECTIONS = {"L": LEFT, "R": -LEFT, "P": BACK, "A": -BACK, "H": HEAD, "F": -HEAD}


def read_header(path: Path) -> Header | None:
    """None for a report, a plan or another object."""
    tags = dcmread(path, stop_before_pixels=True)
    kind = tags.get("SOPClassUID") or tags.file_meta.MediaStorageSOPClassUID
    # An image that has lost its pixels still counts, so that it is refused and not skipped.
    is_scan = "Image Storage" in kind.name or (
        "PhotometricInterpretation" in tags and tags.get("Modality") not in _DRAWN_OVER_SCANS
    )
    if not is_scan:
        return None
    patient, series = (str(tags.get(name) or "") for name in ("PatientID", "SeriesInstanceUID"))
    is_scout = "LOCALIZER" in (tags.get("ImageType") or ())
    return Header(True, patient, series, () if is_scout else _places(tags))


def read_dicom(path: Path) -> Scan:
    tags = dcmread(path, stop_before_pixels=True)
    frames = int(tags.get("NumberOfFrames") or 1)
    frame = _middle_frame(tags, frames)
    [stored] = frames_in(path, tags, [frame])
    adopt_frame_tags(tags, frame)
    directions = _directions(tags)
    turn = upright((2, 1, 0), *directions) if directions else AS_PICTURED
    geometry = Geometry((tags.Columns, tags.Rows, 1), turn, affine_of(tags))

    def turned(plane: NDArray[Any]) -> NDArray[Any]:
        return turn.applied(in_slices(plane).swapaxes(1, 3))

    caveats = []
    if frames > 1:
        caveats.append("Of a file with several frames, only the middle one is used.")
    if tags.get("BurnedInAnnotation") == "YES":
        caveats.append(BURNED_IN)
    shown = turned(_shown(stored, tags))
    is_picture = tags.PhotometricInterpretation not in _GREY or stored.itemsize == 1
    values = shown if is_picture else turned(measured(stored, tags))
    return Scan(values, geometry, shown, tuple(caveats), unit_of(tags), is_picture)


def frames_in(path: Path, tags: Dataset, frames: Sequence[int]) -> Iterator[NDArray[Any]]:
    check_size(tags.Rows, tags.Columns)
    syntax = tags.file_meta.TransferSyntaxUID
    # pydicom reads one frame straight from a file, unless the whole file is deflated.
    source = dcmread(path) if syntax == uid.DeflatedExplicitVRLittleEndian else path
    for frame in frames:
        yield utils.pixel_array(source, index=frame, decoding_plugin=plugin_for(syntax))


def affine_of(tags: Dataset) -> Affine | None:
    """From a frame's columns and rows, with a step of 1 mm out of its plane (section C.7.6.2)."""
    names = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    place, cosines, spacing = (np.array(tags.get(name) or (), float) for name in names)
    if (place.shape, cosines.shape, spacing.shape) != ((3,), (6,), (2,)):
        return None
    across, down = cosines[:3], cosines[3:]
    affine = np.eye(4)
    affine[:3] = np.transpose(
        [across * spacing[1], down * spacing[0], np.cross(across, down), place]
    )
    return TO_DICOM_AXES @ affine if np.isfinite(affine).all() and np.linalg.det(affine) else None


def unit_of(tags: Dataset) -> str:
    """CT is in Hounsfield units unless it says otherwise (section C.8.2.1)."""
    is_ct = tags.get("Modality") == "CT" or tags.get("SOPClassUID") == uid.CTImageStorage
    return HOUNSFIELD if is_ct and tags.get("RescaleType") in (None, "", "HU", "US") else ""


def measured(stored: NDArray[Any], tags: Dataset) -> NDArray[Any]:
    """The scanner's values before any window, rising towards white."""
    values = _rescaled(stored, tags).astype(float)
    if _is_inverted(tags):
        top = 2 ** tags.get("BitsStored", 0) - 1
        ends = [0, top] if stored.dtype.kind == "u" else [-(top + 1) // 2, top // 2]
        values = _rescaled(np.array(ends), tags).sum() - values
    if (filler := _padding(stored, tags)).any():
        real = values[~filler]
        values[filler] = _AIR if unit_of(tags) == HOUNSFIELD else real.min() if real.size else 0
    narrow = values.astype(np.int16)
    return narrow if (narrow == values).all() else values.astype(np.float32)


def _places(tags: Dataset) -> tuple[tuple[float, ...], ...]:
    """Of every frame, or of none."""
    groups = tags.get("PerFrameFunctionalGroupsSequence") or []
    planes = [plane[0] for group in groups if (plane := group.get("PlanePositionSequence"))]
    places = [plane.get("ImagePositionPatient") for plane in planes or [tags]]
    if len(places) != int(tags.get("NumberOfFrames") or 1) or not all(
        np.size(p) == 3 for p in places
    ):
        return ()
    return tuple(tuple(map(float, place)) for place in places)


def _middle_frame(tags: Dataset, frames: int) -> int:
    """By place in the patient where the frames give one, since scanners store them in any order."""
    if not (places := _places(tags)):
        return frames // 2
    points = np.array(places)
    return int(points[:, np.ptp(points, axis=0).argmax()].argsort(kind="stable")[frames // 2])


def adopt_frame_tags(tags: Dataset, frame: int) -> None:
    """An enhanced file keeps its scale, window and geometry in groups, not at the top."""
    shared = list(tags.get("SharedFunctionalGroupsSequence") or [])
    own = list(tags.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    for group in shared + own:
        for name in _FRAME_GROUPS:
            for item in group.get(name) or []:
                tags.update(item)


def _shown(values: NDArray[Any], tags: Dataset) -> Shown:
    kind = tags.PhotometricInterpretation
    if kind in _GREY:
        return _grey(values, tags)
    if kind == "PALETTE COLOR":
        values = processing.apply_color_lut(values, tags)[..., :3]
    elif kind not in _COLOUR:
        raise ValueError(f"its colours are in {kind}, which is retired or meant for video")
    return values if values.dtype == np.uint8 else stretched(values)


def _rescaled(stored: NDArray[Any], tags: Dataset) -> NDArray[Any]:
    if tables := tags.get("ModalityLUTSequence"):
        return _looked_up(stored, tables[0], tags)
    slope, intercept = tags.get("RescaleSlope") or 1, tags.get("RescaleIntercept") or 0
    return np.asarray(stored * float(slope) + float(intercept))


def _is_inverted(tags: Dataset) -> bool:
    """An X-ray states both of these for one inversion."""
    white_is_zero = tags.PhotometricInterpretation == "MONOCHROME1"
    return bool(white_is_zero or tags.get("PresentationLUTShape") == "INVERSE")


def _grey(stored: NDArray[Any], tags: Dataset) -> Shown:
    values = _rescaled(stored, tags)
    if tables := tags.get("VOILUTSequence"):
        pixels = _through_table(values, tables[0], tags)
    elif window := _window(tags):
        pixels = stretched(processing.apply_windowing(values, window), (0, 255))
    else:
        body = values[~_padding(stored, tags) & np.isfinite(values)]
        pixels = stretched(values, (body.min(), body.max()) if body.size else None)
    if tables := tags.get("PresentationLUTSequence"):
        last_entry = (tables[0].LUTDescriptor[0] or 2**16) - 1
        return _through_table(pixels * (last_entry / 255), tables[0], tags)
    return ~pixels if _is_inverted(tags) else pixels


def _window(tags: Dataset) -> Dataset | None:
    """The file's first window, set up so that pydicom maps it onto 0 to 255."""
    if tags.get("WindowCenter") is None or tags.get("WindowWidth") is None:
        return None
    centre, width = (float(np.ravel(value)[0]) for value in (tags.WindowCenter, tags.WindowWidth))
    if width <= 0:
        return None
    window = Dataset()
    window.PhotometricInterpretation = "MONOCHROME2"
    window.BitsStored, window.PixelRepresentation = 8, 0
    window.WindowCenter, window.WindowWidth = centre, width
    function = tags.get("VOILUTFunction") or "LINEAR"
    # LINEAR is defined for whole numbers only, and PET has windows narrower than 1.
    window.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and width < 1 else function
    return window


def _padding(stored: NDArray[Any], tags: Dataset) -> NDArray[np.bool_]:
    """The filler outside a scanner's field of view."""
    ends = [tags.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not (given := [end for end in ends if isinstance(end, int)]):
        return np.zeros(stored.shape, dtype=bool)
    return np.asarray((stored >= min(given)) & (stored <= max(given)))


def _through_table(values: NDArray[Any], table: Dataset, tags: Dataset) -> Shown:
    return stretched(_looked_up(values, table, tags), (0, 2 ** table.LUTDescriptor[2] - 1))


def _looked_up(values: NDArray[Any], table: Dataset, tags: Dataset) -> NDArray[Any]:
    """pydicom 3.0 holds the index in the entries' type, where it wraps around."""
    count, first, _ = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        order = "<" if tags.file_meta.TransferSyntaxUID.is_little_endian else ">"
        packed = len(entries) < 2 * (count or 2**16)
        entries = np.frombuffer(entries, "u1" if packed else f"{order}u2")
    places = np.round(values).astype(np.int64) - first
    return np.asarray(np.take(np.ravel(entries)[: count or 2**16], places, mode="clip"))


def _directions(tags: Dataset) -> tuple[Any, Any] | None:
    """Down the image and across it. Mammograms have a hanging of their own, which is kept."""
    if tags.get("Modality") == "MG":
        return None
    if cosines := tags.get("ImageOrientationPatient"):
        return cosines[3:], cosines[:3]
    letters = [side[:1] for side in tags.get("PatientOrientation") or []]
    if len(letters) == 2 and all(letter in _DIRECTIONS for letter in letters):
        return _DIRECTIONS[letters[1]], _DIRECTIONS[letters[0]]
    return None
