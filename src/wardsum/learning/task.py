"""Which rows, inputs and outcome a study reads. It travels in the signed manifest."""

import difflib
from collections.abc import Sequence
from itertools import combinations
from typing import Self

from pydantic import Field, model_validator

from wardsum.data.schema import (
    MAX_COLUMNS,
    Column,
    ImageShape,
    Schema,
    describe_image,
    find_name,
    listed,
    repeated,
)
from wardsum.data.schema.condition import Comparison, Condition, parse_condition, parse_label
from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.outcomes.registry import OUTCOMES, AnyOutcome
from wardsum.record import Record, explained
from wardsum.text import visible

MAX_INPUTS = 50_000


class Task(Record):
    features: tuple[Column, ...] = Field(default=(), max_length=MAX_COLUMNS)
    image: ImageShape | None = None  # in place of features
    outcome: AnyOutcome
    where: Condition | None = None
    where_columns: tuple[Column, ...] = Field(
        default=(), max_length=64
    )  # those that only `where` reads

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if bool(self.features) == bool(self.image):
            raise ValueError("a task reads either features or an image")
        if sum(map(input_width, self.features)) > MAX_INPUTS:
            raise ValueError(f"the features make more than {MAX_INPUTS:,} inputs")
        if twice := repeated(self.columns):
            raise ValueError(f"{listed(twice)} is read twice; an outcome cannot be a feature")
        comparisons = list(self.where.comparisons()) if self.where else []
        compared = {comparison.column for comparison in comparisons}
        if not {column.name for column in self.where_columns} <= compared <= set(self.columns):
            raise ValueError("the row filter and its columns do not match")
        declared = {column.name: column for column in self.definitions}
        if problems := [p for c in comparisons if (p := c.problem_with(declared[c.column]))]:
            raise ValueError("; ".join(problems))
        return self

    @property
    def definitions(self) -> tuple[Column, ...]:
        return (*self.features, self.outcome.column, *self.where_columns)

    @property
    def needed_to_predict(self) -> tuple[Column, ...]:
        """What must be known of a new patient."""
        return (*self.features, *self.where_columns)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.definitions)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.outcome.classes

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.image or (sum(map(input_width, self.features)),)

    @property
    def input_names(self) -> tuple[str, ...]:
        """One name for each input of a table; an image has the single name "image"."""
        names = ["image"] if self.image else []
        for column in self.features:
            levels = column.levels[-input_width(column) :]
            names += [f"{column.name}={level}" for level in levels] or [column.name]
        return tuple(names)

    def describe_rows(self) -> str:
        return f"rows where {self.where}" if self.where else "all rows"

    def mismatches(self, schema: Schema) -> list[str]:
        problems = _image_mismatches(self.image, schema)
        held = schema.by_name()
        for wanted in self.definitions:
            if not (column := held.get(wanted.name)):
                problems.append(f"it has no column {listed([wanted.name])}")
            elif conflict := _conflict(column, wanted):
                problems.append(conflict)
            elif column.bounds and wanted.bounds and not _covers(wanted.bounds, column.bounds):
                problems.append(f"the study's bounds for {listed([column.name])} are too narrow")
            elif extra := sorted(self._levels_to_list(column) - set(wanted.levels)):
                problems.append(f"{listed([column.name])} has {listed(extra)}; the study does not")
        return problems

    def _levels_to_list(self, column: Column) -> set[str]:
        """An outcome need not make a class of `other`."""
        is_outcome = column.name == self.outcome.column.name
        return {level for level in column.levels if not (is_outcome and level == column.other)}


