"""A first schema from private files, coarse enough to reveal no patient's value."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.readers.cells import Cells, Floats, folded, matches
from wardsum.data.schema import MAX_LEVELS, MAX_NAME, Column, as_number, listed
from wardsum.data.schema.identifiers import identifying_name, identifying_numbers, names_codes
from wardsum.errors import WardsumError
from wardsum.text import counted

COMMON = 10  # a value may be published if this many patients share it
EXTREME = 5  # bounds ignore all but the last of this many extreme patients
_MAX_DRAFT_LEVELS = 100
_MAX_LEVEL_LENGTH = 80
_FEW_VALUES = 20
_CODE = r"^[A-Za-z]{1,3}-?\d[\w.]*$"
_NEARLY_A_NUMBER = r"^[(<>~$€£]?=? ?[-+]?\d[\d., ]*[^\d]{0,12}$"

Patients = NDArray[np.intp] | None  # for each row, its patient's number


def draft_column(
    name: str, parts: list[Cells], patients: Patients, keep: bool, notes: list[str]
) -> Column | None:
    """`parts` are the same column of each file. What is left out or assumed goes to `notes`."""
    numeric = _holds_numbers(parts)
    if not keep and (reason := _reason_to_drop(name, parts, numeric)):
        notes.append(f"Dropped {listed([name])}: it looks like {reason}.")
        return None
    if numeric:
        values = np.concatenate([part.numbers.values for part in parts])
        known = ~np.isnan(values)
        codes = names_codes(name) or any(matches(p.text[:1000], r"^0\d+$").any() for p in parts)
        if keep:  # a label or site with few whole values is a category
            codes = (codes or (values[known] % 1 == 0).all()) and (
                len(pd.unique(values[known])) <= (MAX_LEVELS if codes else _FEW_VALUES)
            )
        if known.any() and not codes:
            return _quantity(name, values[known], None if patients is None else patients[known])
    return _category(name, parts, patients, keep, notes)


def _reason_to_drop(name: str, parts: list[Cells], numeric: bool) -> str | None:
    if reason := identifying_name(name):
        return reason
    if numeric:
        reasons = [identifying_numbers(part) for part in parts]
        return reasons[0] if all(reasons) else None
    dates = sum(part.word_is_date[part.words.codes].sum() for part in parts)
    return "a date" if 2 * dates > sum(part.numbers.strays.sum() for part in parts) else None


def _holds_numbers(parts: list[Cells]) -> bool:
    """True also for a column with a few mistyped numbers, which is then refused, not misread."""
    numbers = sum(int((~np.isnan(part.numbers.values)).sum()) for part in parts)
    strays = [part.words.texts.take(part.words.codes[part.numbers.strays]) for part in parts
              if part.numbers.strays.any()]  # fmt: skip
    if not strays:
        return numbers > 0
    tally = pa.concat_arrays(strays).value_counts()
    texts, counts = tally.field("values"), tally.field("counts").to_numpy()
    if 2 * counts[matches(texts, _CODE)].sum() > counts.sum():
        return False  # diagnosis codes: 250.01 beside V57
    near = matches(texts, _NEARLY_A_NUMBER)
    varied = near.sum() + sum(len(pd.unique(p.word_numbers)) for p in parts) > _FEW_VALUES
    if varied:
        return bool(numbers + counts[near].sum() >= 4 * counts[~near].sum())
    return bool(numbers >= 9 * counts.sum() and counts.max() < COMMON)


def _quantity(name: str, values: Floats, patients: Patients) -> Column:
    whole = bool((values == values.round()).all()) and np.abs(values).max() < 2**53
    lowest: NDArray[Any] = values
    highest: NDArray[Any] = values
    if patients is not None:
        grouped = pd.Series(values).groupby(patients, sort=False)
        lowest, highest = grouped.min().to_numpy(), grouped.max().to_numpy()
    rank = min(EXTREME - 1, (len(lowest) - 1) // 2)
    low, high = np.partition(lowest, rank)[rank], -np.partition(-highest, rank)[rank]
    low, high = np.clip([low, high], -1e29, 1e29)
    step = _round_step((high - low) / 2 if high > low and len(lowest) >= COMMON else 10 * abs(high))
    step = max(step, 1 if whole else 0, _round_step(abs(high) / 100) if high else 0)
    bounds = [math.floor(low / step) * step, math.ceil(high / step) * step]
    if whole and bounds[0] == 1:
        bounds[0] = 0
    if whole and np.ptp(values) <= _FEW_VALUES:  # a grade's ends, where many patients have them
        for side, (ends, end) in enumerate([(lowest, values.min()), (highest, values.max())]):
            if (ends == end).sum() >= COMMON:
                bounds[side] = end
    low, high = (float(f"{bound:.12g}") for bound in bounds)
    kind = "integer" if whole else "number"
    return Column.model_validate(
        {"name": name, "kind": kind, "bounds": (low, high if high > low else low + step)}
    )


def _round_step(size: float) -> float:
    """The largest of ..., 1, 2, 5, 10, 20, ... that is not above `size`."""
    if size < 1e-30:
        return 1.0
    power = 10.0 ** math.floor(math.log10(size))
    return power * max((m for m in (2, 5) if m * power <= size), default=1)


def _category(
    name: str, parts: list[Cells], patients: Patients, keep: bool, notes: list[str]
) -> Column | None:
    written = pa.concat_arrays([part.levels() for part in parts])
    starts = np.cumsum([0, *(len(part.words.texts) for part in parts)])
    words = np.concatenate([p.words.codes + at for p, at in zip(parts, starts, strict=False)])
    groups = folded(written).dictionary_encode()
    group_of_word = groups.indices.fill_null(-1).to_numpy()
    held = group_of_word[words].astype(np.int64)
    known = held >= 0
    rows = holders = np.bincount(held[known], minlength=len(groups.dictionary))
    if patients is not None and len(rows):
        pairs = pd.unique(patients[known] * len(rows) + held[known])
        holders = np.bincount(pairs % len(rows), minlength=len(rows))

    lengths = pc.utf8_length(groups.dictionary).to_numpy()
    if keep and (len(rows) > MAX_LEVELS or lengths.max(initial=0) > MAX_NAME):
        raise WardsumError(
            f"{listed([name])} has too many or too long values to be a category.",
            "Choose another column, or group its values in a mapping file.",
        )
    chosen = np.flatnonzero(keep | ((holders >= COMMON) & (lengths <= _MAX_LEVEL_LENGTH)))
    if not keep:
        chosen = chosen[np.argsort(-holders[chosen], kind="stable")[:_MAX_DRAFT_LEVELS]]
    if 2 * rows[chosen].sum() <= rows.sum():
        why = "its values are rare, like identifiers, free text or numbers mixed with text"
        notes.append(f"Dropped {listed([name])}: {why if len(rows) else 'it is empty'}.")
        return None

    uses = np.bincount(words, minlength=len(written))
    spellings: dict[int, str] = {}
    merged = set()
    for word in sorted(np.flatnonzero(np.isin(group_of_word, chosen)), key=lambda w: -uses[w]):
        spelling = written[word].as_py()
        if spellings.setdefault(group_of_word[word], spelling) != spelling:
            merged.add(spellings[group_of_word[word]])
    if merged:
        notes.append(f"In {listed([name])}, {listed(sorted(merged))} took in similar spellings.")
    levels = sorted(spellings.values(), key=_level_order)
    other = None
    if rare := len(rows) - len(chosen):
        other = _other_level(levels)
        levels += [other] * (other not in levels)
        notes.append(f"In {listed([name])}, {counted(rare, 'rare value')} became '{other}'.")
    return Column(name=name, kind="category", levels=tuple(levels), other=other)


def _level_order(level: str) -> tuple[bool, float, str]:
    """Never by frequency or first appearance, which are the patients' own."""
    number = as_number(level)
    return number is None, number or 0, level.casefold()


def _other_level(levels: Collection[str]) -> str:
    return next((level for level in levels if level.lower() == "other"), "other")
