"""A site's rows, typed by their schema: loading them, and the one private file that keeps them."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

import numpy as np
import pandas as pd
import safetensors
from numpy.typing import ArrayLike, NDArray

from wardsum.data.readers.assembly import Assembly, expected_names, narrowed
from wardsum.data.readers.drafting import draft_schema
from wardsum.data.readers.image_rows import draft_and_fill
from wardsum.data.readers.patients import refuse_published_ids, refuse_repeating_ids
from wardsum.data.readers.sources import Source, read_source
from wardsum.data.recipes.cohort import Cohort
from wardsum.data.rows.array_files import mapped_arrays, write_arrays
from wardsum.data.rows.digests import row_digests
from wardsum.data.rows.frames import frame_from_arrays, frame_to_arrays, json_array, remade
from wardsum.data.rows.levels import relevelled
from wardsum.data.rows.texts import (
    Texts,
    as_arrow,
    as_pandas,
    chosen_texts,
    texts_from_arrays,
    texts_to_arrays,
)
from wardsum.data.rows.words import words_of
from wardsum.data.schema import Column, Mapping, Schema
from wardsum.data.scratch import batches, chosen_rows, gathered, kept, row_bytes
from wardsum.errors import WardsumError
from wardsum.files import replacing

CLEAN_VERSION = 2  # version 1 had no unlisted levels, and the patients' ids in its header
_UNLISTED = "unlisted/"
_IDS = ("patient_ids/offsets", "patient_ids/bytes")
_SIZE_STEPS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100)
_SCAN_ARRAYS = ("images", "masks", "depths")
_ROW_ARRAYS = (
    *_SCAN_ARRAYS,
    "geometries",
    "patient_ids",
    "row_digests",
    "held_out",
    "row_names",
    "lines",
)


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    frame: pd.DataFrame  # float64, Int64 or category, as the schema says
    schema: Schema
    row_digests: NDArray[np.uint64]
    images: NDArray[Any] | None = None  # rows, then the schema's shape; perhaps a read-only map
    patient_ids: Texts | None = None
    held_out: NDArray[np.bool_] | None = None
    row_names: NDArray[np.object_] | None = None  # image files, to label predictions; never stored
    notes: tuple[str, ...] = ()  # for the owner alone: they count private values
    lines: NDArray[Any] | None = None  # each row's line in its file, or its index; never stored
    unlisted: pd.DataFrame | None = None  # the true text of rows under `other`; see `with_levels`
    masks: NDArray[np.uint8] | None = None  # places in the mask's levels; no axis for channels
    depths: NDArray[np.int32] | None = None  # a volume's real slices, after which it is padded
    geometries: NDArray[np.object_] | None = None  # for `mask_file`; never stored

    def __len__(self) -> int:
        return len(self.frame)

    def __repr__(self) -> str:
        return f"<Table of {len(self.schema.columns)} columns>"  # logs must not show rows

    def take(self, mask_or_indices: ArrayLike) -> "Table":
        chosen = np.asarray(mask_or_indices)
        rows = np.arange(len(self))[chosen] if chosen.dtype == bool else chosen.astype(np.intp)
        arrays: dict[str, Any] = {
            name: array[rows] for name in _ROW_ARRAYS if (array := getattr(self, name)) is not None
        }
        if self.unlisted is not None:
            arrays["unlisted"] = self.unlisted.take(rows).reset_index(drop=True)
        return replace(self, frame=self.frame.take(rows).reset_index(drop=True), **arrays)

    def subset(self, chosen: NDArray[np.bool_]) -> "Table":
        """As `take`, for more rows than memory may hold."""
        rows, count = partial(chosen_rows, chosen=chosen), int(chosen.sum())

        def of_frame(frame: pd.DataFrame) -> pd.DataFrame:
            columns = {name: remade(column.array, rows) for name, column in frame.items()}
            return pd.DataFrame(columns, pd.RangeIndex(count), copy=False)

        arrays: dict[str, Any] = {
            name: rows(array) if isinstance(array, np.ndarray) else chosen_texts(array, chosen)
            for name in _ROW_ARRAYS
            if (array := getattr(self, name)) is not None
        }
        if self.unlisted is not None:
            arrays["unlisted"] = of_frame(self.unlisted)
        return replace(self, frame=of_frame(self.frame), **arrays)

    def rows_of_each_patient(self) -> NDArray[np.intp]:
        if self.patient_ids is None:
            return np.ones(len(self), np.intp)
        return words_of(as_arrow(self.patient_ids)).counts()

    def with_levels(self, columns: Iterable[Column]) -> "Table":
        """The same rows under a study's lists of levels, where `other` takes only the rest."""
        declared, changed = self.schema.by_name(), {}
        for wanted in columns:
            own = declared.get(wanted.name)
            if own and own.levels and wanted.levels and own != wanted:
                public = cast(pd.Categorical, self.frame[own.name].array)
                changed[own.name] = relevelled(public, self.unlisted_in(own.name), own, wanted)
                declared[own.name] = wanted
        if not changed:
            return self
        frame = self.frame.copy(deep=False)
        for name, values in changed.items():
            frame[name] = values
        schema = self.schema.model_copy(update={"columns": tuple(declared.values())})
        return replace(self, frame=frame, schema=schema)

    def unlisted_in(self, name: str) -> "pd.Categorical | None":
        if self.unlisted is None or name not in self.unlisted:
            return None
        return pd.Categorical(self.unlisted[name]).remove_unused_categories()


