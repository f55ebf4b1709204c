"""Rows to predict for. None is lost or refused for its cells: each says what is wrong with it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.readers.assembly import Assembly, expected_names
from wardsum.data.readers.conform import MisfitError, is_beyond_bounds
from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.sources import Source, read_source
from wardsum.data.rows.texts import Texts
from wardsum.data.schema import Column, Mapping, Schema, find_name, listed
from wardsum.data.schema.identifiers import holds_patient_ids
from wardsum.data.table import Table, table_of
from wardsum.errors import WardsumError, refuse_all


@dataclass(frozen=True, eq=False, repr=False)
class Cases:
    """Each frame has the rows and columns of `table.frame`."""

    table: Table  # `table.lines` has each row's line, and `table.row_names` each image's file
    ids: Texts | None  # the id column as it was typed
    typed: pd.DataFrame  # the text of each cell, in the file's own units
    faults: pd.DataFrame  # why a cell is unreadable, as "'70 kg' is not a plain number", or ""
    missing: pd.DataFrame  # True where a cell is empty or holds a missing code
    beyond_bounds: pd.DataFrame  # True where a number, kept as it is, lies beyond the bounds
    row_faults: NDArray[np.object_]  # why a whole row is unreadable, or ""
    id_column: str | None = None

    @classmethod
    def of(cls, table: Table, columns: Collection[Column]) -> "Cases":
        """These columns of rows that have already been read."""
        if absent := [column.name for column in columns if column.name not in table.frame]:
            raise WardsumError(f"The table has no {listed(absent)}.", "The model reads it.")
        frame = table.frame[[column.name for column in columns]]
        beyond = {c.name: is_beyond_bounds(frame[c.name], c) for c in columns}
        return cls(
            table=table,
            ids=table.patient_ids,
            typed=frame,
            faults=pd.DataFrame("", frame.index, frame.columns),
            missing=frame.isna(),
            beyond_bounds=pd.DataFrame(beyond, frame.index),
            row_faults=np.full(len(table), "", object),
            id_column=None if table.patient_ids is None else "id",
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
    index = pd.RangeIndex(sheet.length)
    values, typed, faults, problems = {}, {}, {}, assembly.absent_images(schema)
    for column in schema.columns:
        typed[column.name] = faults[column.name] = np.full(sheet.length, "", dtype=object)
        try:
            conformed = assembly.conformed(column)
        except MisfitError as problem:
            if column.name not in optional:
                problems.append(str(problem))
            values[column.name] = assembly.gaps(column)
            continue
        values[column.name] = conformed.values
        typed[column.name] = texts = assembly.typed(column.name)
        for cells, complaint in reversed(conformed.faults):
            faults[column.name][cells] = [f"{listed([t[:60]])} {complaint}" for t in texts[cells]]
        # In a file without a header, an outcome that never fits shows another order of columns.
        if column.name in optional and not sheet.named and (faults[column.name] != "").all():
            problems.append(f"{listed([column.name])} is not in its place, and there is no header")
    refuse_all(
        f"{sheet.origin} does not fit the model:",
        problems,
        "Correct the file, or give its column names and units in a mapping file (docs/data.md).",
    )
    frame, fault_frame = pd.DataFrame(values, index), pd.DataFrame(faults, index)
    beyond = {c.name: is_beyond_bounds(values[c.name], c) for c in schema.columns}
    lines = sheet.lines if sheet.ragged and sheet.lines is not None else [None] * sheet.length
    return Cases(
        table=table_of(assembly, schema, frame),
        ids=np.array(id_cells.text.to_pylist(), dtype=object) if id_cells else None,
        typed=pd.DataFrame(typed, index),
        faults=fault_frame,
        missing=frame.isna() & (fault_frame == ""),
        beyond_bounds=pd.DataFrame(beyond, index),
        row_faults=np.array([sheet.ragged.get(line, "") for line in lines], dtype=object),
        id_column=id_cells.name if id_cells else None,
    )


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
