"""One drafted schema for the columns that several sheets share."""

from collections.abc import Collection

from wardsum.data.readers.assembly import MAX_PROBLEMS, Assembly
from wardsum.data.readers.patients import likely_patients
from wardsum.data.schema import Schema, listed
from wardsum.data.schema.condition import parse_label
from wardsum.data.schema.draft import draft_column
from wardsum.errors import WardsumError, refuse_all


def draft_schema(assemblies: list[Assembly], keep: Collection[str]) -> Schema:
    first, notes = assemblies[0], list[str]()
    kept = {parse_label(name, first.columns)[0] for name in keep}
    for assembly in assemblies:
        if absent := [name for name in kept if not assembly.cells(name)]:
            raise WardsumError(
                f"{assembly.sheet.origin} has no column {listed(absent)} to keep.",
                f"Its columns are {listed(assembly.columns, 60)}.",
            )
    patients = likely_patients(assemblies)
    columns = []
    for name in first.columns:
        parts = [cells for assembly in assemblies if (cells := assembly.cells(name))]
        if len(parts) < len(assemblies):
            continue
        if name in first.sheet.declared and name not in first.mapping.columns:
            columns.append(first.sheet.declared[name])
        elif name not in kept and any(name in each.sheet.bookkeeping for each in assemblies):
            notes.append(f"Dropped {listed([name])}: it looks like REDCap's bookkeeping.")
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
        check = (
            "Give each class more images"
            if first.sheet.imaging
            else "Check its separator and header"
        )
        refuse_all(
            f"{first.sheet.origin} has no column that can be published:",
            first.sheet.notes[:MAX_PROBLEMS] or ["it has no labels"],
            f"{check}, or declare its columns in a schema file.",
        )
    image, pixels, mask = first.sheet.imaging or (None, None, None)
    return Schema(columns=tuple(columns), image=image, pixels=pixels, mask=mask)
