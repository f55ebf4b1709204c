"""From a file's cells to the values that a schema declares."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.readers.cells import (
    MISSING,
    ROUNDED,
    Cells,
    Mask,
    among,
    either,
    is_fractional,
    matches,
    places_among,
)
from wardsum.data.rows.frames import remade, typed
from wardsum.data.schema import MAX_NAME, Column, ColumnMapping, listed
from wardsum.data.schema.kinds import CENSORED
from wardsum.data.schema.names import exact_number
from wardsum.data.scratch import kept
from wardsum.text import visible

_ENOUGH_TO_JUDGE_UNITS = 20
_SAME_UNIT = {"percent": "%", "day": "days", "d": "days", "year": "years", "y": "years"}


class MisfitError(Exception):
    """One column's trouble; the caller lists those of all columns together."""


class Fault(NamedTuple):
    cells: Mask
    complaint: str  # follows the cell's text, as in: '70 kg' is not a plain number


class Conformed(NamedTuple):
    values: Any  # a frame's column, missing wherever a cell has a fault
    faults: list[Fault]
    unlisted: "pd.Categorical | None" = None  # the true text of the rows under `other`


def conform(cells: Cells, column: Column, rule: ColumnMapping) -> Conformed:
    faults = []
    if cells.unclear_dates is not None:
        advice = 'give its form in a mapping file, such as date_format = "%d/%m/%Y"'
        faults.append(Fault(cells.unclear_dates, f"is not a clear date; {advice}"))
    if column.kind == "category":
        return _as_levels(cells, column, faults)
    _check_unit(cells, column, rule)
    values, strays, ambiguous = cells.numbers
    faults += _faults_of_strays(cells, strays)
    if ambiguous is not None:
        advice = 'give the decimal mark with decimal = "," or "." in a mapping file'
        faults.append(Fault(ambiguous, f"may have a decimal or a thousands mark; {advice}"))
    if column.kind == "integer":
        values = values.round() if rule.converts else values
        broken = is_fractional(values) | (values > 2**53) | (values < -(2**53))
        faults.append(Fault(broken, 'is not a whole number; declare it a "number"'))
    if column.values:
        unlisted = ~np.isin(values, column.values) & ~np.isnan(values)
        faults.append(Fault(unlisted, f"is not among the schema's values, {list(column.values)}"))
    if rule.years:
        faults.append(Fault(values < 0, "years is less than none; check the order and centuries"))
    faults = [fault for fault in faults if fault.cells.any()]
    for fault in faults:
        values = np.where(fault.cells, np.nan, values)
    column_values = typed(column.kind, values)
    is_kept = column_values is cells.numbers.values
    return Conformed(column_values if is_kept else remade(column_values, kept), faults)


def _faults_of_strays(cells: Cells, strays: Mask) -> list[Fault]:
    if not strays.any():
        return []
    censored = strays & matches(cells.text, CENSORED + r"[-+]?[\d.,]+$")
    percent = strays & matches(cells.text, r"^[-+]?[\d.,]+ ?%$")
    units = strays[0] and len(cells) > 1 and not matches(cells.text[:1], r"\d|inf")[0]
    return [
        Fault(
            strays & ~censored & ~percent,
            "is not a plain number" + (" (a row of units?)" if units else ""),
        ),
        Fault(
            censored,
            "lies beyond a laboratory's limit; say what to use with "
            'censored = "half", "limit" or "missing" in a mapping file',
        ),
        Fault(percent, "is a percentage among plain numbers; write them all one way"),
    ]


def _check_unit(cells: Cells, column: Column, rule: ColumnMapping) -> None:
    unit, wanted = rule.unit or cells.unit, column.unit
    if unit == "%" and not wanted and column.bounds and column.bounds[1] <= 1:
        wanted = "fractions of 1"
    ours, theirs = (_SAME_UNIT.get(name.lower(), name.lower()) for name in (unit, wanted))
    if unit and wanted and ours != theirs and not rule.converts:
        raise MisfitError(
            f"{listed([cells.name])} is in {visible(unit)} and the schema in "
            f"{visible(wanted)}, but the mapping gives no `scale`"
        )


