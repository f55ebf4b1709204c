"""How a study names its outcome."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field, SerializeAsAny

from wardsum.data.schema import Column, Mask, Schema, listed
from wardsum.data.schema.condition import Comparison
from wardsum.data.schema.imaging import MARKED
from wardsum.errors import WardsumError
from wardsum.learning.outcomes.masks import Masked, joint_mask
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.outcomes.registry import OUTCOMES
from wardsum.learning.scans import joint_images
from wardsum.record import Setting

# A column that a label reads, and its comparison if it has one.
Part = tuple[Column, Comparison | None]

MAX_LABELS = 50
_NO_AND_YES = [("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive")]


class LabelSetting(Setting, ABC):
    """An outcome that one column or comparison does not spell out."""

    @property
    @abstractmethod
    def texts(self) -> tuple[str, ...]:
        """The columns and comparisons that it names."""

    @abstractmethod
    def outcome(self, parts: Sequence[Part]) -> Outcome:
        """From what each of `texts` turned out to be."""

    def at(self, schemas: Mapping[str, Schema]) -> "LabelSetting":
        """With what it takes from the sites' schemas, other than its columns."""
        return self


class TimeToEvent(LabelSetting):
    """A label: how long until an event, which some patients had not had when follow-up ended.

    Example:
        >>> ws.Study(..., label=ws.TimeToEvent(time="days", event="status == 'died'"))

    Args:
        time: The column of times to the event, or else to the end of follow-up.
        event: A comparison that holds where the event happened, or a column of 0 and 1.
    """

    time: str
    event: str

    @property
    def texts(self) -> tuple[str, ...]:
        return self.time, self.event

    def outcome(self, parts: Sequence[Part]) -> Outcome:
        time, event = parts
        fields = {"column": _quantity(time), "event": _yes_or_no(event)}
        return OUTCOMES["time-to-event"].model_validate(fields)


class Quantity(LabelSetting):
    """A label that is a number, even if it has so few whole values that they could be classes.

    Args:
        column: Its name.
    """

    column: str

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.column,)

    def outcome(self, parts: Sequence[Part]) -> Outcome:
        return OUTCOMES["number"].model_validate({"column": _quantity(parts[0])})


class Segmentation(LabelSetting):
    """A label: the mask beside each image or scan.

    Example:
        >>> ws.Study(..., label=ws.Segmentation(), model=ws.models.UNet)
    """

    @property
    def texts(self) -> tuple[str, ...]:
        return (MARKED,)

    def at(self, schemas: Mapping[str, Schema]) -> LabelSetting:
        mask, (image, _) = joint_mask(schemas), joint_images(schemas.values())
        assert image, "a schema with a mask has images"
        return _Masks(mask=mask, sides=image[1:])

    def outcome(self, parts: Sequence[Part]) -> Outcome:
        raise TypeError("Only the sites' schemas say what the masks are")


class _Masks(Segmentation):
    mask: Mask
    sides: tuple[int, ...]

    def outcome(self, parts: Sequence[Part]) -> Outcome:
        return Masked(column=parts[0][0], mask=self.mask, sides=self.sides)


Label = (
    str
    | Annotated[Sequence[str], Field(min_length=1, max_length=MAX_LABELS)]
    | SerializeAsAny[LabelSetting]
)


def texts_of(label: Label) -> tuple[str, ...]:
    if isinstance(label, LabelSetting):
        return label.texts
    return (label,) if isinstance(label, str) else tuple(label)


def outcome_of(label: Label, parts: Sequence[Part]) -> Outcome:
    if isinstance(label, LabelSetting):
        return label.outcome(parts)
    if isinstance(label, str):
        return next(filter(None, (kind.of(*parts[0]) for kind in OUTCOMES.all())))
    fields = {"column": parts[0][0], "labels": [_yes_or_no(part) for part in parts]}
    return OUTCOMES["labels"].model_validate(fields)


def _quantity(part: Part) -> Column:
    column, comparison = part
    if comparison or not column.bounds:
        name = str(comparison or column.name)
        raise WardsumError(f"{listed([name])} is not a number.", "Name a numeric column.")
    return column


def _yes_or_no(part: Part) -> Outcome:
    """The order of two levels does not say which one is the event, so only known words do."""
    column, comparison = part
    by_word = {level.casefold(): level for level in column.levels if level != column.other}
    present: list[str | float] = [
        by_word[yes] for no, yes in _NO_AND_YES if {no, yes} == {*by_word}
    ]
    present += [1] if (column.kind, column.bounds) == ("integer", (0, 1)) else []
    if not (comparison or present):
        example = f"== {column.levels[-1]!r}" if column.levels else "> 0"
        raise WardsumError(
            f"It is not clear which values of {listed([column.name])} mean yes.",
            f"Give a comparison, such as {listed([f'{column.name} {example}'])}.",
        )
    comparison = comparison or Comparison(column=column.name, operator="==", values=(present[0],))
    return OUTCOMES["classes"].model_validate({"column": column, "comparison": comparison})
