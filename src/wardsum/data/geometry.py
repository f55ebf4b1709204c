"""Where a scan's voxels lie, and the way from its own grid to a schema's and back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.data.schema import Imaging

Affine = NDArray[np.float64]  # from a voxel's indices to NIfTI's axes: right, front and head
Sides = tuple[int, ...]

# A volume's slices rise to the head, its rows run to the back and its columns to the left.
_VOLUME_AXES = np.array([[0, 0, 1], [0, -1, 0], [-1, 0, 0]])
SAME_SPACING = 0.051  # a spacing that rounds to the schema's two digits is left alone
_SAME_PLACE = 0.25  # of a voxel
_VOXELS_AT_ONCE = 1 << 22


class Turn(NamedTuple):
    """For each new axis, the old one that it is, and whether it runs backwards."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    @classmethod
    def nearest(cls, steps: NDArray[Any]) -> Self:
        """`steps` has a column for each old axis, and a row for each new one."""
        cosines = steps / np.linalg.norm(steps, axis=0)
        axes = max(permutations(range(3)), key=lambda axes: np.abs(cosines[range(3), axes]).sum())
        return cls(axes, tuple(bool(cosine < 0) for cosine in cosines[range(3), axes]))

    @classmethod
    def of_volume(cls, affine: Affine) -> Self:
        return cls.nearest(_VOLUME_AXES @ affine[:3, :3])

    def applied(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """To the last three axes."""
        return self._flipped(np.moveaxis(voxels, [axis - 3 for axis in self.axes], [-3, -2, -1]))

    def undone(self, voxels: NDArray[Any]) -> NDArray[Any]:
        return np.moveaxis(self._flipped(voxels), range(3), self.axes)

    def _flipped(self, voxels: NDArray[Any]) -> NDArray[Any]:
        return np.flip(voxels, tuple(axis - 3 for axis, flip in enumerate(self.flips) if flip))


AS_PICTURED = Turn((2, 1, 0), (False, False, False))


@dataclass(frozen=True, eq=False, repr=False)
class Geometry:
    """A source's own grid. That of a picture or of DICOM is its columns, rows and slices."""

    shape: Sides
    turn: Turn = AS_PICTURED  # to slices, rows and columns as a table holds them
    affine: Affine | None = None
    header: Any = None  # of a NIfTI source
    millimetres: float = 1.0  # in the affine's unit
    box: tuple[slice, ...] = ()  # the part of the schema's grid that the scan fills

    @property
    def sides(self) -> Sides:
        return tuple(self.shape[axis] for axis in self.turn.axes)

    @property
    def is_flat(self) -> bool:
        return self.sides[0] == 1

    @property
    def suffix(self) -> str:
        """Of the file that suits a mask on this grid."""
        return ".png" if self.is_flat and self.header is None else ".nii.gz"

    @property
    def spacing(self) -> NDArray[np.float64] | None:
        """In millimetres, between slices, rows and columns."""
        if self.affine is None:
            return None
        steps = np.linalg.norm(self.affine[:3, :3], axis=0) * self.millimetres
        return np.asarray(steps[list(self.turn.axes)])

    def sides_at(self, spacing: tuple[float, ...] | None) -> Sides:
        if spacing is None or self.spacing is None:
            return self.sides
        ratios = self.spacing / spacing
        ratios[np.abs(ratios - 1) < SAME_SPACING] = 1
        return tuple(max(1, round(side)) for side in (ratios * self.sides).tolist())

    def placed(self, imaging: Imaging) -> Self:
        """With a spacing, a volume lies in the middle of the first slices. Else it fills them."""
        grid, spacing = grid_of(imaging), imaging.pixels and imaging.pixels.spacing
        if spacing and self.spacing is None:
            raise ValueError("it states no spacing, and the schema does")
        sides = self.sides_at(spacing) if spacing else (self.sides[0], *grid[1:])
        if any(side > room for side, room in zip(sides, grid, strict=True)):
            raise ValueError(
                f"it takes {_by(sides[::-1])} voxels, and the schema has room for {_by(grid[::-1])}"
            )
        starts = [0, *((room - side) // 2 for side, room in zip(sides[1:], grid[1:], strict=True))]
        box = tuple(slice(at, at + side) for at, side in zip(starts, sides, strict=True))
        return replace(self, box=box)

    def adopted(self, voxels: NDArray[Any], other: "Geometry") -> NDArray[Any]:
        """Turned voxels of a mask or a further channel, which must cover the very same places."""
        voxels = other.turn.undone(voxels)
        if self.affine is not None and other.affine is not None:
            to_own = np.linalg.solve(self._in_millimetres(), other._in_millimetres())
            turn = Turn.nearest(to_own[:3, :3])
            ends = np.array([[*end, 1] for end in product(*((0, n - 1) for n in other.shape))]).T
            wanted = [
                other.shape[axis] - 1 - ends[axis] if flip else ends[axis]
                for axis, flip in zip(*turn, strict=True)
            ]
            voxels = turn.applied(voxels)
            moved = abs(to_own[:3] @ ends - wanted).max() > _SAME_PLACE
            if moved if voxels.shape == self.shape else other.shape == self.shape:
                raise ValueError("its origin, spacing or direction differs from its image's")
        elif self.header is not None or other.header is not None or not self.is_flat:
            raise ValueError("only one of it and its image states where it lies in the patient")
        if voxels.shape != self.shape:
            raise ValueError(f"it is {_by(voxels.shape)}, and its image is {_by(self.shape)}")
        return self.turn.applied(voxels)

    def _in_millimetres(self) -> Affine:
        assert self.affine is not None
        return np.asarray(np.diag([*[self.millimetres] * 3, 1]) @ self.affine)


def grid_of(imaging: Imaging) -> Sides:
    """Slices, rows and columns. A flat image is one slice."""
    return (1, *imaging.shape[1:])[-3:]


def _by(sides: Sides) -> str:
    return " x ".join(map(str, sides))


def nearest(voxels: NDArray[Any], sides: Sides) -> NDArray[Any]:
    """Each new voxel takes the value at its centre, so that no level arises between two others."""
    for axis, (old, new) in enumerate(zip(voxels.shape, sides, strict=True)):
        if old != new:
            voxels = voxels.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return voxels


def interpolated(voxels: NDArray[Any], sides: Sides) -> Iterator[NDArray[Any]]:
    """Each new slice: linearly, and over all the voxels that a new one covers, as Pillow does."""
    if voxels.shape == sides:
        yield from voxels
        return
    through, *within = map(_weights, voxels.shape, sides)
    step = max(_VOXELS_AT_ONCE // max(voxels[0].size, sides[1] * sides[2]), 1)
    ends = np.float32(voxels.min()), np.float32(voxels.max())
    for start in range(0, sides[0], step):
        slab = _mixed(voxels, 0, through[start : start + step])
        for axis, weights in enumerate(within, 1):
            if slab.shape[axis] != sides[axis]:
                slab = _mixed(slab, axis, weights)
        yield from slab.clip(*ends)  # Only rounding passes them, but a blank scan must stay blank.


def _weights(old: int, new: int) -> NDArray[np.float32]:
    """A row for each new voxel along an axis, and a column for each old one."""
    distances = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new)
    weights = np.maximum(1 - distances / max(old / new, 1), 0)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _mixed(voxels: NDArray[Any], axis: int, weights: NDArray[np.float32]) -> NDArray[np.float32]:
    lines = np.moveaxis(voxels, axis, 0)
    result = np.empty((len(weights), *lines.shape[1:]), np.float32)
    for place, own in enumerate(weights):
        near = np.flatnonzero(own)
        result[place] = np.tensordot(own[near], lines[near], 1)
    return np.moveaxis(result, 0, axis)
