"""The cohort file that a consortium shares: who enters when, what is known then, what follows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from wardsum.data.schema import Bound, Level, Name, listed, name_key, repeated
from wardsum.data.schema.toml_files import read_toml
from wardsum.record import Record, explained

VISIT, ADMISSION, DEATH = BUILT_IN = ("visit", "admission", "death")
LONGEST = 36_525  # days in a hundred years
_TAKEN_NAMES = ("patient_id", "age", "sex", "race")

Days = Annotated[int, Field(ge=0, le=LONGEST)]
_ConceptIds = tuple[Annotated[int, Field(gt=0, lt=2**53)], ...]
_SetNames = Annotated[
    tuple[Name, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
]


class ConceptSet(Record):
    omop: _ConceptIds = ()
    omop_except: _ConceptIds = ()
    descendants: bool = True
    codes: dict[Name, tuple[Level, ...]] = Field(default_factory=dict)  # by system; K25* is a stem


class Index(Record):
    """A patient's index date is the day of their first record in any of the `event` sets."""

    event: _SetNames = Field(min_length=1)
    column: Name | None = None  # tells which of the sets it was
    min_age: int | None = None
    max_age: int | None = None
    observed_days: Days | None = None  # before the index date
    require: _SetNames = ()
    exclude: _SetNames = ()


class Feature(Record):
    concepts: Name
    take: Literal["any", "count", "last", "lowest", "highest"] = "any"
    days: Days = LONGEST  # before the index date
    bounds: tuple[Bound, Bound] | None = None
    unit: str = Field(default="", max_length=40)
    convert: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)  # to `unit`

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.bounds and (self.take == "any" or self.bounds[0] >= self.bounds[1]):
            raise ValueError("bounds = [low, high] are for a count or a value; see `take`")
        if (self.unit and self.take in ("any", "count")) or (self.convert and not self.unit):
            raise ValueError("`unit` is for a value (see `take`), and `convert` needs it")
        return self


class Outcome(Record):
    concepts: Name
    from_day: Days = 1
    days: Annotated[Days, Field(ge=1)] | None = None  # after the index date
    time: Name | None = None  # the column for the days until the event, or the end of follow-up
    recurrent: bool = False  # whether a patient who had it before can have it again
    assume_followed: bool = False  # every event in the window is on record, as from a registry

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.days is None and self.assume_followed:
            raise ValueError("`assume_followed` needs `days`")
        if self.days is not None and self.from_day > self.days:
            raise ValueError("`from_day` lies after `days`")
        return self


class Cohort(Record):
    concepts: dict[Name, ConceptSet] = Field(default_factory=dict)
    index: Index
    features: dict[Name, Feature] = Field(default_factory=dict)
    outcomes: dict[Name, Outcome] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if taken := self.concepts.keys() & BUILT_IN:
            raise ValueError(f"{listed(sorted(taken))} is built in, so choose another name")
        if unknown := self.used_sets - {*self.concepts, *BUILT_IN}:
            raise ValueError(f"there is no [concepts.NAME] for {listed(sorted(unknown))}")
        if twice := repeated(self.index.event):
            raise ValueError(f"the index event lists {listed(twice)} twice")
        if twice := repeated(map(name_key, self._columns())):
            raise ValueError(f"several columns would be named {listed(twice)}")
        return self

    def _columns(self) -> Iterator[str]:
        times = (outcome.time for outcome in self.outcomes.values())
        yield from (*_TAKEN_NAMES, *self.features, *self.outcomes)
        yield from filter(None, (self.index.column, *times))

    @property
    def used_sets(self) -> set[str]:
        columns: list[Feature | Outcome] = [*self.features.values(), *self.outcomes.values()]
        index = self.index
        return {*index.event, *index.require, *index.exclude, *(c.concepts for c in columns)}

    @classmethod
    def load(cls, path: Path | str) -> Self:
        fields = read_toml(Path(path), "cohort file", page="recipes")
        with explained(f"The cohort file {path}", "Correct it; docs/recipes.md shows the format."):
            return cls.model_validate(fields)
