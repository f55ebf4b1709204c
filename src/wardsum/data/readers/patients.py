"""Which rows are one patient's, and keeping their ids out of a schema."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.readers.assembly import Assembly
from wardsum.data.readers.cells import Cells
from wardsum.data.readers.sheet import Sheet
from wardsum.data.rows.texts import as_arrow
from wardsum.data.rows.words import words_of
from wardsum.data.schema import Schema, listed
from wardsum.data.schema.draft import Patients
from wardsum.data.schema.identifiers import (
    holds_patient_ids,
    labels_individuals,
    names_one_person,
    repeats,
)
from wardsum.data.schema.kinds import COMMON
from wardsum.data.scratch import gathered
from wardsum.errors import WardsumError


def refuse_repeating_ids(assembly: Assembly, published: Collection[str]) -> None:
    """What only looks like an id is none if it is published, or each person has one row."""
    if assembly.patient_ids is not None:
        return
    sheet = assembly.sheet
    found = _repeating_ids(sheet)
    if not found and not any(map(names_one_person, sheet.columns)):
        features = {cells.name for name in published if (cells := assembly.cells(name))}
        others = (cells for name, cells in sheet.columns.items() if name not in features)
        found = [cells for cells in others if labels_individuals(cells) and repeats(cells)]
    if found:
        raise WardsumError(
            f"In {sheet.origin}, {listed(cells.name for cells in found)} looks like an id "
            "whose values repeat, so a patient may have several rows.",
            "Privacy is kept for each patient: name the patients' column with --patient-id, "
            "or give --independent-rows if each row is a different patient.",
        )


def refuse_published_ids(schema: Schema) -> None:
    ids = [c.name for c in schema.columns if len(c.levels) > 2 and holds_patient_ids(c.name)]
    if ids:
        raise WardsumError(
            f"The schema would publish the values of {listed(ids)}, which names an identifier.",
            "Give it as --patient-id, and neither declare nor keep it. If it is no identifier, "
            "give it another name with `source` in a mapping file.",
        )


def _repeating_ids(sheet: Sheet) -> list[Cells]:
    return [c for name, c in sheet.columns.items() if holds_patient_ids(name) and repeats(c)]


def likely_patients(assemblies: list[Assembly]) -> Patients:
    """Also where nobody named the id, so that one patient's many rows make no value common."""
    numbers: list[NDArray[Any] | None] = []
    for assembly in assemblies:
        if assembly.patient_ids is not None:
            numbers.append(words_of(as_arrow(assembly.patient_ids)).codes)
            continue
        likely = (c.words for c in _repeating_ids(assembly.sheet) if len(c.words.texts) >= COMMON)
        ids = next(likely, None)
        numbers.append(ids.spread(words_of(ids.texts).codes) if ids else None)
    if all(own is None for own in numbers):
        return None
    parts, patients = [], 0
    for assembly, own in zip(assemblies, numbers, strict=True):
        parts.append(np.intp(patients) + (np.arange(assembly.sheet.length) if own is None else own))
        patients = parts[-1].max() + 1
    return gathered(parts, sum(map(len, parts)))
