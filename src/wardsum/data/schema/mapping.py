"""How one site's file maps onto a schema."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from wardsum.data.schema.names import Name, Spelling, listed, repeated
from wardsum.data.schema.toml_files import read_toml
from wardsum.record import Record, explained

_UTF_8 = "utf-8-sig"
Censored = Literal["half", "limit", "missing"]


def _day_if_iso(value: object) -> object:
    is_day = isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value)
    return date.fromisoformat(str(value)) if is_day else value


# Of several choices, each row uses the first that it has filled.
_Choices = Annotated[
    tuple[Annotated[Name | date, BeforeValidator(_day_if_iso)], ...],
    Field(min_length=1),
    BeforeValidator(lambda names: (names,) if isinstance(names, str) else names),
]
_End = Annotated[date | _Choices, Field(union_mode="left_to_right")]


class Span(Record):
    """The time between two dates, each a column or a fixed day."""

    start: _End = Field(validation_alias=AliasChoices("from", "start"))
    end: _End = Field(validation_alias=AliasChoices("to", "end"))

    @model_validator(mode="after")
    def _uses_every_choice(self) -> Self:
        if any(isinstance(choice, date) for end in self.ends for choice in end[:-1]):
            raise ValueError("a fixed day must come last in its list, since every row has it")
        return self

    @property
    def ends(self) -> list[tuple[str | date, ...]]:
        return [(end,) if isinstance(end, date) else end for end in (self.start, self.end)]


class ColumnMapping(Record):
    """How a site's file writes one column of the schema."""

    source: Name | None = None
    unit: str = ""
    scale: float | None = None  # the schema's value is the file's * scale + offset
    offset: float = 0
    missing: tuple[Spelling, ...] = ()
    levels: dict[str, tuple[Spelling, ...]] = Field(default_factory=dict)
    ranges: dict[str, tuple[tuple[float, float], ...]] = Field(default_factory=dict)  # [from, to)
    censored: Censored | None = None  # what stands for a value such as <0.3
    days: Span | None = None
    years: Span | None = None  # whole years, as an age is counted
    has_date: Name | None = None  # yes where that column holds a date, and otherwise no
    date_format: str | None = None

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        spellings = [text for texts in (self.missing, *self.levels.values()) for text in {*texts}]
        if twice := repeated(spellings):
            raise ValueError(f"{listed(twice)} is given two meanings")
        spans = sorted(span for spans in self.ranges.values() for span in spans)
        ends = [end for span in spans for end in span]
        if ends != sorted(ends) or any(low == high for low, high in spans):
            raise ValueError("ranges run [from, to) and may not overlap")
        origins = [self.source, self.days, self.years, self.has_date]
        if sum(map(bool, origins)) > 1:
            raise ValueError("give only one of source, days, years and has_date")
        if (self.days or self.years) and not self.date_columns:
            raise ValueError("one of its two dates must be a column")
        return self

    @property
    def date_columns(self) -> tuple[str, ...]:
        if not (span := self.days or self.years):
            return (self.has_date,) if self.has_date else ()
        return tuple(choice for end in span.ends for choice in end if isinstance(choice, str))

    @property
    def converts(self) -> bool:
        return self.scale is not None or bool(self.offset)


class Mapping(Record):
    """A site's own names, units, spellings and missing codes. It never leaves the site."""

    header: tuple[Name, ...] = ()  # the column order of a file that has no header line
    missing: tuple[Spelling, ...] = ()
    decimal: Literal[".", ","] | None = None
    encoding: str = _UTF_8
    sheet: str | None = None
    hidden_rows: Literal["skip", "read"] | None = None
    repeats: Literal["first", "last", "each"] | None = None  # of a REDCap record
    censored: Censored | None = None
    date_format: str | None = None
    columns: dict[str, ColumnMapping] = Field(default_factory=dict)

    @classmethod
    def load(cls, path: Path | str) -> Self:
        fields = read_toml(Path(path), "mapping")
        with explained(f"The mapping {path}", "Correct it; docs/data.md shows the format."):
            return cls.model_validate(fields)

    @property
    def names_encoding(self) -> bool:
        return self.encoding != _UTF_8

    def of(self, name: str) -> ColumnMapping:
        return self.columns.get(name) or ColumnMapping()
