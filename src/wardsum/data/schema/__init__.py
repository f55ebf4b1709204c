"""What a dataset declares in public, and how one site's file maps onto it."""

import math
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, model_validator

from wardsum.errors import WardsumError
from wardsum.record import Record, explained
from wardsum.text import visible

VERSION = 1
MAX_COLUMNS = 25_000
MAX_LEVELS = 1_000
MAX_NAME = 200
_MAX_FILE_BYTES = 8 << 20


def spelled(value: object) -> str:
    """A value as a level: 1, 1.0 and "1" are the same."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value)


def as_number(text: str | float) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def name_key(name: str) -> str:
    """The same for "Patient ID" and "patient_id", which name one column."""
    return re.sub(r"[\s_'-]+", "", unicodedata.normalize("NFKC", name).casefold())


def name_finder(names: Collection[str]) -> Callable[[str], str | None]:
    """Finds a name as it is spelled, or else the only one of `names` that is alike."""
    alike: dict[str, str | None] = {}
    for name in names:
        key = name_key(name)
        alike[key] = None if key in alike else name
    return lambda name: name if name in names else alike.get(name_key(name))


def find_name(name: str, names: Collection[str]) -> str | None:
    return name if name in names else name_finder(names)(name)


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def listed(names: Iterable[object], limit: int = 12) -> str:
    """Quoted and safe to print, with the tail of a long list counted."""
    shown = [f"'{visible(str(name)[:MAX_NAME])}'" for name in names]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


# People write levels = [1, 2, 3] as readily as ["1", "2", "3"].
_AS_TEXT = BeforeValidator(lambda value: spelled(value) if type(value) in (int, float) else value)
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
Level = Annotated[Name, _AS_TEXT]
Spelling = Annotated[str, _AS_TEXT]
Bound = Annotated[float, Field(ge=-1e30, le=1e30)]
_Side = Annotated[int, Field(ge=1, le=1024)]
ImageShape = tuple[Literal[1, 3], _Side, _Side]


class Column(Record):
    name: Name
    kind: Literal["number", "integer", "category"]
    bounds: tuple[Bound, Bound] | None = None
    levels: tuple[Level, ...] = Field(default=(), max_length=MAX_LEVELS)
    other: Level | None = None  # the level that takes every value not listed
    unit: str = Field(default="", max_length=40)
    description: str = Field(default="", max_length=500)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind != "category":
            if self.levels or not self.bounds or self.bounds[0] >= self.bounds[1]:
                raise ValueError(f"{self.name!r} needs bounds = [low, high] and no levels")
        elif self.bounds or not self.levels:
            raise ValueError(f"{self.name!r} is a category, so it needs levels and no bounds")
        if twice := repeated(self.levels):
            raise ValueError(f"{self.name!r} lists {listed(twice)} twice")
        if self.other is not None and self.other not in self.levels:
            raise ValueError(f"`other` of {self.name!r} must be one of its levels")
        return self

    def describe(self) -> str:
        if self.bounds:
            low, high = map(spelled, self.bounds)
            values = f"{self.kind} from {low} to {high} {visible(self.unit)}".rstrip()
        else:
            values = f"one of {listed(self.levels, MAX_LEVELS)}"
        about = f" ({visible(self.description)})" if self.description else ""
        return f"{visible(self.name)}: {values}{about}"


class Schema(Record):
    columns: tuple[Column, ...] = Field(min_length=1, max_length=MAX_COLUMNS)
    image: ImageShape | None = None  # channels, height, width

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if twice := repeated(self.names):
            raise ValueError(f"{listed(twice)} is declared twice")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @classmethod
    def load(cls, path: Path | str) -> Self:
        fields = _read_toml(Path(path), "schema")
        columns = fields.get("columns")
        if isinstance(columns, dict) and all(isinstance(c, dict) for c in columns.values()):
            fields["columns"] = [{**column, "name": name} for name, column in columns.items()]
        with explained(f"The schema {path}", "Correct it; docs/data.md shows the format."):
            return cls.model_validate(fields)

    def to_toml(self) -> str:
        columns = {}
        for column in self.columns:
            columns[column.name] = column.model_dump(exclude={"name"}, exclude_defaults=True)
            if column.bounds:
                columns[column.name]["bounds"] = [
                    int(bound) if bound.is_integer() and abs(bound) < 1e15 else bound
                    for bound in column.bounds
                ]
        image = {"image": self.image} if self.image else {}
        text = tomli_w.dumps({"version": VERSION, **image, "columns": columns})
        return re.sub(r"\[\n((?:    .*,\n)+)\]", _on_one_line, text)

    def describe(self) -> str:
        lines = [column.describe() for column in self.columns]
        if self.image:
            lines.insert(0, f"image: {describe_image(self.image)}")
        return "\n".join(lines)


def _on_one_line(array: re.Match[str]) -> str:
    items = " ".join(line.strip() for line in array[1].split("\n"))[:-2]
    return f"[{items}]" if len(items) < 88 else array[0]


def describe_image(shape: tuple[int, int, int]) -> str:
    channels, height, width = shape
    return f"{width} x {height} pixels, {'grey' if channels == 1 else 'colour'}"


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
        fields = _read_toml(Path(path), "mapping")
        with explained(f"The mapping {path}", "Correct it; docs/data.md shows the format."):
            return cls.model_validate(fields)

    def of(self, name: str) -> ColumnMapping:
        return self.columns.get(name) or ColumnMapping()


def _read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MB")
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise WardsumError(
            f"Cannot read the {what} {path}: {error}.",
            "Give a TOML file saved as UTF-8; docs/data.md shows the format.",
        ) from None
    if (version := fields.pop("version", None)) != VERSION:
        raise WardsumError(
            f"The {what} {path} has {'no version' if version is None else f'version {version!r}'}.",
            f"This Wardsum reads files whose first line is `version = {VERSION}`.",
        )
    return fields
