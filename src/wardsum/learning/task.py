"""Which rows, inputs and outcome a study reads. It travels in the signed manifest."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Self

from pydantic import Field, model_validator

from wardsum.data.schema import (
    MAX_COLUMNS,
    Column,
    ImageShape,
    Pixels,
    Schema,
    find_name,
    listed,
    repeated,
)
from wardsum.data.schema.condition import Condition, parse_condition, parse_label
from wardsum.data.schema.imaging import check_imaging
from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.features.encoder import Encoder
from wardsum.learning.formulas.derived import Derived, column_of, formulas_of
from wardsum.learning.formulas.expression import Expression, columns_in, text_of
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.outcomes.label import Label, LabelSetting, outcome_of, texts_of
from wardsum.learning.outcomes.number import Number
from wardsum.learning.outcomes.registry import AnyOutcome
from wardsum.learning.scans import image_mismatches, joint_images
from wardsum.record import Record, explained
from wardsum.text import visible

MAX_INPUTS = 50_000
MAX_DERIVED = 100
# In widths of the bounds. Scaling pulls in what lies nearer, so this only keeps numbers finite.
_FARTHEST = 10


class Task(Record):
    features: tuple[Column, ...] = Field(default=(), max_length=MAX_COLUMNS)
    image: ImageShape | None = None  # in place of features
    pixels: Pixels | None = Field(default=None, exclude_if=lambda pixels: not pixels)
    # If it is set, a model takes what this network finds in each image, and not the pixels.
    encoder: Encoder | None = Field(default=None, exclude_if=lambda encoder: not encoder)
    outcome: AnyOutcome
    where: Condition | None = None
    where_columns: tuple[Column, ...] = Field(
        default=(), max_length=64
    )  # those that only `where` reads
    subgroup_columns: tuple[Column, ...] = Field(default=(), max_length=10)  # read by nothing else
    # The features are a saved model's, so a site may declare wider bounds and further levels.
    saved_encoding: bool = False
    # Whether a model reads a number as it is, or as the bound that it passes.
    beyond_bounds: bool = Field(default=False, exclude_if=lambda beyond: not beyond)
    derived: tuple[Derived, ...] = Field(default=(), max_length=MAX_DERIVED)
    # The stored columns that only formulas read.
    sources: tuple[Column, ...] = Field(default=(), max_length=MAX_COLUMNS)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if bool(self.features) == bool(self.image):
            raise ValueError("a task reads either features or an image")
        check_imaging(self.image, self.pixels, None)
        if self.encoder and not (self.image and self.image[:-2] in ((1,), (3,))):
            raise ValueError("a public network takes flat images that are grey or RGB")
        if self.encoder and self.outcome.kind == "mask":
            raise ValueError("a public network's features cannot give a mask")
        if not self.outcome.fits(self.image):
            raise ValueError("a mask is predicted from its image, and from no features")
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

    @model_validator(mode="after")
    def _formulas_fit(self) -> Self:
        if twice := repeated([*(c.name for c in self.stored), *(c.name for c in self.derived)]):
            raise ValueError(f"{listed(twice)} is declared twice")
        known = {column.name: column for column in self.stored}
        for name, formula in self.formulas.items():
            known[name] = column_of(name, formula, known)
        if any(column.levels != known[column.name].levels for column in self.definitions):
            raise ValueError("a derived column has other levels than its formula gives")
        return self

    @cached_property
    def formulas(self) -> dict[str, Expression]:
        return dict(formulas_of(self.derived, [column.name for column in self.stored]))

    @property
    def stored(self) -> tuple[Column, ...]:
        """The columns that a dataset must have. `definitions` has derived ones in their place."""
        derived = {column.name for column in self.derived}
        return (*self.sources, *(c for c in self.definitions if c.name not in derived))

    @property
    def definitions(self) -> tuple[Column, ...]:
        return (*self.features, *self.outcome.columns, *self.where_columns, *self.subgroup_columns)

    @property
    def needed_to_predict(self) -> tuple[Column, ...]:
        """What must be known of a new patient."""
        inputs = [column.name for column in (*self.features, *self.where_columns)]
        needed = _with_sources(inputs, self.formulas)
        return tuple(column for column in self.stored if column.name in needed)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.definitions)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.outcome.classes

    @property
    def input_shape(self) -> tuple[int, ...]:
        if self.encoder:
            return (self.encoder.width,)
        return self.image or (sum(map(input_width, self.features)),)

    @property
    def input_names(self) -> tuple[str, ...]:
        """One name for each input of a table; an image has the single name "image"."""
        names = ["image"] if self.image else []
        for column in self.features:
            levels = column.levels[-input_width(column) :]
            names += [f"{column.name}={level}" for level in levels] or [column.name]
        return tuple(names)

    def made_of(self, name: str) -> list[str]:
        """The column, and all that its formula reads, however indirectly."""
        return list(_with_sources([name], self.formulas))

    def input_limits(self, column: Column) -> tuple[float, float]:
        """What a model's feature is clipped to."""
        assert column.bounds
        low, high = column.bounds
        margin = _FARTHEST * (high - low) if self.beyond_bounds else 0
        return low - margin, high + margin

    def with_number_outcome(self) -> Self:
        """A label of a few whole numbers as a quantity, whose values may pass its bounds."""
        outcome = self.outcome
        number = isinstance(outcome, Classes) and Number.of(outcome.column, outcome.comparison)
        return self.changed(outcome=number) if number else self

    def describe_rows(self) -> str:
        return f"rows where {self.where}" if self.where else "all rows"

    def describe_formulas(self) -> list[str]:
        return [f"{visible(name)} = {text_of(formula)}" for name, formula in self.formulas.items()]

    def mismatches(self, schema: Schema) -> list[str]:
        problems = image_mismatches(self.image, self.pixels, schema)
        problems += self.outcome.mismatches(schema)
        held = schema.by_name()
        if clashing := [name for name in self.formulas if name in held]:
            problems.append(f"it has {listed(clashing)}, which the study derives")
        for wanted in self.stored:
            if not (column := held.get(wanted.name)):
                problems.append(f"it has no column {listed([wanted.name])}")
            elif conflict := _conflict(column, wanted):
                problems.append(conflict)
            elif self.saved_encoding and wanted in self.features:
                continue
            elif column.bounds and wanted.bounds and not _covers(wanted.bounds, column.bounds):
                problems.append(f"the study's bounds for {listed([column.name])} are too narrow")
            elif extra := sorted(self._levels_to_list(column) - set(wanted.levels)):
                problems.append(f"{listed([column.name])} has {listed(extra)}; the study does not")
        return problems

    def foregone(self, schema: Schema) -> list[str]:
        """The outcome's columns that came before the features, and so cannot be predicted."""
        read = _with_sources([column.name for column in self.outcome.columns], self.formulas)
        return [
            f"its features include records from after the onset of {listed([column.name])}; to "
            "predict that, the dataset needs a cohort file, or `add-dataset --outcome` with it"
            for column in schema.columns
            if column.prevalent and column.name in read
        ]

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
    label: Label,
    features: Sequence[str] | None = None,
    where: str | None = None,
    derived: Mapping[str, str] | None = None,
    subgroups: Sequence[str] = (),
) -> Task:
    """One task that every site can serve: the union of their levels and of their bounds."""
    if not schemas:
        raise WardsumError("No site offers this dataset.", "Check its name and the study's sites.")
    label = label.at(schemas) if isinstance(label, LabelSetting) else label
    held = {site: schema.by_name() for site, schema in sorted(schemas.items())}
    stored = dict.fromkeys(name for columns in held.values() for name in columns)
    with explained("`derived`", "Give a name and a formula for each column."):
        given = [Derived(name=name, formula=text) for name, text in (derived or {}).items()]
    formulas = dict(formulas_of(given, list(stored)))
    known = stored | dict.fromkeys(formulas)
    parts = [parse_label(text, known) for text in texts_of(label)]
    outcomes = [name for name, _ in parts]
    condition = parse_condition(where, known) if where else None
    image, pixels = joint_images(() if features else schemas.values())
    inputs = [find_name(name, known) or name for name in features or ()]
    if not inputs and not image:
        later = {c.name for schema in schemas.values() for c in schema.columns if c.outcome}
        # Whatever the outcome is made of would give it away too.
        telling = later | _with_sources(outcomes, formulas).keys()
        inputs = [name for name in known if telling.isdisjoint(_with_sources([name], formulas))]
    compared = [c.column for c in condition.comparisons()] if condition else []
    filtered = [name for name in dict.fromkeys(compared) if name not in (*inputs, *outcomes)]
    grouping = dict.fromkeys(find_name(name, known) or name for name in subgroups)
    grouped = [name for name in grouping if name not in (*inputs, *outcomes, *filtered)]

    problems = [
        f"{visible(site)}: {problem}"
        for site, schema in schemas.items()
        for problem in image_mismatches(image, pixels, schema)
    ]
    problems += [
        f"{listed([name])} is both derived and stored" for name in formulas if name in stored
    ]
    named = dict.fromkeys([*outcomes, *inputs, *filtered, *grouped])
    read = _with_sources(named, formulas)
    for name in read:
        if name in stored:
            problems += _disagreements(name, held)
        elif name not in formulas:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {listed(near)}?" if near else f"there are {listed(known, 40)}"
            problems.append(f"there is no column {listed([name])}; {hint}")
    refuse_all(
        "The study does not fit the data:",
        problems,
        "Correct the study's label, features or row filter, or have the sites map their files "
        "onto one schema.",
    )

    merged = {n: _union([columns[n] for columns in held.values()]) for n in read if n in stored}
    sources = [column for name, column in merged.items() if name not in named]
    outcome, comparison = parts[0]
    if isinstance(label, str) and outcome in stored and not comparison:
        own = [columns[outcome] for columns in held.values()]
        merged[outcome] = _without_empty_other(merged[outcome], own)
    with explained("The study", "Correct its label, features or row filter."):
        for name, formula in formulas.items():
            if name in read:
                merged[name] = column_of(name, formula, merged)
        return Task.model_validate(
            {
                "features": [merged[name] for name in inputs],
                "image": image,
                "pixels": pixels,
                "outcome": outcome_of(label, [(merged[name], own) for name, own in parts]),
                "where": condition,
                "where_columns": [merged[name] for name in filtered],
                "subgroup_columns": [merged[name] for name in grouped],
                "derived": [column for column in given if column.name in read],
                "sources": sources,
            }
        )


def _with_sources(names: Iterable[str], formulas: Mapping[str, Expression]) -> dict[str, None]:
    found = dict.fromkeys(names)
    for name, formula in reversed(list(formulas.items())):
        if name in found:
            found |= dict.fromkeys(columns_in(formula))
    return found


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
