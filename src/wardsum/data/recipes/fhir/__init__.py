"""FHIR R4 bundles (.json) and bulk exports (.ndjson)."""

from pathlib import Path

import pandas as pd

from wardsum.data.recipes.fhir.events import Row, events_of, patient_of
from wardsum.data.recipes.fhir.export import Export, fhir_files
from wardsum.data.recipes.history import EVENT_FIELDS, PATIENT_FIELDS, History, gather
from wardsum.text import counted

__all__ = ["fhir_files", "read_fhir"]


def read_fhir(source: Path) -> History:
    export = Export(source)
    patients: list[Row] = []
    events: list[Row] = []
    for number, (name, resource) in enumerate(export.current()):
        with export.explained():
            if resource["resourceType"] != "Patient":
                events += events_of(resource, str(number), export)
            elif export.survivor(name) == name:
                patients.append((name, *patient_of(resource)))
    history = gather(
        source,
        pd.DataFrame(patients, columns=PATIENT_FIELDS),
        pd.DataFrame(events, columns=EVENT_FIELDS),
    )
    if count := len(export.other_files):
        history.notes.append(f"Skipped JSON that is no FHIR resource in {counted(count, 'file')}.")
    return history
