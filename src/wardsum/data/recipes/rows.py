"""A recipe's table while it is built: one row for each patient, as at their index date."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from wardsum.data.readers.sheet import Sheet, from_rows
from wardsum.data.recipes.dates import OLDEST, age_in_years
from wardsum.data.recipes.history import History
from wardsum.data.schema import Column, Mapping

_AGE = Column(name="age", kind="integer", bounds=(0, OLDEST), unit="years")
_SEX = Column(name="sex", kind="category", levels=("F", "M"))


@dataclass
class Rows:
    history: History
    index: "pd.Series[Any]"  # each patient's index date
    _columns: dict[str, Any] = field(default_factory=dict)
    _declared: dict[str, Column] = field(default_factory=dict)
    _about: dict[str, tuple[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        patients = self.history.patients.loc[self.index.index]
        self.declare(_AGE, age_in_years(patients["born"], self.index).clip(upper=OLDEST))
        self.declare(_SEX, patients["sex"])

    def add(self, name: str, values: Any, description: str = "", unit: str = "") -> None:
        """A column whose bounds or levels are left to the draft."""
        self._columns[name], self._about[name] = values, (description[:200], unit[:40])

    def declare(self, column: Column, values: Any) -> None:
        self.add(column.name, values, column.description, column.unit)
        self._declared[column.name] = column

    def flag(
        self,
        name: str,
        patients: Any,
        about: str = "",
        *,
        outcome: bool = False,
        prevalent: bool = False,
    ) -> None:
        column = Column(
            name=name,
            kind="category",
            levels=("no", "yes"),
            description=about[:200],
            outcome=outcome,
            prevalent=prevalent,
        )
        self.declare(column, np.where(self.index.index.isin(patients), "yes", "no"))

    def sheet(self) -> Sheet:
        frame = pd.DataFrame(self._columns, index=self.index.index)
        frame = frame.rename_axis("patient_id").reset_index()
        rows = frame.astype(object).to_numpy(dtype=object, na_value="").tolist()
        sheet = from_rows(self.history.origin, list(frame.columns), rows, Mapping(decimal="."))
        for name, (description, unit) in self._about.items():
            cells = sheet.column(name, "from the recipe")
            cells.description, cells.unit = description, unit
        sheet.patient_id, sheet.declared = "patient_id", self._declared
        sheet.notes += self.history.notes
        return sheet


def known_by(records: pd.DataFrame, last_day: "pd.Series[Any]") -> "pd.Series[bool]":
    """The one test that every feature's records pass, so that none comes after an outcome."""
    return records["known"] <= for_each(records, last_day)


def for_each(records: pd.DataFrame, by_patient: "pd.Series[Any]") -> "pd.Series[Any]":
    return by_patient.reindex(records["patient"]).set_axis(records.index)
