"""A DICOM file's pixels, through the standard's steps for display (PS3.3, section C.11)."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import processing, utils

from wardsum.data.readers.dicom_codecs import plugin_for
from wardsum.data.readers.display import (
    BACK,
    HEAD,
    LEFT,
    Decoded,
    Pixels,
    check_size,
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
)
_DIRECTIONS = {"L": LEFT, "R": -LEFT, "P": BACK, "A": -BACK, "H": HEAD, "F": -HEAD}


def patient_of_scan(path: Path) -> str | None:
    """The patient's id, perhaps empty; None for a report, a plan or another object."""
    tags = dcmread(path, stop_before_pixels=True)
    kind = tags.get("SOPClassUID") or tags.file_meta.MediaStorageSOPClassUID
    # An image that has lost its pixels still counts, so that it is refused and not skipped.
    is_scan = "Image Storage" in kind.name or (
        "PhotometricInterpretation" in tags and tags.get("Modality") not in _DRAWN_OVER_SCANS
    )
    return str(tags.get("PatientID") or "") if is_scan else None


def read_dicom(path: Path) -> Decoded:
    tags = dcmread(path, stop_before_pixels=True)
    check_size(tags.Rows, tags.Columns)
    frames = int(tags.get("NumberOfFrames") or 1)
    frame = _middle_frame(tags, frames)
    syntax = tags.file_meta.TransferSyntaxUID
    # pydicom reads one frame straight from a file, unless the whole file is deflated.
    source = dcmread(path) if syntax == uid.DeflatedExplicitVRLittleEndian else path
    values = utils.pixel_array(source, index=frame, decoding_plugin=plugin_for(syntax))
    _adopt_frame_tags(tags, frame)
    pixels = _shown(values, tags)
    if directions := _directions(tags):
        pixels = upright(pixels, *directions)
    caveats = []
    if frames > 1:
        caveats.append("Of a file with several frames, only the middle one is used.")
    if tags.get("BurnedInAnnotation") == "YES":
        caveats.append("Some images declare text in their pixels, which may name the patient.")
    return Decoded(pixels, tuple(caveats))


def _middle_frame(tags: Dataset, frames: int) -> int:
    """By place in the patient where the frames give one, since scanners store them in any order."""
    groups = tags.get("PerFrameFunctionalGroupsSequence") or []
    planes = [group.get("PlanePositionSequence") for group in groups]
    places = [plane[0].get("ImagePositionPatient") for plane in planes if plane]
    if len(places) != frames or not all(places):
        return frames // 2
    points = np.array(places, dtype=float)
    return int(points[:, np.ptp(points, axis=0).argmax()].argsort(kind="stable")[frames // 2])


def _adopt_frame_tags(tags: Dataset, frame: int) -> None:
    """An enhanced file keeps its scale, window and orientation in groups, not at the top."""
    shared = list(tags.get("SharedFunctionalGroupsSequence") or [])
    own = list(tags.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    for group in shared + own:
        for name in _FRAME_GROUPS:
            for item in group.get(name) or []:
                tags.update(item)


def _shown(values: NDArray[Any], tags: Dataset) -> Pixels:
    kind = tags.PhotometricInterpretation
    if kind in _GREY:
        return _grey(values, tags)
    if kind == "PALETTE COLOR":
        values = processing.apply_color_lut(values, tags)[..., :3]
    elif kind not in _COLOUR:
        raise ValueError(f"its colours are in {kind}, which is retired or meant for video")
    return values if values.dtype == np.uint8 else stretched(values)


def _grey(stored: NDArray[Any], tags: Dataset) -> Pixels:
    if tables := tags.get("ModalityLUTSequence"):
        values = _looked_up(stored, tables[0], tags)
    else:
        values = stored * float(tags.get("RescaleSlope") or 1)
        values = values + float(tags.get("RescaleIntercept") or 0)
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
    # An X-ray states both of these for one inversion.
    white_is_zero = tags.PhotometricInterpretation == "MONOCHROME1"
    return ~pixels if white_is_zero or tags.get("PresentationLUTShape") == "INVERSE" else pixels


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


def _through_table(values: NDArray[Any], table: Dataset, tags: Dataset) -> Pixels:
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
