"""FHIR R4 bundles (.json) and bulk exports (.ndjson)."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from wardsum.data.readers.sheet import Sheet, text_of
from wardsum.data.recipes.history import EVENT_FIELDS, PATIENT_FIELDS, summarise
from wardsum.errors import WardsumError
from wardsum.text import counted, visible

Resource = dict[str, Any]
Row = tuple[Any, ...]

SUFFIXES = (".json", ".ndjson")
_WITHDRAWN = {"entered-in-error", "cancelled", "refuted"}
_DATES = ("effectiveDateTime", "onsetDateTime", "recordedDate", "authoredOn", "issued")


def fhir_files(source: Path) -> list[Path]:
    found = sorted(source.rglob("[!.]*")) if source.is_dir() else [source]
    return [path for path in found if path.suffix.lower() in SUFFIXES]


def read_fhir(source: Path, expected: Collection[str]) -> Sheet:
    patients: list[Row] = []
    events: list[Row] = []
    addresses: dict[str, str] = {}  # a bundle may refer to a patient by the entry's fullUrl
    seen: set[tuple[str, str, str]] = set()  # pages of a search repeat resources
    for path in fhir_files(source):
        try:
            for address, resource in _resources(path):
                kind, name = resource["resourceType"], resource.get("id") or _target(address)
                subject = _target(resource.get("subject", {}).get("reference", ""))
                if name and (kind, name, subject) in seen:
                    continue
                seen.add((kind, name, subject))
                if kind == "Patient":
                    addresses[_target(address) or name] = name
                    patients.append((name, *_patient(resource)))
                elif subject:
                    events += [(subject, *event) for event in _events(resource)]
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise WardsumError(
                f"{visible(str(path))} is not FHIR R4 JSON ({type(error).__name__}: "
                f"{visible(str(error))}).",
                "Export it again, or move it out of the folder.",
            ) from None
    history = pd.DataFrame(events, columns=EVENT_FIELDS)
    history["patient"] = [addresses.get(subject, subject) for subject in history["patient"]]
    people = pd.DataFrame(patients, columns=PATIENT_FIELDS)
    sheet = summarise(source, people, history, expected)
    if orphans := int((~history["patient"].isin(people["id"])).sum()):
        sheet.notes.append(f"Ignored {counted(orphans, 'event')} of patients not in the export.")
    return sheet


def _resources(path: Path) -> Iterator[tuple[str, Resource]]:
    with path.open("rb") as file:
        for document in file if path.suffix.lower() == ".ndjson" else [file.read()]:
            if document.strip():
                top = json.loads(document)
                bundle = top["resourceType"] == "Bundle"
                for entry in top.get("entry", []) if bundle else [{"resource": top}]:
                    if "resource" in entry:
                        yield entry.get("fullUrl", ""), entry["resource"]


def _target(reference: str) -> str:
    return reference.split("/_history")[0].rpartition("/")[2].removeprefix("urn:uuid:")


def _patient(patient: Resource) -> Row:
    races = (
        part["valueCoding"].get("display")
        for extension in patient.get("extension", [])
        if extension["url"].endswith("us-core-race")
        for part in extension.get("extension", [])
        if part["url"] == "ombCategory"
    )
    died_on = patient.get("deceasedDateTime")
    sex = {"female": "F", "male": "M"}.get(patient.get("gender", ""))
    died = bool(died_on or patient.get("deceasedBoolean"))
    return sex, next(races, None), patient.get("birthDate"), died_on, died


def _coding(concept: Resource | None) -> tuple[str | None, str | None]:
    coding = ((concept or {}).get("coding") or [{}])[0]
    return coding.get("code"), coding.get("display")


def _events(resource: Resource) -> Iterator[Row]:
    if _WITHDRAWN & {resource.get("status"), _coding(resource.get("verificationStatus"))[0]}:
        return
    period = resource.get("period") or resource.get("effectivePeriod") or {}
    date = next((resource[key] for key in _DATES if key in resource), period.get("start"))
    match resource["resourceType"]:
        case "Encounter":
            yield "encounter", None, None, date, None, None
        case "Condition":
            yield "condition", *_coding(resource.get("code")), date, None, None
        case "MedicationRequest":
            code = _coding(resource.get("medicationCodeableConcept"))[0]
            code = code or resource.get("medicationReference", {}).get("reference")
            yield "medication", code, None, date, None, None
        case "Observation":  # blood pressure keeps its two values in components
            for part in (resource, *resource.get("component", [])):
                quantity = part.get("valueQuantity", {})
                answer, wording = _coding(part.get("valueCodeableConcept"))
                typed = part.get("valueInteger", part.get("valueBoolean", wording or answer))
                if (value := quantity.get("value", typed)) is not None:
                    unit = quantity.get("code") or quantity.get("unit")
                    yield "observation", *_coding(part["code"]), date, text_of(value), unit
