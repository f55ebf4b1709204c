"""An export's resources in their latest versions, and what their references point to."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from wardsum.errors import WardsumError
from wardsum.text import visible

Resource = dict[str, Any]

KINDS = {
    "Encounter": "visit",
    "Condition": "condition",
    "Observation": "observation",
    "Procedure": "procedure",
    "Immunization": "immunization",
    "MedicationRequest": "medication",
    "MedicationStatement": "medication",
    "MedicationDispense": "medication",
    "MedicationAdministration": "medication",
}
# What is kept at hand of the resources that others refer to.
_REFERRED_TO = {"Patient": ("birthDate", "link"), "Encounter": ("period",), "Medication": ("code",)}
_USED = {*KINDS, *_REFERRED_TO}
_SUFFIXES = (".json", ".ndjson", ".json.gz", ".ndjson.gz")
_DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    ArithmeticError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)


class _Version(NamedTuple):
    """These sort from the oldest to the latest."""

    updated: float
    number: int
    place: int  # in the export
    name: str
    kept: Resource


def fhir_files(source: Path) -> list[Path]:
    found = sorted(source.rglob("[!.]*")) if source.is_dir() else [source]
    return [path for path in found if path.name.lower().endswith(_SUFFIXES)]


class Export:
    """The files are read twice, so that only an index of them is ever in memory."""

    def __init__(self, source: Path) -> None:
        self._files, self._reading = fhir_files(source), source
        self.other_files: set[Path] = set()
        self._latest: dict[tuple[str, str, str], _Version] = {}
        self._names: dict[tuple[str, str], set[str]] = {}  # by type and address or identifier
        self._located: set[tuple[str, str]] = set()  # those whose server is known
        self._referred: dict[tuple[str, str], _Version] = {}
        self._merged: dict[str, str] = {}
        deletions: dict[tuple[str, ...], float] = {}
        with self.explained():
            for place, entry in enumerate(self._entries()):
                request = entry.get("request", {})
                if request.get("method") == "DELETE":
                    when = entry.get("response", {}).get("lastModified")
                    target = tuple(_unversioned(request["url"]).split("/")[-2:])
                    moment = _seconds(when) if when else float("inf")
                    deletions[target] = max(moment, deletions.get(target, moment))
                elif entry.get("resource", {}).get("resourceType") in _USED:
                    self._index(place, entry)
            self._merged = self._follow_merges()
        self._places = {
            version.place: version.name
            for key, version in self._latest.items()
            if version.updated > deletions.get(key[:2], float("-inf"))
        }

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, RecursionError) as error:
            raise WardsumError(
                f"{visible(str(self._reading))} is not FHIR R4 JSON ({type(error).__name__}: "
                f"{visible(str(error))}).",
                "Export it again, or move it out of the folder.",
            ) from None

    def current(self) -> Iterator[tuple[str, Resource]]:
        for place, entry in enumerate(self._entries()):
            if place in self._places:
                yield self._places[place], entry["resource"]

    def _entries(self) -> Iterator[Resource]:
        for path in self._files:
            self._reading, name = path, path.name.lower()
            with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
                for document in file if ".ndjson" in name else [file.read()]:
                    if not document.strip():
                        continue
                    if "resourceType" in (top := json.loads(document)):
                        yield from _unpacked({"resource": top})
                    else:  # such as a bulk export's manifest
                        self.other_files.add(path)

    def _index(self, place: int, entry: Resource) -> None:
        resource, address = entry["resource"], _unversioned(entry.get("fullUrl", ""))
        kind, meta = resource["resourceType"], resource.get("meta", {})
        name = str(resource.get("id", "")) or re.split("[/:]", address)[-1] or f"unnamed {place}"
        updated = meta.get("lastUpdated") or entry.get("response", {}).get("lastModified")
        number = str(meta.get("versionId", ""))
        kept = {key: resource[key] for key in _REFERRED_TO.get(kind, ()) if key in resource}
        version = _Version(
            _seconds(updated) if updated else 0,
            int(number) if number.isdecimal() else 0,
            place,
            name,
            kept,
        )
        # A server's ids are unique. Other bundles may number each patient's records from 1.
        scope = "" if updated or number else subject_of(resource).get("reference", "")
        key = (kind, name, scope)
        self._latest[key] = max(version, self._latest.get(key, version))
        if kind not in _REFERRED_TO:
            return
        aliases = [address, name, f"{kind}/{name}", f"urn:uuid:{name}"]
        for identifier in resource.get("identifier", []):
            value = identifier.get("value")
            aliases += [f"{identifier.get('system', '')}|{value}", f"|{value}"] if value else []
        for alias in filter(None, aliases):
            self._names.setdefault((kind, alias), set()).add(name)
        if "://" in address:
            self._located.add((kind, name))
        self._referred[kind, name] = max(version, self._referred.get((kind, name), version))

    def name_of(self, kind: str, reference: Resource) -> str | None:
        """None unless it points to exactly one resource of this type."""
        if not reference.get("type", kind).endswith(kind):
            return None
        address, identifier = (
            _unversioned(reference.get("reference", "")),
            reference.get("identifier"),
        )
        if address.startswith(f"{kind}?"):
            token = parse_qs(address.partition("?")[2]).get("identifier", [""])[0]
            address = token if "|" in token else f"|{token}"
        elif identifier and not address:
            address = f"{identifier.get('system', '')}|{identifier.get('value')}"
        names = self._names.get((kind, address), set())
        if not names and re.match(r"https?://[^|]*$", address):  # unless it is on another server
            relative = self._names.get((kind, "/".join(address.split("/")[-2:])), set())
            names = {name for name in relative if (kind, name) not in self._located}
        if kind == "Patient":
            names = set(map(self.survivor, names))
        return next(iter(names)) if len(names) == 1 else None

    def resolve(self, kind: str, reference: Resource, within: Resource) -> Resource:
        """Of another resource in the export, only the fields in _REFERRED_TO."""
        for contained in within.get("contained", []):
            if reference.get("reference") == f"#{contained.get('id')}":
                return dict(contained)
        name = self.name_of(kind, reference)
        return self._referred[kind, name].kept if name else {}

    def survivor(self, patient: str) -> str:
        """The record into which this patient's was merged, if any was."""
        return self._merged.get(patient, patient)

    def _follow_merges(self) -> dict[str, str]:
        replaced = {
            name: other
            for (kind, name), version in self._referred.items()
            for link in version.kept.get("link", [])
            if link.get("type") == "replaced-by" and (other := self.name_of(kind, link["other"]))
        }
        merged = {}
        for name in replaced:
            chain = [name]
            while chain[-1] in replaced and replaced[chain[-1]] not in chain:
                chain.append(replaced[chain[-1]])
            if chain[-1] in replaced:
                raise ValueError("patients' records replace one another in a circle")
            merged[name] = chain[-1]
        return merged


def subject_of(resource: Resource) -> Resource:
    return dict(resource.get("subject") or resource.get("patient") or {})


def _unpacked(entry: Resource) -> Iterator[Resource]:
    resource = entry.get("resource", {})
    if resource.get("resourceType") != "Bundle":
        yield entry
        return
    entries = resource.get("entry", [])
    for inner in reversed(entries) if resource.get("type") == "history" else entries:
        yield from _unpacked(inner)


def _unversioned(address: str) -> str:
    return address.split("/_history")[0]


def _seconds(instant: str) -> float:
    moment = datetime.fromisoformat(re.sub(r"(:\d\d):60", r"\1:59", instant))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
