"""What the recipes share: finding an export's tables, and handing rows on as a sheet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wardsum.data.readers.sheet import Sheet, from_rows
from wardsum.data.schema import Column, Mapping, listed
from wardsum.errors import WardsumError
from wardsum.text import visible

OLDEST = 90  # older patients are few enough to be recognised
AGE = Column(name="age", kind="integer", bounds=(0, OLDEST), unit="years")
SEX = Column(name="sex", kind="category", levels=("F", "M"))


def flag(name: str, description: str = "") -> Column:
    return Column(name=name, kind="category", levels=("no", "yes"), description=description)


def yes_or_no(condition: Any) -> Any:
    return np.where(condition, "yes", "no")


def table_file(folder: Path, name: str) -> Path | None:
    names = (f"{name}.csv", f"{name}.csv.gz")
    return next((path for path in sorted(folder.glob("*")) if path.name.lower() in names), None)


def read_table(folder: Path, name: str, columns: list[str], *, needed: bool = True) -> pd.DataFrame:
    """Text columns under lower-case names. A table that is absent and not needed is empty."""
    path = table_file(folder, name)
    if not path and not needed:
        return pd.DataFrame(columns=columns, dtype="str")
    try:
        if not path:
            raise ValueError("there is no such file")
        frame = pd.read_csv(path, dtype="str", usecols=lambda n: str(n).lower() in columns)
        frame = frame.rename(columns=str.lower)
        if absent := [column for column in columns if column not in frame]:
            raise ValueError(f"it has no column {listed(absent)}")
    except (OSError, ValueError, EOFError) as error:
        raise WardsumError(
            f"Cannot read {name}.csv in {visible(str(folder))}: {visible(str(error))}.",
            "Give the folder as it was exported.",
        ) from None
    return frame


def days(texts: "pd.Series[Any]") -> "pd.Series[Any]":
    """ISO dates to the day, in a unit that holds MIMIC's shifted centuries."""
    try:
        return pd.to_datetime(texts.astype("str").str[:10], format="ISO8601").dt.as_unit("s")
    except ValueError:
        raise WardsumError(
            f"The dates in {listed([texts.name])} are not written like 2024-01-31.",
            "Give the files as they were exported; a spreadsheet rewrites dates when it saves.",
        ) from None


def age_in_years(born: "pd.Series[Any]", then: "pd.Series[Any]") -> "pd.Series[Any]":
    early = then.dt.month * 100 + then.dt.day < born.dt.month * 100 + born.dt.day
    years: pd.Series[Any] = then.dt.year - born.dt.year - early
    return years.clip(0, OLDEST)


def as_sheet(source: Path, frame: pd.DataFrame, declared: Sequence[Column]) -> Sheet:
    """`frame` is indexed by patient. `declared` columns are fixed by the recipe, not drafted."""
    frame = frame.rename_axis("patient_id").reset_index()
    rows = frame.astype(object).to_numpy(dtype=object, na_value="").tolist()
    sheet = from_rows(visible(source.name), list(frame.columns), rows, Mapping(decimal="."))
    sheet.patient_id = "patient_id"
    sheet.declared = {column.name: column for column in declared}
    return sheet
