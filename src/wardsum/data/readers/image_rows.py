"""Fitting scans to a schema, one at a time, so that memory does not grow with their number."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.geometry import Geometry, grid_of, interpolated, nearest
from wardsum.data.readers.display import HOUNSFIELD, Scan, is_whole
from wardsum.data.readers.image_draft import Facts, draft_imaging
from wardsum.data.readers.nnunet import Description
from wardsum.data.readers.pixels import fitted
from wardsum.data.readers.sheet import Sheet, from_rows
from wardsum.data.rows.digests import digest_of
from wardsum.data.schema import Imaging, Mapping, Mask, Pixels, describe_image, listed
from wardsum.data.schema.columns import MARKED_COLUMN
from wardsum.data.scratch import gathered
from wardsum.errors import WardsumError
from wardsum.text import counted, visible

Read = Callable[[], Scan]

_LOST = "Resizing has lost a small mark of some masks. Larger images in the schema would keep it."
_CORRECT = "Correct the file or take it out, or change the schema (docs/images.md)."


@dataclass(frozen=True)
class Scans:
    """A source's images before they are decoded."""

    # Each row's title, and how to read its scan as it suits that schema. A draft gives None.
    each: Callable[[Imaging | None], Iterator[tuple[str, Read]]]
    described: Description = field(default_factory=Description)


def draft_and_fill(sheets: Sequence[Sheet], patient_id: str | None) -> None:
    """One draft for all the sheets that came without a schema. It decodes each image twice."""
    unread = [(sheet, sheet.scans) for sheet in sheets if sheet.scans]
    if not unread:
        return
    facts = []
    for place, (sheet, scans) in enumerate(unread):
        name = patient_id or sheet.patient_id
        ids = sheet.column(name, "for the patient id").text.to_pylist() if name else None
        for row, (title, read) in enumerate(scans.each(None)):
            facts.append(Facts.of(title, (place, ids[row] if ids else row), read()))
    first, scans = unread[0]
    if len({own.described for _, own in unread} - {Description()}) > 1:
        raise WardsumError(
            "The dataset.json files differ in labels or channels.",
            "Folders that are read together share one schema, so number and name them alike.",
        )
    imaging = draft_imaging(facts, scans.described, first.notes)
    for sheet, scans in unread:
        fill(sheet, scans, imaging)


def fill(sheet: Sheet, scans: Scans, imaging: Imaging, every_row: bool = False) -> None:
    """With `every_row`, a scan that cannot be used is a blank row, unless none can be used."""
    shape, pixels, mask = imaging
    scans.described.check(imaging)
    fields = [("image", pixels.type if pixels else "u1", shape)]
    kind = np.dtype([*fields, ("mask", "u1", shape[1:])] if mask else fields, align=True)
    digests, geometries = np.zeros(sheet.length, np.uint64), np.full(sheet.length, None)
    marked, resized, beyond, refusals = [], [], [], list[tuple[str, str]]()

    def write(number: int, scan: Scan, row: NDArray[Any]) -> None:
        geometry = _placed(scan, imaging)
        _write_image(scan, geometry, imaging, row["image"][0])
        if mask:
            places = row["mask"][0].reshape(grid_of(imaging))
            _write_mask(scan, geometry, mask, places, sheet.notes)
            marked.append(places.any())
        digests[number], geometries[number] = _digest(scan), geometry if scan.geometry else None
        resized.append(_filled(geometry) != geometry.sides)
        if pixels:
            low, high = pixels.range
            beyond.append(float(scan.values.min()) < low or float(scan.values.max()) > high)
        sheet.notes += [caveat for caveat in scan.caveats if caveat not in sheet.notes]

    def stored(number: int, title: str, read: Read) -> NDArray[Any]:
        row = np.zeros(1, kind)
        try:
            write(number, read(), row)
        except WardsumError as error:
            sheet.unusable[number] = error.cause.removesuffix(".")
            refusals.append((error.cause, error.remedy))
        except ValueError as error:
            sheet.unusable[number] = why = visible(str(error))
            refusals.append((f"{listed([title])} does not fit the schema: {why}.", _CORRECT))
        if len(refusals) == (sheet.length if every_row else 1):
            raise WardsumError(*refusals[0])
        return row

    each = (stored(number, *entry) for number, entry in enumerate(scans.each(imaging)))
    rows = gathered(each, sheet.length)
    sheet.images, sheet.masks = rows["image"], rows["mask"] if mask else None
    sheet.imaging, sheet.scans = imaging, None
    sheet.image_digests, sheet.geometries = digests, geometries
    if len(shape) == 4:
        sheet.depths = np.array([_filled(own)[0] if own else 0 for own in geometries], np.int32)
    if count := sum(resized):
        sheet.notes.append(f"Resized {counted(count, 'image')} to {describe_image(shape, pixels)}.")
    if count := sum(beyond):
        sheet.notes.append(
            f"Some values of {counted(count, 'image')} lie beyond the range, "
            "and are kept as they are."
        )
    if mask:
        _add_marked(sheet, marked)


