"""A first description of private images, coarse enough to give no patient's own figure."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wardsum.data.geometry import Geometry, Sides
from wardsum.data.readers.display import HOUNSFIELD, Scan, is_whole
from wardsum.data.readers.nnunet import Description
from wardsum.data.schema import Imaging, Mask, Pixels, listed
from wardsum.data.schema.draft import EXTREME
from wardsum.data.schema.imaging import (
    LIMITS,
    MAX_MASK_LEVELS,
    MAX_SIDE,
    MAX_VOXELS,
    PixelType,
)
from wardsum.errors import WardsumError
from wardsum.record import explained

_SIDES = [*range(1, 4), *(step << power for power in range(9) for step in range(4, 8))]
_DEPTHS = [step << power for power in range(2, 10) for step in (2, 3)]
_CT_RANGE = (-1024, 3071)
_COARSER = 1.25
_DECLARE = "or declare the images in a schema (docs/images.md)."


class Facts(NamedTuple):
    """All that a draft needs of one row."""

    title: str
    patient: Any
    geometry: Geometry
    channels: int
    low: float
    high: float
    is_whole: bool
    is_picture: bool
    fits_a_screen: bool  # 8 bits hold all of it
    unit: str | None
    marks: frozenset[float] | None

    @classmethod
    def of(cls, title: str, patient: Any, scan: Scan) -> "Facts":
        assert scan.geometry
        # Without a NIfTI header, which would take a kilobyte for every row.
        own = scan.geometry
        geometry = Geometry(own.shape, own.turn, own.affine, None, own.millimetres)
        marks = None if scan.mask is None else np.unique(scan.mask)[: MAX_MASK_LEVELS + 1]
        return cls(
            title,
            patient,
            geometry,
            len(scan.values),
            float(scan.values.min()),
            float(scan.values.max()),
            is_whole(scan.values),
            scan.is_picture,
            scan.is_picture or scan.fits_a_screen,
            scan.unit,
            None if marks is None else frozenset(marks.tolist()),
        )


def draft_imaging(rows: Sequence[Facts], described: Description, notes: list[str]) -> Imaging:
    flat = [row for row in rows if row.geometry.is_flat]
    if 0 < len(flat) < len(rows):
        raise WardsumError(
            f"There are volumes, and also flat images such as {listed([flat[0].title])}.",
            f"Register the two kinds apart, {_DECLARE}",
        )
    mask = _mask(rows, described) if any(row.marks for row in rows) else None
    pictures = any(row.is_picture for row in rows)
    if flat and (pictures or all(row.fits_a_screen for row in rows)):
        if not all(row.fits_a_screen for row in rows):
            notes.append("Some files are 8-bit pictures, so all are kept as a screen shows them.")
        return Imaging((max(row.channels for row in rows), *_picture_sides(rows)), None, mask)
    channels = Counter(row.channels for row in rows).most_common(1)[0][0]
    spacing, sides = (None, _picture_sides(rows)) if flat else _volume_grid(rows, channels)
    names = described.channels if len(described.channels) == channels else ()
    units = {row.unit for row in rows} - {None}
    is_ct = units == {HOUNSFIELD} or {name.upper() for name in names} == {"CT"}
    kind = _type(rows)
    with explained("The draft of these images", f"Correct the files, {_DECLARE}"):
        pixels = Pixels(
            range=_CT_RANGE if is_ct else LIMITS[kind] if kind == "uint8" else _range(rows),
            type=kind,
            unit=HOUNSFIELD if is_ct else "",
            spacing=spacing,
            channels=names if channels > 1 else (),
        )
    return Imaging((channels, *sides), pixels, mask)


def _by_patient(rows: Sequence[Facts], figures: Iterable[float]) -> list[float]:
    """Each patient's largest, in rising order."""
    largest: dict[Any, float] = {}
    for row, figure in zip(rows, figures, strict=True):
        largest[row.patient] = max(figure, largest.get(row.patient, figure))
    return sorted(largest.values())


def _public(side: float, sides: list[float], steps: list[int]) -> int:
    """A size that several patients share is their scanner's. Any other is rounded up."""
    if sides.count(side) >= max(2, min(EXTREME, len(sides))):
        return int(side)
    return next((step for step in steps if step >= side), math.ceil(side))