def _covers(outer: tuple[float, float], inner: tuple[float, float]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def input_width(column: Column) -> int:
    return len(column.levels) if len(column.levels) > 2 else 1


def resolve_task(
    schemas: dict[str, Schema],
    label: str,
    features: Sequence[str] | None = None,
    where: str | None = None,
) -> Task:
    """One task that every site can serve: the union of their levels and of their bounds."""
    if not schemas:
        raise WardsumError("No site offers this dataset.", "Check its name and the study's sites.")
    held = {site: schema.by_name() for site, schema in sorted(schemas.items())}
    known = dict.fromkeys(name for columns in held.values() for name in columns)
    outcome, comparison = parse_label(label, known)
    condition = parse_condition(where, known) if where else None
    image = None if features else next((s.image for s in schemas.values() if s.image), None)
    inputs = [find_name(name, known) or name for name in features or ()]
    if not inputs and not image:
        later = {c.name for schema in schemas.values() for c in schema.columns if c.outcome}
        inputs = [name for name in known if name != outcome and name not in later]
    compared = [c.column for c in condition.comparisons()] if condition else []
    filtered = [name for name in dict.fromkeys(compared) if name not in (*inputs, outcome)]

    problems = [
        f"{visible(site)}: {problem}"
        for site, schema in schemas.items()
        for problem in _image_mismatches(image, schema)
    ]
    for name in dict.fromkeys([outcome, *inputs, *filtered]):
        if name in known:
            problems += _disagreements(name, held)
        else:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {listed(near)}?" if near else f"there are {listed(known, 40)}"
            problems.append(f"there is no column {listed([name])}; {hint}")
    refuse_all(
        "The study does not fit the data:",
        problems,
        "Correct the study's label, features or row filter, or have the sites map their files "
        "onto one schema.",
    )

    def merged(name: str) -> Column:
        return _union([columns[name] for columns in held.values()])

    label_column = merged(outcome)
    if not comparison:
        label_column = _without_empty_other(label_column, [own[outcome] for own in held.values()])
    with explained("The study", "Correct its label, features or row filter."):
        return Task.model_validate(
            {
                "features": [merged(name) for name in inputs],
                "image": image,
                "outcome": _outcome_of(label_column, comparison),
                "where": condition,
                "where_columns": [merged(name) for name in filtered],
            }
        )


def _outcome_of(column: Column, comparison: Comparison | None) -> Outcome:
    return next(filter(None, (kind.of(column, comparison) for kind in OUTCOMES.all())))


def _image_mismatches(image: tuple[int, int, int] | None, schema: Schema) -> list[str]:
    if not image or image == schema.image:
        return []
    held = f"its images are {describe_image(schema.image)}" if schema.image else "it has no images"
    return [f"{held}; the study needs {describe_image(image)}"]


def _conflict(column: Column, wanted: Column) -> str | None:
    name = listed([column.name])
    if (column.kind == "category") != (wanted.kind == "category"):
        return f"{name} is of kind {column.kind}, not {wanted.kind}"
    if column.unit and wanted.unit and column.unit.casefold() != wanted.unit.casefold():
        return f"{name} is in {visible(column.unit)}, not {visible(wanted.unit)}"
    return None


def _disagreements(name: str, held: dict[str, dict[str, Column]]) -> list[str]:
    lacking = [site for site, columns in held.items() if name not in columns]
    problems = [f"{visible(site)}: it has no column {listed([name])}" for site in lacking]
    variants: dict[Column, list[str]] = {}
    for site, columns in held.items():
        if name in columns:
            variants.setdefault(columns[name], []).append(visible(site))
    for first, second in combinations(variants, 2):
        if conflict := _conflict(second, first) or _spelling_conflict(second, first):
            here, there = ", ".join(variants[second]), ", ".join(variants[first])
            problems.append(f"{here}: {conflict} as at {there}")
    return problems


def _spelling_conflict(column: Column, wanted: Column) -> str | None:
    """F/M beside female/male, or Yes beside yes, is one thing spelled twice."""
    ours, theirs = ({*c.levels} - {c.other} for c in (column, wanted))
    unrelated = min(len(ours), len(theirs)) > 1 and not ours & theirs
    recased = {str(v).casefold() for v in ours - theirs} & {
        str(v).casefold() for v in theirs - ours
    }
    if unrelated or recased:
        return f"{listed([column.name])} has {listed(column.levels)}, not {listed(wanted.levels)}"
    return None


def _shared_values(columns: list[Column]) -> tuple[int, ...]:
    """The whole numbers that some site may hold, if that leaves a gap between the bounds."""
    if not any(column.values for column in columns) or not all(
        column.kind == "integer" and column.bounds and column.bounds[1] - column.bounds[0] < 100
        for column in columns
    ):
        return ()
    held = sorted({value for column in columns for value in column.whole_numbers})
    return tuple(held) if len(held) <= min(100, held[-1] - held[0]) else ()


def _without_empty_other(merged: Column, columns: list[Column]) -> Column:
    """A site's draft puts a rare level under `other`. Another site may publish that level.

    If a site lists all of its levels, and each site's `other` can stand for one that is published,
    `other` would be a class with nobody in it. A value that no site lists is then not known.
    """
    levels = tuple(level for level in merged.levels if level != merged.other)
    hiding = [column for column in columns if merged.other in column.levels]
    if (
        merged.other == "other"
        and len(hiding) < len(columns)
        and all(column.other and {*levels} - {*column.levels} for column in hiding)
    ):
        return merged.changed(levels=levels, other=None)
    return merged


def _union(columns: list[Column]) -> Column:
    bounds = [bound for column in columns for bound in column.bounds or ()]
    return Column(
        name=columns[0].name,
        kind="number" if any(column.kind == "number" for column in columns) else columns[0].kind,
        bounds=(min(bounds), max(bounds)) if bounds else None,
        values=_shared_values(columns),
        levels=tuple(dict.fromkeys(level for column in columns for level in column.levels)),
        other=next((column.other for column in columns if column.other), None),
        unit=next((column.unit for column in columns if column.unit), ""),
    )
