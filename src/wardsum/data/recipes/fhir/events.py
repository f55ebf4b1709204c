"""What one resource says: its codes, its time and its values."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import pandas as pd

from wardsum.data.readers.sheet import text_of
from wardsum.data.recipes.cohort import ADMISSION, VISIT
from wardsum.data.recipes.fhir.export import KINDS, Export, Resource, subject_of
from wardsum.data.recipes.history import VISIT_CLASS

Row = tuple[Any, ...]
_Span = tuple[str | None, str | None]

_DID_NOT_HAPPEN = {
    "entered-in-error",
    "cancelled",
    "refuted",
    "not-done",
    "not-taken",
    "declined",
    "draft",
    "planned",
    "intended",
    "preparation",
}
_INPATIENT = ("IMP", "ACUTE", "NONAC")
_WHEN = ("effective", "onset", "performed", "occurrence")
_FILED = ("recordedDate", "whenHandedOver", "authoredOn", "issued", "dateAsserted", "recorded")
_DAYS_IN = {"a": 365.25, "mo": 365.25 / 12, "wk": 7, "d": 1, "h": 1 / 24, "min": 1 / 1440}
_NUMBER_AND_UNIT = re.compile(r"([<>=≤≥ ]*-?[\d.]+) +([^\d\s]*[/%]\S*|[a-zA-Zµ]{1,4})")
_NO_CODE = (None, None, None)


def patient_of(patient: Resource) -> Row:
    races = (
        part.get("valueCoding", {}).get("display")
        for extension in patient.get("extension", [])
        if extension["url"].endswith("us-core-race")
        for part in extension.get("extension", [])
        if part["url"] == "ombCategory"
    )
    died_on = patient.get("deceasedDateTime")
    sex = {"female": "F", "male": "M"}.get(patient.get("gender", ""))
    died = bool(died_on or patient.get("deceasedBoolean"))
    return sex, next(races, None), patient.get("birthDate"), died_on, died


def events_of(resource: Resource, entry: str, export: Export) -> Iterator[Row]:
    """Rows of EVENT_FIELDS, one for each coding."""
    kind = KINDS.get(resource["resourceType"])
    verdicts = {code for _, code, _ in _codings(resource.get("verificationStatus"))}
    if not kind or _DID_NOT_HAPPEN & {resource.get("status"), *verdicts}:
        return
    if resource.get("doNotPerform") or _is_about_another(resource, export):
        return
    patient = export.name_of("Patient", subject_of(resource))
    span = _span(resource, export)
    if kind != "observation":
        for coding in _codes(resource, kind, export) or [_NO_CODE]:
            yield patient, entry, kind, *coding, *span, None, None
        return
    # Blood pressure keeps its two values in components.
    for place, part in enumerate([resource, *resource.get("component", [])]):
        value, unit = _value(part)
        if value is not None:
            for coding in _codings(part.get("code")):
                yield patient, f"{entry}.{place}", kind, *coding, *span, value, unit


def _is_about_another(resource: Resource, export: Export) -> bool:
    """Such as the heart rate of a foetus, filed under the mother."""
    people = r"\b(Patient|RelatedPerson|Device|BodyStructure)\b"
    patient = export.name_of("Patient", subject_of(resource))
    return any(
        re.search(people, f"{focus.get('reference', '')} {focus.get('type', '')}")
        and export.name_of("Patient", focus) != patient
        for focus in resource.get("focus", [])
    )


def _codings(concept: Resource | None) -> list[Row]:
    concept = concept or {}
    return [
        (coding.get("system"), coding["code"], coding.get("display"))
        for coding in concept.get("coding", [])
        if "code" in coding
    ]


def _codes(resource: Resource, kind: str, export: Export) -> list[Row]:
    if kind == VISIT:
        codes = [coding for concept in resource.get("type", []) for coding in _codings(concept)]
        if resource.get("class", {}).get("code") in _INPATIENT:
            codes.append((VISIT_CLASS, ADMISSION, None))
        return codes
    if kind != "medication":
        return _codings(resource.get("code") or resource.get("vaccineCode"))
    reference = resource.get("medicationReference", {})
    concept = resource.get("medicationCodeableConcept")
    concept = concept or export.resolve("Medication", reference, resource).get("code", {})
    uncoded = concept.get("text") or reference.get("display") or reference.get("reference")
    return _codings(concept) or [(None, uncoded, None)]


def _span(resource: Resource, export: Export) -> _Span:
    """When it happened, and by when it was known."""
    if resource["resourceType"] == "Encounter":
        period = resource.get("period", {})
        return period.get("start") or period.get("end"), None
    start, end = next(filter(any, _stated_times(resource, export)), (None, None))
    match KINDS[resource["resourceType"]]:
        case "condition":  # a diagnosis is often made long after its onset
            return start, max(filter(None, [end, resource.get("recordedDate")]), default=None)
        case "medication":  # a course is known from its first day
            return start or end, None
    return start, end


def _stated_times(resource: Resource, export: Export) -> Iterator[_Span]:
    """The best first."""
    for stem in _WHEN:
        yield resource.get(f"{stem}DateTime") or resource.get(f"{stem}Instant"), None
        timing = resource.get(f"{stem}Timing", {})
        if moments := timing.get("event"):
            yield min(moments), max(moments)
        period = resource.get(f"{stem}Period") or timing.get("repeat", {}).get("boundsPeriod", {})
        yield period.get("start"), period.get("end")
        age = resource.get(f"{stem}Age")
        ages = {"low": age, "high": age} if age else resource.get(f"{stem}Range")
        if ages:
            born = export.resolve("Patient", subject_of(resource), resource).get("birthDate")
            yield _at_age(born, ages.get("low"), 0), _at_age(born, ages.get("high"), 1)
    for key in _FILED:
        yield resource.get(key), None
    visit = resource.get("encounter") or resource.get("context") or {}
    period = export.resolve("Encounter", visit, resource).get("period", {})
    yield period.get("start"), period.get("end")


def _at_age(born: str | None, age: Resource | None, later: int) -> str | None:
    """A patient is 40 for a whole year: `later` is 1 for its end."""
    if not born or not age or "value" not in age or age.get("code", "a") not in _DAYS_IN:
        return None
    days = (age["value"] + later) * _DAYS_IN[age.get("code", "a")]
    return (pd.Timestamp(born).date() + timedelta(days=round(days))).isoformat()


def _value(part: Resource) -> tuple[str | None, str | None]:
    """The text that a table would hold, and its unit."""
    if quantity := part.get("valueQuantity"):
        return _amount(quantity), _unit(quantity)
    if concept := part.get("valueCodeableConcept"):
        _, code, wording = next(iter(_codings(concept)), _NO_CODE)
        return wording or code or concept.get("text"), None
    if limits := part.get("valueRange"):
        low, high = (_amount(limits.get(end, {})) for end in ("low", "high"))
        text = f"{low}-{high}" if low and high else f">={low}" if low else high and f"<={high}"
        return text, _unit(limits.get("low") or limits.get("high") or {})
    if ratio := part.get("valueRatio"):
        above, below = ratio.get("numerator", {}), ratio.get("denominator", {})
        if "value" not in above or not below.get("value"):
            return None, None
        unit = "/".join(_unit(side) or "1" for side in (above, below))
        quotient = above | {"value": above["value"] / below["value"]}
        return _amount(quotient), None if unit == "1/1" else unit.removesuffix("/1")
    if "valueString" in part:
        text = part["valueString"].strip()
        if measured := _NUMBER_AND_UNIT.fullmatch(text):
            return measured[1], measured[2]
        return text, None
    others = (part.get(f"value{form}") for form in ("Integer", "Boolean", "DateTime", "Time"))
    value = next((v for v in others if v is not None), part.get("valuePeriod", {}).get("start"))
    return None if value is None else text_of(value), None


def _amount(quantity: Resource) -> str | None:
    value = quantity.get("value")
    return None if value is None else quantity.get("comparator", "") + text_of(value)


def _unit(quantity: Resource) -> str | None:
    return quantity.get("code") or quantity.get("unit")
