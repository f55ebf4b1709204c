"""A file's cells as the schema would spell them: labels, gaps, limits, levels and scale."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wardsum.data.readers.cells import (
    MISSING,
    Cells,
    Floats,
    Numbers,
    among,
    either,
    matches,
    substituted,
    tidy,
)
from wardsum.data.rows.texts import texts_by_batch
from wardsum.data.schema import Column, ColumnMapping, Mapping, listed
from wardsum.data.schema.kinds import CENSORED, holds_numbers
from wardsum.data.schema.names import exact_number
from wardsum.data.scratch import kept
from wardsum.text import counted

_PERCENT = r"(\d) ?%$"
_MEANS_MISSING = re.compile(
    r"(?i)\W*(unknown|missing|refused|declined|n/?a|no (answer|data|response)|do(n'?t| not) know"
    r"|not (done|measured|known|applicable|available|recorded|asked|assessed|reported"
    r"|stated|specified|answered|tested|collected|documented|obtained))\b"
)
_CUSTOMARY_GAP = re.compile(r"-[7-9]|-?(9+[6-9]|77+|88+)")


def mapped(
    cells: Cells, name: str, mapping: Mapping, column: Column | None, notes: list[str]
) -> Cells:
    """`column` is the schema's, or None for a draft."""
    rule = mapping.of(name)
    cells = without(cells, [*mapping.missing, *rule.missing])
    if cells.labels:
        cells = _labelled(cells, mapping, rule, column, notes)
    by_value = rule.converts or rule.censored or (rule.ranges and not rule.levels)
    if by_value or (column.bounds if column else _is_quantity(cells)):
        cells = _without_percent_signs(cells)
        if choice := rule.censored or mapping.censored:
            cells = _uncensored(cells, choice, notes)
    if rule.levels or rule.ranges:
        levels = texts_by_batch(partial(_respelled, rule), cells.words.texts, cells.word_numbers)
        cells = replace(cells, text=cells.words.spelled(levels))
    if rule.converts:
        values, strays, ambiguous = cells.numbers
        cells = replace(cells)
        scale = 1 if rule.scale is None else rule.scale
        cells.numbers = Numbers(kept(values * scale + rule.offset), strays, ambiguous)
    return cells


def without(cells: Cells, codes: list[str]) -> Cells:
    if not codes:
        return cells
    gaps = among(cells.text, codes)
    if numeric := _numbers_among(codes):
        gaps = gaps | np.isin(cells.numbers.values, numeric)
    return replace(cells, text=either(gaps, "", cells.text)) if gaps.any() else cells


def _numbers_among(spellings: list[str] | tuple[str, ...]) -> list[float]:
    return [number for text in spellings if (number := exact_number(text)) is not None]


def _is_quantity(cells: Cells) -> bool:
    return holds_numbers([_without_percent_signs(cells)])


def _labelled(
    cells: Cells, mapping: Mapping, rule: ColumnMapping, column: Column | None, notes: list[str]
) -> Cells:
    """A category gets its labels, unless the schema or the mapping speaks of the codes."""
    ignored = [text.lower() for text in (*mapping.missing, *rule.missing)]
    cells = without(cells, [c for c, label in cells.labels.items() if label.lower() in ignored])
    texts = cells.words.texts
    words = texts.to_pylist()
    gaps = [code for code, label in cells.labels.items() if _MEANS_MISSING.match(label)]
    if column:
        is_category = bool(column.levels or rule.levels)
    else:
        unlabelled = [word for word in words if word not in cells.labels and word not in MISSING]
        is_category = not unlabelled or bool(rule.levels) or not holds_numbers([cells])
    if not is_category or rule.ranges or rule.converts:
        gaps += [code for code in _codes_off_the_scale(cells, column) if code not in gaps]
        if found := [cells.labels[code] for code in gaps if code in words]:
            notes.append(f"In {listed([cells.name])}, values labelled {listed(found)} are missing.")
        return without(cells, gaps)
    spellings = [text for texts in rule.levels.values() for text in texts]
    known = {text.lower() for text in (*spellings, *(column.levels if column else ()))}

    def spelling(word: str) -> str:
        label = cells.labels.get(word, word)
        return word if word.lower() in known and label.lower() not in known else label

    labelled = pa.array(list(map(spelling, words)), texts.type)
    return replace(cells, text=cells.words.spelled(labelled))


def _codes_off_the_scale(cells: Cells, column: Column | None) -> list[str]:
    """Such as -99, "too ill to weigh". A label with a number, "99 or more", is an amount."""
    amounts = cells.word_numbers[~among(cells.words.texts, list(cells.labels))]
    scale = amounts[~np.isnan(amounts)].tolist() or (column.bounds if column else None)
    if not scale:
        return []
    low, high = min(scale), max(scale)
    lowest = 0 if low >= 0 else low - (high - low)
    return [
        code
        for code, label in cells.labels.items()
        if _CUSTOMARY_GAP.fullmatch(code)
        and not re.search(r"\d", label)
        and not lowest <= float(code) <= high + (high - low)
    ]


def _without_percent_signs(cells: Cells) -> Cells:
    """Beside 40%, a plain 0.4 may be 40% too, so a mixed column stays as it is and is refused."""
    if not cells.numbers.strays.any() or (~np.isnan(cells.numbers.values)).any():
        return cells
    texts = cells.words.texts
    if not matches(texts, _PERCENT).any():
        return cells
    bare = replace(cells, text=cells.words.spelled(substituted(texts, _PERCENT, r"\1")))
    return replace(bare, unit="%") if (~np.isnan(bare.numbers.values)).any() else cells


def _uncensored(cells: Cells, choice: str, notes: list[str]) -> Cells:
    if not cells.numbers.strays.any():
        return cells
    codes, texts = cells.words
    limits = replace(cells, text=cells.words.spelled(substituted(texts, CENSORED, "")))
    values, _, ambiguous = limits.numbers
    censored = matches(texts, CENSORED)[codes] & ~np.isnan(values)
    if ambiguous is not None and ambiguous.any():
        return limits  # refused for its decimal mark
    if choice == "half":
        below = censored & matches(texts, "^[<≤]")[codes]
        censored &= ~below | (values > 0)  # half of a negative limit is above it
        values = np.where(below, values / 2, values)
    if not censored.any():
        return cells
    read = censored | ~np.isnan(cells.numbers.values)
    text = either(read, texts_by_batch(_written, values), cells.text)
    text = either(censored, "", text) if choice == "missing" else text
    notes.append(
        f"In {listed([cells.name])}, {counted(int(censored.sum()), 'value')} beyond a "
        f'laboratory\'s limit followed censored = "{choice}".'
    )
    return replace(cells, text=text, decimal=".")


def _written(values: Floats) -> pa.Array:
    return pa.array(values).cast(pa.large_string())


def _respelled(rule: ColumnMapping, texts: pa.Array, numbers: Floats) -> pa.Array:
    result = texts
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
