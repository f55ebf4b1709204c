"""Rows to predict for. None is lost or refused for its cells: each says what is wrong with it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from wardsum.data.readers.assembly import Assembly, expected_names
from wardsum.data.readers.conform import Fault, MisfitError, is_beyond_bounds
from wardsum.data.readers.sheet import Ragged, Sheet
from wardsum.data.readers.sources import Source, read_source
from wardsum.data.rows.texts import Texts, as_pandas, blank_texts, texts_by_batch
from wardsum.data.schema import Column, Mapping, Schema, find_name, listed
from wardsum.data.schema.identifiers import holds_patient_ids
from wardsum.data.scratch import kept
from wardsum.data.table import Table, table_of
from wardsum.errors import WardsumError, refuse_all

_ENOUGH_TO_JUDGE_A_COLUMN = 20


@dataclass(frozen=True, eq=False, repr=False)
class Cases:
    """Each frame has the rows and columns of `table.frame`."""

    table: Table  # `table.lines` has each row's line, and `table.row_names` each image's file
    ids: Texts | None  # the id column as it was typed
    typed: pd.DataFrame  # the text of each cell, in the file's own units
    faults: pd.DataFrame  # why a cell is unreadable, as "'70 kg' is not a plain number", or ""
    missing: pd.DataFrame  # True where a cell is empty or holds a missing code
    beyond_bounds: pd.DataFrame  # True where a number, kept as it is, lies beyond the bounds
    mostly_beyond: frozenset[str]  # the columns where that is so for most of the whole source
    row_faults: Texts  # why a whole row is unreadable, or ""
    id_column: str | None = None

    @classmethod
    def of(cls, table: Table, columns: Collection[Column]) -> "Cases":
        """These columns of rows that have already been read."""
        if absent := [column.name for column in columns if column.name not in table.frame]:
            raise WardsumError(f"The table has no {listed(absent)}.", "The model reads it.")
        frame, blank = table.frame[[column.name for column in columns]], blank_texts(len(table))
        faults = dict.fromkeys(frame.columns, blank)
        return cls(
            table=table,
            ids=table.patient_ids,
            typed=frame,
            row_faults=blank,
            id_column=None if table.patient_ids is None else "id",
            **_judged(frame, faults, columns),
        )

    def part(self, rows: slice) -> "Cases":
        frames: dict[str, Any] = {
            name: getattr(self, name).iloc[rows].reset_index(drop=True)
            for name in ("typed", "faults", "missing", "beyond_bounds")
        }
        return replace(
            self,
            table=self.table.take(np.arange(rows.start, rows.stop)),
            ids=None if self.ids is None else self.ids[rows],
            row_faults=self.row_faults[rows],
            **frames,
        )


def load_cases(
    source: Source,
    schema: Schema,
    *,
    mapping: Mapping | None = None,
    id_column: str | None = None,
    usual_id: str | None = None,
    optional: Collection[str] = (),
    labels: Path | None = None,
) -> Cases:
    """Every row in order, empty ones among them too. Titles and footnotes are not rows.

    The `optional` columns, such as the outcome, are missing if the source lacks them. Any other
    absent column, or one in another unit than the schema's, is refused.

    Without `id_column`, the ids are those of `usual_id` if the source has it, or else of a column
    that is named like a patient's id.
    """
    mapping = mapping or Mapping()
    expected = [*expected_names(schema, mapping), *filter(None, [id_column])]
    sheet = read_source(
        source, mapping, expected, image=schema.imaging, labels=labels, every_row=True
    )
    id_column = id_column or (usual_id and find_name(usual_id, sheet.columns))
    id_column = id_column or _likely_id(sheet, schema)
    id_cells = sheet.column(id_column, "for the id") if id_column else None
    sheet.patient_id = None  # a row without its id still gets its line
    schema = schema.changed(columns=tuple(map(_accepting_fractions, schema.columns)))
    assembly = Assembly(sheet, _in_file(schema, sheet, optional), mapping)
    index, blank = pd.RangeIndex(sheet.length), blank_texts(sheet.length)
    values, typed, faults, problems = {}, {}, {}, assembly.absent_images(schema)
    for column in schema.columns:
        typed[column.name] = faults[column.name] = blank
        try:
            conformed = assembly.conformed(column)
        except MisfitError as problem:
            if column.name not in optional:
                problems.append(str(problem))
            values[column.name] = assembly.gaps(column)
            continue
        values[column.name] = conformed.values
        typed[column.name] = as_pandas(texts := assembly.typed(column.name))
        if found := conformed.faults:
            explain = partial(_explained, found, texts)
            faults[column.name] = as_pandas(texts_by_batch(explain, range(sheet.length)))
        # In a file without a header, an outcome that never fits shows another order of columns.
        if column.name in optional and not sheet.named and np.all(faults[column.name] != ""):
            problems.append(f"{listed([column.name])} is not in its place, and there is no header")
    refuse_all(
        f"{sheet.origin} does not fit the model:",
        problems,
        "Correct the file, or give its column names and units in a mapping file (docs/data.md).",
    )
    frame = pd.DataFrame(values, index, copy=False)
    return Cases(
        # Only rows that a site stores need digests, which take a third of the time to read them.
        table=table_of(assembly, schema, frame, np.zeros(sheet.length, np.uint64)),
        ids=as_pandas(id_cells.text) if id_cells else None,
        typed=pd.DataFrame(typed, index, copy=False),
        row_faults=_row_faults(sheet),
        id_column=id_cells.name if id_cells else None,
        **_judged(frame, faults, schema.columns),
    )


def _judged(
    frame: pd.DataFrame, faults: dict[str, Texts], columns: Collection[Column]
) -> dict[str, Any]:
    """The fields of `Cases` that say what is wrong with each cell."""
    missing, beyond, mostly = {}, {}, set()
    for column in columns:
        name, gaps = column.name, frame[column.name].isna().to_numpy()
        missing[name] = kept(gaps & (faults[name] == ""))
        beyond[name] = kept(is_beyond_bounds(frame[name], column))
        present = np.count_nonzero(~gaps)
        if present >= _ENOUGH_TO_JUDGE_A_COLUMN and 2 * np.count_nonzero(beyond[name]) > present:
            mostly.add(name)
    return {
        "faults": pd.DataFrame(faults, frame.index, copy=False),
        "missing": pd.DataFrame(missing, frame.index, copy=False),
        "beyond_bounds": pd.DataFrame(beyond, frame.index, copy=False),
        "mostly_beyond": frozenset(mostly),
    }


def _explained(faults: list[Fault], typed: pa.Array, rows: range) -> pa.Array:
    """Each of these rows' first fault."""
    part, texts = slice(rows.start, rows.stop), np.full(len(rows), "", object)
    for cells, complaint in reversed(faults):
        faulty = typed[part].filter(cells[part]).to_pylist()
        texts[cells[part]] = [f"{listed([text[:60]])} {complaint}" for text in faulty]
    return pa.array(texts, pa.large_string())


