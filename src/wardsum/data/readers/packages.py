"""The files of SAS, SPSS and Stata, with their labels and missing codes."""

from pathlib import Path
from typing import Any

import pandas as pd

from wardsum.data.readers.cells import tidy
from wardsum.data.readers.sheet import Sheet
from wardsum.data.readers.typed import read_frame
from wardsum.data.schema import Mapping, spelled
from wardsum.errors import WardsumError
from wardsum.text import visible

PACKAGES = (".sas7bdat", ".xpt", ".sav", ".zsav", ".por", ".dta")


def read_package(path: Path, mapping: Mapping, every_row: bool) -> Sheet:
    """The library reads each declared missing code as missing, and each date as a date."""
    import pyreadstat

    origin, suffix = visible(path.name), path.suffix.lower()
    readers: dict[str, Any] = {
        ".sas7bdat": pyreadstat.read_sas7bdat,
        ".sas7bcat": pyreadstat.read_sas7bcat,
        ".xpt": pyreadstat.read_xport,
        ".sav": pyreadstat.read_sav,
        ".zsav": pyreadstat.read_sav,
        ".por": pyreadstat.read_por,
        ".dta": pyreadstat.read_dta,
    }
    encoding = {"encoding": mapping.encoding} if mapping.names_encoding and suffix != ".por" else {}
    try:
        frame, about = readers[suffix](path, **encoding)
        labels = about.variable_value_labels
        if suffix in (".sas7bdat", ".xpt") and (catalog := _catalog(path)):
            formats = readers[catalog.suffix](catalog, **encoding)[1].value_labels
            labels = _by_format(about.original_variable_types, formats)
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise WardsumError(
            f"{origin} is not a readable SAS, SPSS or Stata file: {visible(str(error))}.",
            'Export it again, or name its encoding in a mapping file: encoding = "cp1252".',
        ) from None
    sheet = read_frame(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), mapping, every_row, origin)
    for name, description in about.column_names_to_labels.items():
        if cells := sheet.columns.get(tidy(name)):
            cells.description = tidy(description or "")[:500]
            cells.labels = {
                tidy(spelled(code)): tidy(label)
                for code, label in labels.get(name, {}).items()
                if tidy(label)
            }
    return sheet


def _catalog(path: Path) -> Path | None:
    """SAS keeps value labels in a file of their own."""
    candidates = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _by_format(used: dict[str, str | None], formats: dict[str, Any]) -> dict[str, Any]:
    """A column's format may carry a width, as SEXF8. does."""
    names = {name.upper(): labels for name, labels in formats.items()}
    return {
        column: names.get((name or "").upper().rstrip(".0123456789"), {})
        for column, name in used.items()
    }
