"""What a dataset declares in public."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import Field, model_validator

from wardsum.data.schema.imaging import (
    MARKED,
    ImageShape,
    Imaging,
    Mask,
    Pixels,
    check_imaging,
    describe_image,
)
from wardsum.data.schema.names import Level, Name, listed, repeated, spelled
from wardsum.data.schema.toml_files import VERSION, read_toml
from wardsum.record import Record, explained
from wardsum.text import visible

MAX_COLUMNS = 25_000
MAX_LEVELS = 1_000

Bound = Annotated[float, Field(ge=-1e30, le=1e30)]


class Column(Record):
    name: Name
    kind: Literal["number", "integer", "category"]
    bounds: tuple[Bound, Bound] | None = None
    levels: tuple[Level, ...] = Field(default=(), max_length=MAX_LEVELS)
    other: Level | None = None  # the level that takes every value not listed
    # The only whole numbers that occur, where some within the bounds never do.
    values: tuple[int, ...] = Field(default=(), max_length=100, exclude_if=lambda held: not held)
    unit: str = Field(default="", max_length=40)
    description: str = Field(default="", max_length=500)
    # It is known only later, so it is no feature unless a study lists it.
    outcome: bool = Field(default=False, exclude_if=lambda outcome: not outcome)
    # Other columns hold records from after its onset, so no model may predict it.
    prevalent: bool = Field(default=False, exclude_if=lambda prevalent: not prevalent)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind != "category":
            if self.levels or not self.bounds or self.bounds[0] >= self.bounds[1]:
                raise ValueError(f"{self.name!r} needs bounds = [low, high] and no levels")
        elif self.bounds or not self.levels:
            raise ValueError(f"{self.name!r} is a category, so it needs levels and no bounds")
        if self.values and not (
            self.kind == "integer"
            and list(self.values) == sorted(set(self.values))
            and self.bounds
            and self.bounds[0] <= self.values[0] < self.values[-1] <= self.bounds[1]
        ):
            raise ValueError(f"`values` of {self.name!r} must be rising integers within its bounds")
        if twice := repeated(self.levels):
            raise ValueError(f"{self.name!r} lists {listed(twice)} twice")
        if self.other is not None and self.other not in self.levels:
            raise ValueError(f"`other` of {self.name!r} must be one of its levels")
        return self

    @property
    def whole_numbers(self) -> Sequence[int]:
        """Those that a column with bounds may hold."""
        assert self.bounds
        return self.values or range(math.ceil(self.bounds[0]), math.floor(self.bounds[1]) + 1)

    def describe(self) -> str:
        if self.values:
            values = f"one of {', '.join(map(str, self.values))} {visible(self.unit)}".rstrip()
        elif self.bounds:
            low, high = map(spelled, self.bounds)
            values = f"{self.kind} from {low} to {high} {visible(self.unit)}".rstrip()
        else:
            values = f"one of {listed(self.levels, MAX_LEVELS)}"
        about = f" ({visible(self.description)})" if self.description else ""
        return f"{visible(self.name)}: {values}{about}"


MARKED_COLUMN = Column(
    name=MARKED,
    kind="integer",
    bounds=(0, 1),
    description="whether the mask marks anything",
    outcome=True,
)


class Schema(Record):
    columns: tuple[Column, ...] = Field(min_length=1, max_length=MAX_COLUMNS)
    image: ImageShape | None = None
    pixels: Pixels | None = Field(default=None, exclude_if=lambda pixels: not pixels)
    mask: Mask | None = Field(default=None, exclude_if=lambda mask: not mask)

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if twice := repeated(self.names):
            raise ValueError(f"{listed(twice)} is declared twice")
        check_imaging(self.image, self.pixels, self.mask)
        return self

    @property
    def imaging(self) -> Imaging | None:
        return Imaging(self.image, self.pixels, self.mask) if self.image else None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @classmethod
    def load(cls, path: Path | str) -> Self:
        fields = read_toml(Path(path), "schema")
        columns = fields.get("columns", {} if "mask" in fields else None)
        if isinstance(columns, dict) and all(isinstance(c, dict) for c in columns.values()):
            fields["columns"] = [{**column, "name": name} for name, column in columns.items()]
            if "mask" in fields and MARKED not in columns:
                fields["columns"].append(MARKED_COLUMN)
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
        image = self.model_dump(include={"image", "pixels", "mask"}, exclude_defaults=True)
        text = tomli_w.dumps({"version": VERSION, **image, "columns": columns})
        return re.sub(r"\[\n((?:    .*,\n)+)\]", _on_one_line, text)

    def describe_image(self) -> str:
        return describe_image(self.image, self.pixels) if self.image else ""

    def describe(self) -> str:
        lines = [column.describe() for column in self.columns]
        if self.mask:
            lines.insert(0, f"mask: {self.mask.describe()}")
        if self.image:
            lines.insert(0, f"image: {self.describe_image()}")
        return "\n".join(lines)


def _on_one_line(array: re.Match[str]) -> str:
    items = " ".join(line.strip() for line in array[1].split("\n"))[:-2]
    return f"[{items}]" if len(items) < 88 else array[0]
