"""A model's masks for new scans: how much each marks, and the files that keep them."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.mask_files import mask_file, on_own_grid
from wardsum.data.schema import listed
from wardsum.data.table import Table
from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.outcomes.masks import Masked

FILE = "mask"  # the column of the files' names

_VOXELS_AT_ONCE, _LONGEST_STEM = 1 << 22, 200
_ENDING = re.compile(r"(?i)\.(nii(\.gz)?|png|jpe?g|tiff?|bmp|dcm)$")


class Keeper(Protocol):
    def expect(self, names: Sequence[str]) -> None:
        """Before the model runs."""

    def keep(self, name: str, content: bytes, image: NDArray[Any], places: NDArray[Any]) -> None:
        """A mask's file. `image` and `places` are the scan and the mask on the model's grid."""


@dataclass(frozen=True)
class MaskFolder:
    path: Path

    def expect(self, names: Sequence[str]) -> None:
        """A mask has its scan's name, so it could replace that scan, or the true mask."""
        if taken := [name for name in names if os.path.lexists(self.path / name)]:
            raise WardsumError(
                f"{self.path} already holds {listed(taken)}.", "Give a new or an empty folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)

    def keep(self, name: str, content: bytes, image: NDArray[Any], places: NDArray[Any]) -> None:
        write_durably(self.path / name, content)


@dataclass(frozen=True)
class MaskFiles:
    """The name of each row's mask, and who keeps them."""

    names: NDArray[np.object_]
    keeper: Keeper

    @classmethod
    def of(cls, table: Table, keeper: Keeper) -> Self:
        keeper.expect(names := _file_names(table))
        return cls(np.array(names, object), keeper)

    def take(self, rows: NDArray[Any]) -> Self:
        return type(self)(self.names[rows], self.keeper)


def segment(
    outcome: Masked, table: Table, outputs: Callable[[Table], NDArray[Any]], files: MaskFiles | None
) -> dict[str, Any]:
    """The columns that `predict` gives. Sizes are on each source's own grid, as its file is."""
    counts, voxel = np.zeros((len(table), outcome.outputs)), np.full(len(table), np.nan)
    for row, places in enumerate(_masks(outcome, table, outputs)):
        own = places if table.depths is None else places[: table.depths[row]]
        if table.geometries is not None:
            geometry = table.geometries[row]
            own = on_own_grid(places, geometry)
            voxel[row] = np.nan if geometry.spacing is None else geometry.spacing.prod()
        counts[row] = np.bincount(own.ravel(), minlength=outcome.outputs)
        if files:
            assert table.images is not None
            content = mask_file(places, geometry, outcome.mask)
            files.keeper.keep(files.names[row], content, table.images[row], places)
    sizes, is_flat = dict[str, Any](), len(outcome.sides) == 2
    for level, count in zip(outcome.marked_levels, counts.T[1:], strict=True):
        # As whole numbers even beside a row with no answer, so that no digit is lost in a file.
        sizes[f"{level} ({'pixels' if is_flat else 'voxels'})"] = pd.array(count, "Int64")
        sizes |= {} if is_flat else {f"{level} (mL)": count * voxel / 1000}
    return sizes | ({FILE: files.names} if files else {})


def _masks(
    outcome: Masked, table: Table, outputs: Callable[[Table], NDArray[Any]]
) -> Iterator[NDArray[np.uint8]]:
    at_once = max(_VOXELS_AT_ONCE // math.prod(outcome.sides), 1)
    for start in range(0, len(table), at_once):
        rows = table.take(np.arange(start, min(start + at_once, len(table))))
        yield from outcome.masks_in(outputs(rows))


def _file_names(table: Table) -> list[str]:
    """Each scan's own, with any folders that tell the scans apart. No two are alike."""
    if table.geometries is None or table.row_names is None:
        raise WardsumError("These rows have no files of their own.", "Give the scans' files.")
    paths = [PurePosixPath(name) for name in table.row_names]
    levels = zip(*(path.parts[:-1] for path in paths), strict=False)
    shared = len([*takewhile(lambda folders: len({*folders}) == 1, levels)])
    names, taken = [], set[str]()
    for path, geometry in zip(paths, table.geometries, strict=True):
        stem = _ENDING.sub("", "-".join(path.parts[shared:]))
        stem = (
            re.sub(r"[^\w.-]|^[.-]|^$", "_", stem).encode()[:_LONGEST_STEM].decode(errors="ignore")
        )
        suffix = geometry.suffix if geometry else ""  # Such a row gets no mask.
        name, number = stem + suffix, 1
        while name.casefold() in taken:
            number += 1
            name = f"{stem}-{number}{suffix}"
        names.append(name)
        taken.add(name.casefold())
    return names
