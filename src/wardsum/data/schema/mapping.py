"""How one site's file maps onto a schema."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from wardsum.data.schema.names import Name, Spelling, listed, repeated
from wardsum.data.schema.toml_files import read_toml
from wardsum.record import Record, explained


class ColumnMapping(Record):
    """How a site's file writes one column of the schema."""

    source: Name | None = None
    unit: str = ""
    scale: float | None = None  # the schema's value is the file's * scale + offset
    offset: float = 0
    missing: tuple[Spelling, ...] = ()
    levels: dict[str, tuple[Spelling, ...]] = Field(default_factory=dict)
    ranges: dict[str, tuple[tuple[float, float], ...]] = Field(default_factory=dict)  # [from, to)

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        spellings = [text for texts in (self.missing, *self.levels.values()) for text in {*texts}]
        if twice := repeated(spellings):
            raise ValueError(f"{listed(twice)} is given two meanings")
        spans = sorted(span for spans in self.ranges.values() for span in spans)
        ends = [end for span in spans for end in span]
        if ends != sorted(ends) or any(low == high for low, high in spans):
            raise ValueError("ranges run [from, to) and may not overlap")
        return self

    @property
    def converts(self) -> bool:
        return self.scale is not None or bool(self.offset)


class Mapping(Record):
    """A site's own names, units, spellings and missing codes. It never leaves the site."""

    header: tuple[Name, ...] = ()  # the column order of a file that has no header line
    missing: tuple[Spelling, ...] = ()
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    columns: dict[str, ColumnMapping] = Field(default_factory=dict)

    @classmethod
    def load(cls, path: Path | str) -> Self:
        fields = read_toml(Path(path), "mapping")
        with explained(f"The mapping {path}", "Correct it; docs/data.md shows the format."):
            return cls.model_validate(fields)

    def of(self, name: str) -> ColumnMapping:
        return self.columns.get(name) or ColumnMapping()