def _add_marked(sheet: Sheet, marked: list[Any]) -> None:
    name = MARKED_COLUMN.name
    if name in sheet.columns:
        raise WardsumError(
            f"{sheet.origin} has a column {listed([name])}, which the masks give.", "Rename it."
        )
    rows = ([str(int(any_))] for any_ in marked)
    sheet.columns |= from_rows(sheet.origin, [name], rows, Mapping()).columns
    sheet.declared[name] = MARKED_COLUMN


def _placed(scan: Scan, imaging: Imaging) -> Geometry:
    geometry = scan.geometry or Geometry(scan.values.shape[:0:-1])
    if geometry.is_flat != (len(imaging.shape) == 3):
        held, wanted = (
            ("a flat image", "volumes") if geometry.is_flat else ("a volume", "flat images")
        )
        raise ValueError(f"it is {held}, and the schema has {wanted}")
    return geometry.placed(imaging)


def _filled(geometry: Geometry) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in geometry.box)


def _write_image(scan: Scan, geometry: Geometry, imaging: Imaging, image: NDArray[Any]) -> None:
    shape, pixels, _ = imaging
    if not pixels:
        image[:] = fitted(scan.pixels, *shape)
        return
    _check_values(scan, shape[0], pixels)
    for stored, values in zip(image.reshape(-1, *grid_of(imaging)), scan.values, strict=True):
        stored[:] = values.min()
        planes = interpolated(values, _filled(geometry))
        for place, plane in zip(stored[geometry.box], planes, strict=True):
            rounds = plane.dtype.kind == "f" and pixels.type != "float32"
            place[:] = plane.round() if rounds else plane


def _check_values(scan: Scan, channels: int, pixels: Pixels) -> None:
    if len(scan.values) != channels:
        raise ValueError(f"it has {counted(len(scan.values), 'channel')}, not {channels}")
    if scan.is_picture and (pixels.range != (0, 255) or pixels.unit):
        raise ValueError("it is an 8-bit picture, and the schema has measured values")
    if pixels.unit.upper() == HOUNSFIELD and scan.unit not in (None, HOUNSFIELD):
        raise ValueError("it is no CT scan, and the schema has Hounsfield units")
    if pixels.unit.upper() not in ("", HOUNSFIELD) and scan.unit == HOUNSFIELD:
        raise ValueError(f"it is in Hounsfield units, not {pixels.unit}")
    low, high = pixels.limits
    whole = pixels.type == "float32" or is_whole(scan.values)
    if not whole or float(scan.values.min()) < low or float(scan.values.max()) > high:
        raise ValueError(f'the type "{pixels.type}" cannot hold its values')


def _write_mask(
    scan: Scan, geometry: Geometry, mask: Mask, places: NDArray[np.uint8], notes: list[str]
) -> None:
    if scan.mask is None:
        raise ValueError("it has no mask")
    found = np.unique(scan.mask)
    if unknown := [value for value in found.tolist() if value not in mask.values]:
        raise ValueError(f"its mask holds the value {unknown[0]:g}, and not only {mask.describe()}")
    values = nearest(scan.mask, _filled(geometry))
    for value in found.tolist():
        places[geometry.box][chosen := values == value] = mask.values.index(value)
        if not chosen.any() and _LOST not in notes:
            notes.append(_LOST)


def _digest(scan: Scan) -> np.uint64:
    """Of a flat image's 8-bit form, so that a row is the same row under any schema."""
    if scan.shown is not None:
        return digest_of(scan.pixels.tobytes())
    slices = (part.astype("<f4").tobytes() for channel in scan.values for part in channel)
    return digest_of(np.array([digest_of(part) for part in slices], "<u8").tobytes())
