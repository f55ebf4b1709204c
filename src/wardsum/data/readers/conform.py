"""From a file's cells to the values that a schema declares."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wardsum.data.readers.cells import MISSING, Cells, Mask, Numbers, among, folded, matches, tidy
from wardsum.data.rows.frames import typed
from wardsum.data.schema import Column, ColumnMapping, Mapping, as_number, listed
from wardsum.text import visible

_ENOUGH_TO_JUDGE_UNITS = 20


class MisfitError(Exception):
    """One column's trouble; the caller lists those of all columns together."""


def mapped(cells: Cells, name: str, mapping: Mapping) -> Cells:
    """The cells as the schema would spell them: missing codes, levels and scale applied."""
    rule = mapping.of(name)
    if codes := [*mapping.missing, *rule.missing]:
        gaps = among(cells.text, codes)
        if numeric := _numbers_among(codes):
            gaps |= np.isin(cells.numbers.values, numeric)
        if gaps.any():
            cells = replace(cells, text=pc.if_else(gaps, "", cells.text))
    if rule.levels or rule.ranges:
        cells = replace(cells, text=_respelled(cells, rule).take(cells.words.codes))
    if rule.converts:
        values, strays, ambiguous = cells.numbers
        cells = replace(cells)
        scale = 1 if rule.scale is None else rule.scale
        cells.numbers = Numbers(values * scale + rule.offset, strays, ambiguous)
    return cells


def _numbers_among(spellings: list[str] | tuple[str, ...]) -> list[float]:
    return [number for text in spellings if (number := as_number(text)) is not None]


def _respelled(cells: Cells, rule: ColumnMapping) -> pa.Array:
    texts = result = cells.words.texts
    numbers = cells.word_numbers
    for level, ranges in rule.ranges.items():
        for low, high in ranges:
            result = pc.if_else((low <= numbers) & (numbers < high), level, result)
    for level, spellings in rule.levels.items():
        chosen = among(texts, list(map(tidy, spellings)))
        result = pc.if_else(chosen | np.isin(numbers, _numbers_among(spellings)), level, result)
    for level, spellings in rule.levels.items():  # the exact spelling wins: "Aa" is not "AA"
        exact = pa.array(map(tidy, spellings), texts.type)
        result = pc.if_else(pc.is_in(texts, exact), level, result)
    return result


def conform(cells: Cells, column: Column, rule: ColumnMapping) -> Any:
    if column.kind == "category":
        return typed(column.levels, _level_numbers(cells, column))
    unit = rule.unit or cells.unit
    if unit and column.unit and unit.lower() != column.unit.lower() and not rule.converts:
        raise MisfitError(
            f"{listed([cells.name])} is in {visible(unit)} and the schema in "
            f"{visible(column.unit)}, but the mapping gives no `scale`"
        )
    values, strays, ambiguous = cells.numbers
    if strays.any():
        units = (
            " (a row of units?)" if strays[0] and not matches(cells.text[:1], r"\d|inf")[0] else ""
        )
        raise MisfitError(f"{cells.first(strays)} is not a plain number{units}")
    if ambiguous is not None and ambiguous.any():
        raise MisfitError(
            f"{cells.first(ambiguous)} may have a decimal or a thousands mark; "
            'give the decimal mark with decimal = "," or "." in a mapping file'
        )
    if column.kind == "integer":
        values = values.round() if rule.converts else values
        if (broken := (values % 1 > 0) | (np.abs(values) > 2**53)).any():
            raise MisfitError(f'{cells.first(broken)} is not a whole number; declare it a "number"')
    return typed(column.kind, values)


def is_beyond_bounds(values: Any, column: Column) -> Mask:
    if not column.bounds:
        return np.zeros(len(values), dtype=bool)
    numbers = np.asarray(values, dtype=np.float64)
    return (numbers < column.bounds[0]) | (numbers > column.bounds[1])


def check_units(cells: Cells, column: Column) -> None:
    """Most values beyond the declared bounds means another unit, not a few extreme patients."""
    if column.bounds:
        outside = is_beyond_bounds(cells.numbers.values, column)
        present = (~np.isnan(cells.numbers.values)).sum()
        if present >= _ENOUGH_TO_JUDGE_UNITS and 2 * outside.sum() > present:
            raise MisfitError(
                f"{cells.first(outside)} does not fit {column.describe()}; "
                "is it in another unit, or a code for missing?"
            )


def _level_numbers(cells: Cells, column: Column) -> Any:
    codes, texts = cells.words
    levels = pa.array(map(tidy, column.levels), texts.type)
    exact = pc.index_in(texts, levels)
    alike = pc.index_in(folded(texts), folded(levels))
    places = pc.coalesce(exact, alike).fill_null(-1).to_numpy().copy()
    if (places < 0).any():
        by_number = {as_number(level): place for place, level in enumerate(column.levels)}
        for word in np.flatnonzero((places < 0) & ~np.isnan(cells.word_numbers)):
            places[word] = by_number.get(cells.word_numbers[word], -1)
    unknown = (places < 0) & ~among(texts, MISSING)
    if column.other is not None:
        places[unknown] = column.levels.index(column.other)
    elif unknown.any():
        raise MisfitError(f"{cells.first(unknown[codes])} is not one of {listed(column.levels)}")
    return places[codes]
