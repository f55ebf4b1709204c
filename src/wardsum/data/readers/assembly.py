"""Matching a sheet's columns with a schema's."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from wardsum.data.readers.cells import Cells
from wardsum.data.readers.conform import (
    Conformed,
    MisfitError,
    check_fit,
    conform,
    is_beyond_bounds,
)
from wardsum.data.readers.dates import derived
from wardsum.data.readers.mapped import mapped, without
from wardsum.data.readers.sheet import Sheet
from wardsum.data.rows.frames import remade, typed
from wardsum.data.schema import Column, Mapping, Schema, find_name, listed, name_finder
from wardsum.data.schema.identifiers import patient_ids
from wardsum.data.scratch import kept
from wardsum.errors import WardsumError, refuse_all

MAX_PROBLEMS = 30


def expected_names(schema: Schema | None, mapping: Mapping) -> list[str]:
    sources = [rule.source or name for name, rule in mapping.columns.items()]
    dates = [name for rule in mapping.columns.values() for name in rule.date_columns]
    return [*(schema.names if schema else ()), *mapping.header, *sources, *dates]


def narrowed(schema: Schema, mapping: Mapping, drop: Collection[str]) -> tuple[Schema, list[str]]:
    """The schema without the dropped columns, and the dropped names that it never had."""
    if unknown := sorted(mapping.columns.keys() - schema.names):
        raise WardsumError(
            f"The mapping has {listed(unknown)}, which the schema does not.",
            "Name each [columns.NAME] as the schema does, and give the file's name as `source`.",
        )
    found = {name: find_name(name, schema.names) for name in drop}
    columns = tuple(column for column in schema.columns if column.name not in found.values())
    if not columns:
        raise WardsumError("Every column of the schema is dropped.", "Drop fewer.")
    return schema.changed(columns=columns), [n for n in drop if not found[n]]


class Assembly:
    """One sheet's columns under the schema's names, without the patient id and dropped ones."""

    def __init__(
        self,
        sheet: Sheet,
        schema: Schema | None,
        mapping: Mapping,
        patient_id: str | None = None,
        drop: Collection[str] = (),
    ) -> None:
        self.sheet, self.schema, self.mapping = sheet, schema, mapping
        self.optional: Collection[str] = ()  # read as missing if absent or unreadable
        if not sheet.named:
            _name_by_place(sheet, schema)
        self.withheld = {sheet.column(name, "to drop").name for name in drop}
        self.patient_ids = None
        if patient_id := patient_id or sheet.patient_id:
            cells = sheet.column(patient_id, "for the patient id")
            self.patient_ids = patient_ids(cells)
            self.withheld |= {cells.name, sheet.patient_id or cells.name}
        from_dates = {
            name: self._derived(name) for name, rule in mapping.columns.items() if rule.date_columns
        }
        held = {name: cells for name, cells in sheet.columns.items() if name not in self.withheld}
        find = name_finder(held)
        renamed = {
            name: from_dates.get(name) or held.get(find(rule.source or name) or "")
            for name, rule in mapping.columns.items()
        }
        taken = {cells.name for cells in renamed.values() if cells}
        taken.update(renamed)
        rest = {name: cells for name, cells in held.items() if name not in taken}
        self.columns = rest | {name: cells for name, cells in renamed.items() if cells}
        if not schema and (absent := [name for name, cells in renamed.items() if not cells]):
            sheet.notes.append(f"The mapping's {listed(absent)} matched no column.")
        self._find = name_finder(self.columns)
        self._declared = schema.by_name() if schema else {}
        self._mapped: dict[str, Cells] = {}
        self.unlisted: dict[str, pd.Categorical] = {}  # filled by `frame`

    def _derived(self, name: str) -> Cells:
        rule = self.mapping.of(name)

        def dates(source: str) -> Cells:
            cells = self.sheet.column(source, f"for the dates of {listed([name])}")
            self.withheld.add(cells.name)
            return without(cells, [*self.mapping.missing, *rule.missing])

        return derived(name, rule, rule.date_format or self.mapping.date_format, dates)

    def cells(self, name: str) -> Cells | None:
        if name not in self._mapped and (found := self._find(name)):
            column = self._declared.get(name) or self.sheet.declared.get(name)
            notes = self.sheet.notes
            self._mapped[name] = mapped(self.columns[found], name, self.mapping, column, notes)
        return self._mapped.get(name)

    def marked(self, schema: Schema) -> Schema:
        """Which conditions precede other records is the recipe's to say, whatever a schema does."""

        def mark(column: Column) -> Column:
            cells = self._mapped.get(column.name)
            own = self.sheet.declared.get(cells.name) if cells is not None else None
            return column.changed(prevalent=own.prevalent) if own else column

        return (
            schema.changed(columns=tuple(map(mark, schema.columns)))
            if self.sheet.declared
            else schema
        )

    def typed(self, name: str) -> pa.Array | pa.ChunkedArray:
        """A column's cells before the mapping."""
        return self.columns[self._find(name) or name].text

    def gaps(self, column: Column) -> Any:
        gap = -1 if column.levels else np.nan
        return remade(typed(column.levels or column.kind, np.full(self.sheet.length, gap)), kept)

    def absent_images(self, schema: Schema) -> list[str]:
        if schema.image and self.sheet.images is None:
            return ["images are needed: give an .npz file or a folder of images"]
        return []

    def conformed(self, column: Column) -> Conformed:
        rule = self.mapping.of(column.name)
        if (cells := self.cells(column.name)) is None:
            name = rule.source or column.name
            if find_name(name, self.withheld):
                raise MisfitError(
                    f"{listed([name])} is dropped, a date or the patient id, yet is declared"
                )
            unnamed = "" if self.sheet.named else " (the file has no header line)"
            raise MisfitError(f"there is no column {listed([name])}{unnamed}")
        return conform(cells, column, rule)

    def frame(self, schema: Schema, *, declared: bool) -> pd.DataFrame:
        """Refuses the sheet unless every cell fits."""
        sheet, columns, problems = self.sheet, {}, self.absent_images(schema)
        for column in schema.columns:
            try:
                columns[column.name] = self._values(column, declared)
            except MisfitError as problem:
                if column.name not in self.optional:
                    problems.append(str(problem))
                columns[column.name] = self.gaps(column)
            if len(problems) == MAX_PROBLEMS:
                problems.append("and perhaps more")
                break
        refuse_all(
            f"{sheet.origin} does not fit the schema:" if declared else "Some cells are unclear:",
            problems,
            "Correct the file, or give its column names, missing codes, level spellings and units "
            "in a mapping file (docs/data.md).",
        )
        if beyond := [c.name for c in schema.columns if is_beyond_bounds(columns[c.name], c).any()]:
            sheet.notes.append(
                f"Some values of {listed(beyond)} lie beyond the bounds, and are kept as they are."
            )
        used = {cells.name for cells in self._mapped.values()} | self.withheld
        if declared and (unused := [name for name in sheet.columns if name not in used]):
            sheet.notes.append(f"Left out {listed(unused)}: not in the schema.")
        return pd.DataFrame(columns, index=pd.RangeIndex(sheet.length), copy=False)

    def _values(self, column: Column, declared: bool) -> Any:
        conformed, cells = self.conformed(column), self._mapped[column.name]
        if conformed.faults:
            faulty, complaint = conformed.faults[0]
            raise MisfitError(f"{cells.first(faulty)} {complaint}")
        rule = self.mapping.of(column.name)
        if declared:
            check_fit(cells, column, rule, conformed)
        # An owner who groups codes by ranges means the rest to be one group too.
        if conformed.unlisted is not None and not rule.ranges:
            self.unlisted[column.name] = conformed.unlisted
        return conformed.values


def _name_by_place(sheet: Sheet, schema: Schema | None) -> None:
    if (
        schema
        and len(schema.names) == len(sheet.columns)
        and not sheet.columns.keys() & schema.names
    ):
        sheet.columns = dict(zip(schema.names, sheet.columns.values(), strict=True))
        for name, cells in sheet.columns.items():
            cells.name = name
        sheet.notes.append(
            "The file has no header, so its columns are taken in the schema's order."
        )
    else:
        sheet.notes.append("The file has no header, so its columns are column_1, column_2, ...")