def _row_faults(sheet: Sheet) -> Texts:
    if sheet.unusable:
        faults = np.full(sheet.length, "", object)
        faults[list(sheet.unusable)] = [f"cannot be used: {why}" for why in sheet.unusable.values()]
        return faults
    return _ragged_rows(sheet.ragged, sheet.lines) if sheet.ragged else blank_texts(sheet.length)


def _ragged_rows(ragged: Ragged, lines: NDArray[Any] | None) -> Texts:
    def complaints(part: NDArray[Any]) -> pa.Array:
        places = ragged.rows.searchsorted(part).clip(max=len(ragged.rows) - 1)
        found, texts = ragged.rows[places] == part, np.full(len(part), "", object)
        texts[found] = list(map(ragged.complaint, ragged.fields[places[found]].tolist()))
        return pa.array(texts, pa.large_string())

    return as_pandas(texts_by_batch(complaints, lines))


def _likely_id(sheet: Sheet, schema: Schema) -> str | None:
    others = [name for name in sheet.columns if name not in schema.names]
    return sheet.patient_id or next(filter(holds_patient_ids, others), None)


def _accepting_fractions(column: Column) -> Column:
    """A model that was fitted on whole years can take an age of 61.5."""
    return column.model_copy(update={"kind": "number", "values": ()}) if column.bounds else column


def _in_file(schema: Schema, sheet: Sheet, optional: Collection[str]) -> Schema:
    """A file without a header may leave out the optional columns, if they come last."""
    needed = schema.columns[: len(sheet.columns)]
    if not sheet.named and needed and {*schema.names[len(needed) :]} <= {*optional}:
        return schema.changed(columns=needed)
    return schema