def concatenated(tables: Sequence[Table]) -> Table:
    """The rows of tables that have one schema, in turn."""
    if len(tables) == 1:
        return tables[0]
    arrays: dict[str, Any] = {}
    for name in _ROW_ARRAYS:
        parts = [getattr(table, name) for table in tables]
        join = _joined if name in _SCAN_ARRAYS else np.concatenate
        arrays[name] = None if any(part is None for part in parts) else join(parts)
    if any(table.unlisted is not None for table in tables):
        parts = [t.frame[[]] if t.unlisted is None else t.unlisted.astype(object) for t in tables]
        arrays["unlisted"] = pd.concat(parts, ignore_index=True).astype("category")
    frame = pd.concat([table.frame for table in tables], ignore_index=True)
    return replace(tables[0], frame=frame, **arrays)


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    dtype = np.result_type(*parts)
    pieces = (
        part[rows].astype(dtype) for part in parts for rows in batches(len(part), row_bytes(part))
    )
    return gathered(pieces, sum(map(len, parts)))


class Options(TypedDict, total=False):
    """How to read a source. Most are `add-dataset`'s options of the same names."""

    schema: Schema | None
    mapping: Mapping | None
    patient_id: str | None
    independent_rows: bool  # each row is a patient of its own, though an id seems to repeat
    drop: Collection[str]
    keep: Collection[str]  # columns, or labels such as "num > 0", that a draft keeps whole
    labels: Path | None
    query: str | None
    recipe: str | None
    cohort: Cohort | None
    outcome: str | None  # a label before which a recipe without a `cohort` ends its features


def load_table(source: Source, **options: Unpack[Options]) -> Table:
    """Read a file, a folder, a database or a DataFrame. Without a schema, draft one."""
    return load_tables([source], **options)[0]


def load_tables(sources: Sequence[Source], **options: Unpack[Options]) -> list[Table]:
    """One table for each source, all with the same schema."""
    return tables_of(read_assemblies(sources, **options), options.get("keep", ()))


def read_assemblies(
    sources: Sequence[Source],
    *,
    schema: Schema | None = None,
    mapping: Mapping | None = None,
    patient_id: str | None = None,
    independent_rows: bool = False,
    drop: Collection[str] = (),
    keep: Collection[str] = (),
    **reading: Any,
) -> list[Assembly]:
    """`reading` holds further arguments of `read_source`."""
    if not sources:
        raise WardsumError("No data was given.", "Name at least one file or folder.")
    mapping = mapping or Mapping()
    expected = [*expected_names(schema, mapping), *drop, *keep, *filter(None, [patient_id])]
    if schema:
        schema, drop = narrowed(schema, mapping, drop)
    image = schema.imaging if schema else None
    sheets = [read_source(source, mapping, expected, image=image, **reading) for source in sources]
    draft_and_fill(sheets, patient_id)
    assemblies = []
    for sheet in sheets:
        assemblies.append(Assembly(sheet, schema, mapping, patient_id, drop))
        if not independent_rows:
            refuse_repeating_ids(assemblies[-1], schema.names if schema else keep)
    return assemblies


