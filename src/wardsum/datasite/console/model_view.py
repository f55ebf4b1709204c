"""A model in a clinician's words: its columns, its outcome and its answers."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from wardsum.data.schema import Column, spelled
from wardsum.datasite.datasets.layouts import Layout
from wardsum.datasite.store.requests import Entry
from wardsum.learning.findings import figure
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.outcomes.masks import Masked
from wardsum.learning.task import Task

if TYPE_CHECKING:
    import pandas as pd

_FORM_FIELDS = 200


class Answer(NamedTuple):
    row: str  # its line, or its scan
    patient: str
    values: list[str]
    confidence: float | None
    missing: int
    reason: str
    note: str
    mask: str  # its file's name, if it has one


@dataclass(frozen=True)
class ModelView:
    entry: Entry
    task: Task
    layout: Layout

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.task.needed_to_predict

    @property
    def fields(self) -> tuple[Column, ...]:
        """Of the form for one patient."""
        return () if self.task.image or len(self.columns) > _FORM_FIELDS else self.columns

    @property
    def levels(self) -> tuple[str, ...]:
        """Those that its masks mark, if it predicts masks."""
        return self.task.outcome.marked_levels if isinstance(self.task.outcome, Masked) else ()

    def title(self, column: Column) -> str:
        about = self.layout.descriptions.get(column.name)
        return f"{about} ({column.name})" if about else column.name

    @property
    def outcome(self) -> str:
        """What it predicts, by the study's definition."""
        outcome = self.task.outcome
        about = not self.levels and self.layout.descriptions.get(outcome.column.name)
        return outcome.describe() + (f" ({about})" if about else "")

    @property
    def outcome_name(self) -> str:
        outcome = self.task.outcome
        is_a_column = not (self._yes_or_no or self.levels or len(outcome.columns) > 1)
        usual = self.title(outcome.column) if is_a_column else self.outcome
        return self.layout.outcome_name or usual

    def in_own_export(self, column: Column) -> str:
        """How the site's own files differ in this column."""
        if not self.layout.mapping:
            return ""
        rule = self.layout.mapping.of(column.name)
        parts = [rule.source or column.name, *([f"in {rule.unit}"] if rule.unit else [])]
        if rule.date_columns:
            parts = [f"the dates in {' and '.join(rule.date_columns)}"]
        if rule.scale is not None:
            parts.append(f"to be multiplied by {spelled(rule.scale)}")
        if rule.offset:
            parts.append(f"with {spelled(rule.offset)} to be added")
        if rule.levels or rule.ranges:
            parts.append("in its own codes")
        return ", ".join(parts)

    def headings(self, answers: "pd.DataFrame") -> list[str]:
        first, *rest = self._shown_columns(answers)
        return [self.outcome_name if first in ("class", "prediction") else first, *rest]

    def shown(self, answers: "pd.DataFrame") -> list[Answer]:
        names, words = self._shown_columns(answers), self._yes_or_no

        def text(value: object) -> str:
            if self.levels and isinstance(value, float):  # Millilitres need a scan's spacing.
                return "not known" if math.isnan(value) else figure(value)
            return f"{value:.4g}" if isinstance(value, float) else words.get(str(value), str(value))

        return [
            Answer(
                row=str(own["row" if self.task.image or own["line"] is None else "line"]),
                patient=own.get(answers.attrs["id"], ""),
                values=[text(own[name]) for name in names],
                confidence=own["probability"] if self.task.classes else None,
                missing=own["missing"],
                reason=own["reason"],
                note=own["note"],
                mask=own["mask"] if self.levels and not own["reason"] else "",
            )
            for own in answers.to_dict("records")
        ]

    def _shown_columns(self, answers: "pd.DataFrame") -> list[str]:
        predicted: list[str] = answers.attrs["predicted"]
        return predicted[:1] if self.task.classes else predicted

    @property
    def _yes_or_no(self) -> dict[str, str]:
        outcome = self.task.outcome
        if isinstance(outcome, Classes) and outcome.comparison:
            return dict(zip(outcome.classes, ("no", "yes"), strict=True))
        return {}