def _picture_sides(rows: Sequence[Facts]) -> Sides:
    """The middle patient's, within the limit."""
    both = [_by_patient(rows, (row.geometry.sides[axis] for row in rows)) for axis in (1, 2)]
    height, width = (_public(own[len(own) // 2], own, _SIDES) for own in both)
    if (longer := max(height, width)) <= MAX_SIDE:
        return height, width
    return tuple(_public(side * MAX_SIDE / longer, [], _SIDES) for side in (height, width))


def _volume_grid(rows: Sequence[Facts], channels: int) -> tuple[Any, Sides]:
    """The median spacing in two digits, and room for every scan at that spacing."""
    spacings = [row.geometry.spacing for row in rows if row.geometry.spacing is not None]
    median = None
    if len(spacings) == len(rows):  # By patient, or one with many scans would set it.
        median = np.median([_by_patient(rows, own) for own in np.transpose(spacings)], axis=1)
    while True:
        spacing = None if median is None else tuple(float(f"{step:.2g}") for step in median)
        each = zip(*(row.geometry.sides_at(spacing) for row in rows), strict=True)
        held = [_by_patient(rows, own) for own in each]
        sides = tuple(
            _public(own[-1], own, steps)
            for own, steps in zip(held, (_DEPTHS, _SIDES, _SIDES), strict=True)
        )
        too_long = np.array(sides) > MAX_SIDE
        if not too_long.any() and channels * math.prod(sides) <= MAX_VOXELS:
            return spacing, sides
        if median is None:
            raise WardsumError("These volumes are too large.", f"Shrink them, {_DECLARE}")
        finest = median < _COARSER * median.min()
        median = np.where(too_long if too_long.any() else finest, median * _COARSER, median)


def _type(rows: Sequence[Facts]) -> PixelType:
    low, high = min(row.low for row in rows), max(row.high for row in rows)
    fitting = (kind for kind, ends in LIMITS.items() if ends[0] <= low and high <= ends[1])
    return next(fitting, "float32") if all(row.is_whole for row in rows) else "float32"


def _range(rows: Sequence[Facts]) -> tuple[float, float]:
    """Powers of two, around all but the most extreme patients."""

    def beyond(figures: Iterable[float]) -> float:
        own = _by_patient(rows, figures)
        figure = own[-1 - min(EXTREME - 1, (len(own) - 1) // 2)]
        return 2.0 ** math.ceil(math.log2(figure)) if figure > 0 else 0

    low, high = -beyond(-row.low for row in rows), beyond(row.high for row in rows)
    return low + 0.0, high if high > low else 1


def _mask(rows: Sequence[Facts], described: Description) -> Mask:
    """A value that few patients have may be a slip, and is for the owner to declare."""
    if described.mask:
        return described.mask
    holders: dict[float, set[Any]] = {}
    for row in rows:
        for value in (row.marks or frozenset()) - {0}:
            holders.setdefault(value, set()).add(row.patient)
    values = sorted(holders) or [1]
    enough = min(EXTREME, (len({row.patient for row in rows}) + 1) // 2)
    doubts: dict[str, list[float]] = {
        "which few patients' masks have": [
            value for value in holders if len(values) > 1 and len(holders[value]) < enough
        ],
        "as a blurred or resized mask does": [
            value
            for value in values
            if value % 1 or value < 0 or (len(values) > 8 and value >= MAX_MASK_LEVELS)
        ],
    }
    if values == [1, 255]:
        usual, slip = sorted(values, key=lambda value: -len(holders[value]))
        doubts[f"where other masks mark with {usual:g}"] = [slip]
    for doubt, odd in reversed(doubts.items()):
        if odd:
            title = next(row.title for row in rows if row.marks and odd[0] in row.marks)
            raise WardsumError(
                f"The mask of {listed([title])} holds the value {odd[0]:g}, {doubt}.",
                "Correct the masks, or list their levels in dataset.json or a schema "
                "(docs/images.md).",
            )
    # A lone 2 may be one of another site's several levels, and must not join that site's 1.
    names = ["foreground"] if values in ([1], [255]) else [f"label_{value:g}" for value in values]
    with explained("The draft of these masks", f"Correct the masks, {_DECLARE}"):
        return Mask(levels=("background", *names), values=(0, *map(int, values)))
