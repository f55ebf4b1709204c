"""A closed list of record types, each imported only when a message names it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

from wardsum.record import Record

Kind = TypeVar("Kind", bound=Record)


@dataclass(frozen=True)
class Registry(Generic[Kind]):
    """`places` has each `kind`, and its class as `module:Class` within `package`."""

    package: str
    places: Mapping[str, str]

    def __getitem__(self, kind: str) -> type[Kind]:
        found: type[Kind] = resolve_name(f"{self.package}.{self.places[kind]}")
        return found

    def all(self) -> list[type[Kind]]:
        return [self[kind] for kind in self.places]

    def parse(self, value: Any) -> Kind:
        """For a field of untrusted JSON."""
        fields = value.model_dump() if isinstance(value, Record) else value
        kind = fields.get("kind") if isinstance(fields, dict) else None
        if not (isinstance(kind, str) and kind in self.places):
            raise ValueError(f"its kind must be one of {', '.join(self.places)}")
        return self[kind].model_validate(fields)