def is_beyond_bounds(values: Any, column: Column) -> Mask:
    if not column.bounds:
        return np.zeros(len(values), dtype=bool)
    numbers = np.asarray(values, dtype=np.float64)
    return (numbers < column.bounds[0]) | (numbers > column.bounds[1])


def check_fit(cells: Cells, column: Column, rule: ColumnMapping, conformed: Conformed) -> None:
    """Where most of a column misses what is declared, it is the file that differs, not patients."""
    if column.bounds:
        outside = is_beyond_bounds(cells.numbers.values, column)
        present = (~np.isnan(cells.numbers.values)).sum()
        if present >= _ENOUGH_TO_JUDGE_UNITS and 2 * outside.sum() > present:
            raise MisfitError(
                f"{cells.first(outside)} does not fit {column.describe()}; "
                "is it in another unit, or a code for missing?"
            )
        stated = cells.unit or rule.unit or rule.converts
        if column.unit == "%" and not stated and present >= _ENOUGH_TO_JUDGE_UNITS:
            values = cells.numbers.values
            if column.bounds[1] >= 50 and np.nanmax(values) <= 1 and np.nanmedian(values) > 0:
                raise MisfitError(
                    f"{listed([cells.name])} has no value above 1, and the schema is in %; give "
                    'scale = 100 in a mapping file if they are fractions, or else unit = "%"'
                )
    elif conformed.unlisted is not None and column.other is not None and len(column.levels) > 1:
        codes = conformed.values.codes
        if (codes[codes >= 0] == column.levels.index(column.other)).all():
            raise MisfitError(
                f"{cells.first(np.asarray(pd.notna(conformed.unlisted)))} and every other value "
                f"would become {listed([column.other])}; say which are {listed(column.levels)} "
                "with `levels` or `ranges` in a mapping file"
            )


def _as_levels(cells: Cells, column: Column, faults: list[Fault]) -> Conformed:
    codes, texts = cells.words
    spellings = cells.levels()
    places = places_among(texts, column.levels)
    if (places < 0).any():
        places = np.where(places < 0, places_among(spellings, column.levels), places)
        places = np.where(places < 0, _places_by_value(cells, spellings, column), places)
    advice = "export the table again with that column formatted as text"
    rounded = matches(texts, ROUNDED)[codes]
    faults.append(Fault(rounded, f"is a code that a spreadsheet has rounded; {advice}"))
    unknown = (places < 0) & ~among(texts, MISSING)
    unlisted = None
    if column.other is None:
        faults.append(Fault(unknown[codes], f"is not one of {listed(column.levels)}"))
    elif unknown.any():
        places = np.where(unknown, column.levels.index(column.other), places)
        # One character more than any level has, so that a longer text can match none.
        rare = either(~unknown, None, pc.utf8_slice_codeunits(spellings, 0, MAX_NAME + 1))
        unlisted = remade(pd.Categorical(rare.to_pandas()), cells.words.spread)
    faults = [fault for fault in faults if fault.cells.any()]
    row_places = places.astype(np.int16)[codes]
    for fault in faults:
        row_places[fault.cells] = -1
    return Conformed(remade(typed(column.levels, row_places), kept), faults, unlisted)


def _places_by_value(cells: Cells, spellings: pa.Array, column: Column) -> NDArray[np.intp]:
    """7 is the level 007, unless the file or the schema has both, as it may 250.1 and 250.10."""
    places = np.full(len(spellings), -1)
    numbers = [exact_number(level) for level in column.levels]
    words = np.flatnonzero(~np.isnan(cells.word_numbers) & ~matches(cells.words.texts, "[eE]"))
    values = cells.word_numbers[words].tolist()
    in_file = Counter(
        value for value, _ in {*zip(values, spellings.take(words).to_pylist(), strict=True)}
    )
    in_schema = Counter(numbers)
    for word, value in zip(words, values, strict=True):
        if in_file[value] == in_schema[value] == 1:
            places[word] = numbers.index(value)
    return places
