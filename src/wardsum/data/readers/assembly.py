"""Matching a sheet's columns with a schema's, or with those of other sheets for a draft."""

from collections.abc import Collection
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.readers.cells import Cells
from wardsum.data.readers.conform import MisfitError, check_units, conform, is_beyond_bounds, mapped
from wardsum.data.readers.sheet import Sheet
from wardsum.data.rows.frames import typed
from wardsum.data.schema import Column, ImageShape, Mapping, Schema, find_name, listed, name_finder
from wardsum.data.schema.condition import parse_label
from wardsum.data.schema.draft import COMMON, Patients, draft_column
from wardsum.data.schema.identifiers import holds_patient_ids, patient_ids
from wardsum.errors import WardsumError, refuse_all

_MAX_PROBLEMS = 30


def expected_names(schema: Schema | None, mapping: Mapping) -> list[str]:
    sources = [rule.source or name for name, rule in mapping.columns.items()]
    return [*(schema.names if schema else ()), *mapping.header, *sources]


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
    return Schema(columns=columns, image=schema.image), [n for n in drop if not found[n]]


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
        self.sheet, self.mapping = sheet, mapping
        self.optional: Collection[str] = ()  # read as missing if absent or unreadable
        if not sheet.named:
            _name_by_place(sheet, schema)
        self.withheld = {sheet.column(name, "to drop").name for name in drop}
        self.patient_ids = None
        if patient_id := patient_id or sheet.patient_id:
            cells = sheet.column(patient_id, "for the patient id")
            self.patient_ids = patient_ids(cells)
            self.withheld.add(cells.name)
        held = {name: cells for name, cells in sheet.columns.items() if name not in self.withheld}
        find = name_finder(held)
        renamed = {
            name: held.get(find(rule.source or name) or "")
            for name, rule in mapping.columns.items()
        }
        taken = {cells.name for cells in renamed.values() if cells}
        taken.update(renamed)
        rest = {name: cells for name, cells in held.items() if name not in taken}
        self.columns = rest | {name: cells for name, cells in renamed.items() if cells}
        if not schema and (absent := [name for name, cells in renamed.items() if not cells]):
            sheet.notes.append(f"The mapping's {listed(absent)} matched no column.")
        self._find = name_finder(self.columns)
        self._mapped: dict[str, Cells] = {}

    @property
    def image(self) -> ImageShape | None:
        images = self.sheet.images
        return None if images is None else cast(ImageShape, images.shape[1:])

    def refuse_repeating_ids(self) -> None:
        if self.patient_ids is None and (found := _repeating_ids(self.sheet)):
            raise WardsumError(
                f"In {self.sheet.origin}, {listed(cells.name for cells in found)} looks like an id "
                "whose values repeat, so a patient may have several rows.",
                "Privacy is kept for each patient: name the patients' column with --patient-id, "
                "or give --independent-rows if each row is a different patient.",
            )

    def cells(self, name: str) -> Cells | None:
        if name not in self._mapped and (found := self._find(name)):
            self._mapped[name] = mapped(self.columns[found], name, self.mapping)
        return self._mapped.get(name)

    def frame(self, schema: Schema, *, declared: bool) -> pd.DataFrame:
        sheet, columns, problems = self.sheet, {}, []
        if schema.image and sheet.images is None:
            problems.append("images are needed: give an .npz file or a folder of images")
        for column in schema.columns:
            try:
                columns[column.name] = self._values(column, declared)
            except MisfitError as problem:
                if column.name not in self.optional:
                    problems.append(str(problem))
                gap = -1 if column.levels else np.nan
                columns[column.name] = typed(
                    column.levels or column.kind, np.full(sheet.length, gap)
                )
            if len(problems) == _MAX_PROBLEMS:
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
                f"Some values of {listed(beyond)} lie beyond the bounds; models see the bound."
            )
        used = {cells.name for cells in self._mapped.values()} | self.withheld
        if declared and (unused := [name for name in sheet.columns if name not in used]):
            sheet.notes.append(f"Left out {listed(unused)}: not in the schema.")
        return pd.DataFrame(columns, index=pd.RangeIndex(sheet.length))

    def _values(self, column: Column, declared: bool) -> Any:
        rule = self.mapping.of(column.name)
        if not (cells := self.cells(column.name)):
            name = rule.source or column.name
            if find_name(name, self.withheld):
                raise MisfitError(f"{listed([name])} is dropped or the patient id, yet is declared")
            unnamed = "" if self.sheet.named else " (the file has no header line)"
            raise MisfitError(f"there is no column {listed([name])}{unnamed}")
        values = conform(cells, column, rule)
        if declared:
            check_units(cells, column)
        return values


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


def _repeating_ids(sheet: Sheet) -> list[Cells]:
    return [
        cells
        for name, cells in sheet.columns.items()
        if holds_patient_ids(name) and len(cells.words.texts) < len(cells)
    ]


def _patients(assemblies: list[Assembly]) -> Patients:
    """Also where nobody named the id, so that one patient's many rows make no value common."""
    parts: list[NDArray[Any] | None] = []
    for assembly in assemblies:
        sheet = assembly.sheet
        likely = (c.words for c in _repeating_ids(sheet) if len(c.words.texts) >= COMMON)
        if assembly.patient_ids is not None:
            parts.append(assembly.patient_ids)
        elif ids := next(likely, None):
            parts.append(ids.texts.to_numpy(zero_copy_only=False)[ids.codes])
        else:
            parts.append(None)
    if all(part is None for part in parts):
        return None
    numbers = [
        np.arange(assembly.sheet.length) if part is None else pd.factorize(part)[0]
        for assembly, part in zip(assemblies, parts, strict=True)
    ]
    return np.concatenate([own * len(numbers) + place for place, own in enumerate(numbers)])


def draft_schema(assemblies: list[Assembly], keep: Collection[str]) -> Schema:
    first, notes = assemblies[0], list[str]()
    kept = {parse_label(name, first.columns)[0] for name in keep}
    for assembly in assemblies:
        if absent := [name for name in kept if not assembly.cells(name)]:
            raise WardsumError(
                f"{assembly.sheet.origin} has no column {listed(absent)} to keep.",
                f"Its columns are {listed(assembly.columns, 60)}.",
            )
    patients = _patients(assemblies)
    columns = []
    for name in first.columns:
        parts = [cells for assembly in assemblies if (cells := assembly.cells(name))]
        if len(parts) < len(assemblies):
            continue
        if name in first.sheet.declared and name not in first.mapping.columns:
            columns.append(first.sheet.declared[name])
        elif column := draft_column(name, parts, patients, name in kept, notes):
            rule = first.mapping.of(name)
            unit = "" if rule.converts else (rule.unit or parts[0].unit)[:40]
            about = {"unit": unit, "description": parts[0].description}
            columns.append(column.model_copy(update=about))
    for assembly in assemblies:
        if odd := [n for n in assembly.columns if not all(a.cells(n) for a in assemblies)]:
            assembly.sheet.notes.append(f"Dropped {listed(odd)}: not in every file.")
        assembly.sheet.notes += notes
    if not columns:
        refuse_all(
            f"{first.sheet.origin} has no column that can be published:",
            first.sheet.notes[:_MAX_PROBLEMS] or ["it has no labels"],
            "Check its separator and header, or declare its columns in a schema file.",
        )
    return Schema(columns=tuple(columns), image=first.image)