def tables_of(assemblies: list[Assembly], keep: Collection[str]) -> list[Table]:
    declared = assemblies[0].schema
    agreed = declared or draft_schema(assemblies, keep)
    refuse_published_ids(agreed)
    return [assembled(assembly, agreed, declared=bool(declared)) for assembly in assemblies]


def assembled(assembly: Assembly, schema: Schema, *, declared: bool) -> Table:
    frame = assembly.frame(schema, declared=declared)
    return table_of(assembly, schema, frame, row_digests(assembly.sheet))


def table_of(
    assembly: Assembly, schema: Schema, frame: pd.DataFrame, digests: NDArray[np.uint64]
) -> Table:
    sheet = assembly.sheet
    return Table(
        frame=frame,
        schema=assembly.marked(schema),
        row_digests=digests,
        images=sheet.images if schema.image else None,
        masks=sheet.masks if schema.mask else None,
        depths=sheet.depths if schema.image else None,
        geometries=sheet.geometries,
        patient_ids=assembly.patient_ids,
        held_out=sheet.held_out,
        row_names=np.array(sheet.row_names, dtype=object) if sheet.row_names else None,
        notes=tuple(sheet.notes),
        lines=sheet.lines,
        unlisted=pd.DataFrame(assembly.unlisted, copy=False) if assembly.unlisted else None,
    )


def coarse_size(patients: int) -> int:
    """The nearest of 10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100, 120, ...: a size to publish."""
    power: int = 10 ** max(len(str(patients)) - 2, 0)
    return power * min(_SIZE_STEPS, key=lambda step: abs(math.log(max(patients, 1) / power / step)))


def write_clean(table: Table, path: Path) -> None:
    header = {
        "version": CLEAN_VERSION,
        "schema": table.schema.model_dump(mode="json"),
        "notes": table.notes,
    }
    arrays = frame_to_arrays(table.frame, kept) | {"header": json_array(header)}
    if table.patient_ids is not None:
        arrays |= zip(_IDS, texts_to_arrays(as_arrow(table.patient_ids)), strict=True)
    if table.unlisted is not None:
        unlisted = pd.DataFrame({name: table.unlisted_in(name) for name in table.unlisted.columns})
        arrays |= {_UNLISTED + name: array for name, array in frame_to_arrays(unlisted).items()}
    for name in (*_SCAN_ARRAYS, "row_digests", "held_out"):
        if (array := getattr(table, name)) is not None:
            arrays[name] = array
    with replacing(path) as file:
        write_arrays(file, arrays)


def read_clean(path: Path) -> Table:
    """Its arrays are the file's own pages, mapped read-only."""
    try:
        arrays = mapped_arrays(path)
        header = json.loads(arrays["header"].tobytes())
        if header["version"] not in range(1, CLEAN_VERSION + 1):
            raise ValueError(f"it has version {header['version']}, from a newer Wardsum")
        unlisted = {
            name.removeprefix(_UNLISTED): array
            for name, array in arrays.items()
            if name.startswith(_UNLISTED)
        }
        ids: Texts | None = None
        if _IDS[0] in arrays:
            ids = as_pandas(texts_from_arrays(*(arrays[name] for name in _IDS)))
        elif header.get("patient_ids") is not None:
            ids = np.array(header["patient_ids"], dtype=object)
        return Table(
            frame=frame_from_arrays(arrays),
            schema=Schema.model_validate(header["schema"]),
            row_digests=arrays["row_digests"],
            images=arrays.get("images"),
            masks=arrays.get("masks"),
            depths=arrays.get("depths"),
            patient_ids=ids,
            held_out=arrays.get("held_out"),
            notes=tuple(header["notes"]),
            unlisted=frame_from_arrays(unlisted) if unlisted else None,
        )
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise WardsumError(
            f"Cannot read the dataset file {path}: {error}.",
            "Restore it from a backup, or add the dataset again from its source.",
        ) from None
