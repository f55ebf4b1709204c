"""A first schema from private files, coarse enough to reveal no patient's value."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.distinct import count_distinct, distinct
from wardsum.data.readers.cells import Cells, Floats, folded, is_fractional
from wardsum.data.rows.texts import contiguous, joined, texts_by_batch
from wardsum.data.rows.words import words_of
from wardsum.data.schema import MAX_LEVELS, MAX_NAME, Column, as_number, listed
from wardsum.data.schema.identifiers import (
    identifying_name,
    identifying_numbers,
    is_described_as_identifier,
    labels_individuals,
    names_and_addresses,
    says_who,
)
from wardsum.data.schema.kinds import COMMON, FEW_VALUES, holds_codes, holds_numbers
from wardsum.data.scratch import by_batch, chosen_rows, gathered, kept
from wardsum.errors import WardsumError
from wardsum.text import counted

EXTREME = 5  # bounds ignore all but the last of this many extreme patients
_FAR_FROM_ZERO = 10  # a quantity whose high end is under this many times its low end
_MAX_DRAFT_LEVELS = 100
_MAX_LEVEL_LENGTH = 80
# Anyone who sees one of these can guess the other, so a draft lists both, however rare one is.
_PAIRS = (
    ("no", "yes"),
    ("false", "true"),
    ("n", "y"),
    ("f", "m"),
    ("female", "male"),
    ("negative", "positive"),
    ("absent", "present"),
    ("alive", "dead"),
    ("0", "1"),
)

Patients = NDArray[np.intp] | None  # for each row, its patient's number, from 0


def draft_column(
    name: str, parts: list[Cells], patients: Patients, keep: bool, notes: list[str]
) -> Column | None:
    """`parts` are the same column of each file. What is left out or assumed goes to `notes`.

    `keep` publishes more of a column, and never changes its kind.
    """
    numeric = holds_numbers(parts)
    from_dates = [part.unclear_dates for part in parts if part.unclear_dates is not None]
    if any(unclear.any() for unclear in from_dates):  # reading it then names the row
        return Column(name=name, kind="number", bounds=(0, 1))
    if not keep and not from_dates and (reason := _reason_to_drop(name, parts, numeric)):
        notes.append(f"Dropped {listed([name])}: it looks like {reason}.")
        return None
    if numeric and not holds_codes(name, parts):
        values = _in_turn([part.numbers.values for part in parts])
        if (known := ~np.isnan(values)).any():
            owners = None if patients is None else chosen_rows(patients, known)
            return _quantity(name, chosen_rows(values, known), owners, keep)
    return _category(name, parts, patients, keep, notes)


def _in_turn(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else gathered(arrays, sum(map(len, arrays)))


def _reason_to_drop(name: str, parts: list[Cells], numeric: bool) -> str | None:
    if reason := identifying_name(name):
        return reason
    if any(map(labels_individuals, parts)):
        return "an identifier"
    if numeric:
        reasons = [identifying_numbers(part, name) for part in parts]
        return reasons[0] if all(reasons) else None
    if any(says_who(part, name) for part in parts):
        return "people's names"
    texts = sum(part.numbers.strays.sum() for part in parts)
    personal = sum(names_and_addresses(part)[part.words.codes].sum() for part in parts)
    if 2 * personal > texts or any(map(is_described_as_identifier, parts)):
        return "an identifier"
    dates = sum(part.word_is_date[part.words.codes].sum() for part in parts)
    return "a date" if 2 * dates > texts else None


def _quantity(name: str, values: Floats, patients: Patients, keep: bool) -> Column:
    whole = not is_fractional(values).any() and np.abs(values).max() < 2**53
    if whole and np.ptp(values) <= FEW_VALUES and (coded := _coded(name, values, patients, keep)):
        return coded
    lowest: NDArray[Any] = values
    highest: NDArray[Any] = values
    if patients is not None:
        lowest, highest = (_of_each(extreme, values, patients) for extreme in (np.fmin, np.fmax))
    rank = min(EXTREME - 1, (len(lowest) - 1) // 2)
    low, high = np.partition(lowest, rank)[rank], np.partition(highest, -1 - rank)[-1 - rank]
    low, high = np.clip([low, high], -1e29, 1e29)
    step = _round_step((high - low) / 2 if high > low and len(lowest) >= COMMON else 10 * abs(high))
    step = max(step, 1 if whole else 0, _round_step(abs(high) / 100) if high else 0)
    bounds = [math.floor(low / step) * step, math.ceil(high / step) * step]
    if bounds[0] == 0 and low > high / _FAR_FROM_ZERO and len(lowest) >= COMMON:
        # Under a bound of 0, a creatinine of 1.1 mg/dL would pass for one in µmol/L.
        floor = _round_step(low / 2)
        bounds[0] = math.floor(floor) if whole else floor
    if whole and bounds[0] == 1:
        bounds[0] = 0
    if whole and np.ptp(values) <= FEW_VALUES:  # a grade's ends, where many patients have them
        for side, (ends, end) in enumerate([(lowest, values.min()), (highest, values.max())]):
            if keep or (ends == end).sum() >= COMMON:
                bounds[side] = end
    low, high = (float(f"{bound:.12g}") for bound in bounds)
    kind = "integer" if whole else "number"
    return Column.model_validate(
        {"name": name, "kind": kind, "bounds": (low, high if high > low else low + step)}
    )


def _of_each(extreme: np.ufunc, values: Floats, patients: NDArray[np.intp]) -> Floats:
    """Each patient's lowest or highest value."""
    found = np.full(patients.max() + 1, np.nan)
    extreme.at(found, patients, values)
    return chosen_rows(found, ~np.isnan(found))


def _coded(name: str, values: Floats, patients: Patients, keep: bool) -> Column | None:
    """0 and 1, of which anyone can guess the rarer; or common codes with gaps, such as 2 and 4."""
    codes = distinct(values).astype(int).tolist()
    if {*codes} <= {0, 1}:
        return Column(name=name, kind="integer", bounds=(0, 1))
    owners = np.arange(len(values)) if patients is None else patients
    if codes[-1] - codes[0] < len(codes) or not (
        keep or all(count_distinct(owners[values == code]) >= COMMON for code in codes)
    ):
        return None
    return Column(name=name, kind="integer", bounds=(codes[0], codes[-1]), values=tuple(codes))


def _round_step(size: float) -> float:
    """The largest of ..., 1, 2, 5, 10, 20, ... that is not above `size`."""
    if size < 1e-30:
        return 1.0
    power = 10.0 ** math.floor(math.log10(size))
    return power * max((m for m in (2, 5) if m * power <= size), default=1)


def _category(
    name: str, parts: list[Cells], patients: Patients, keep: bool, notes: list[str]
) -> Column | None:
    written = contiguous(joined(part.levels() for part in parts))
    starts = np.cumsum([0, *(len(part.words.texts) for part in parts)], dtype=np.int32)
    words = _in_turn([kept(p.words.codes + at) for p, at in zip(parts, starts, strict=False)])
    group_of_word, groups = words_of(texts_by_batch(folded, written))
    held = by_batch(group_of_word.take, words)
    known = held >= 0
    rows = holders = kept(np.bincount(held[known], minlength=len(groups)))
    if patients is not None and len(rows):
        pairs = by_batch(lambda patient, group: patient * len(rows) + group, patients, held)
        holders = kept(np.bincount(distinct(pairs[known]) % len(rows), minlength=len(rows)))

    lengths = pc.utf8_length(groups).to_numpy()
    if keep and (len(rows) > MAX_LEVELS or lengths.max(initial=0) > MAX_NAME):
        raise WardsumError(
            f"{listed([name])} has too many or too long values to be a category.",
            "Choose another column, or group its values in a mapping file.",
        )
    is_date = np.concatenate([part.word_is_date for part in parts])
    publishable = (holders >= COMMON) & (lengths <= _MAX_LEVEL_LENGTH)
    is_personal = np.concatenate([names_and_addresses(part) for part in parts])
    publishable[group_of_word[(is_date | is_personal) & (group_of_word >= 0)]] = False
    chosen = np.flatnonzero(keep | publishable)
    if not keep:
        chosen = chosen[np.argsort(-holders[chosen], kind="stable")[:_MAX_DRAFT_LEVELS]]
    # At a small site every level is rare, though few of them recur among its patients.
    recurring = 0 < len(rows) <= min(FEW_VALUES, holders.sum() / 3) and not is_date.any()
    pair = _pair_of(groups)
    if 2 * rows[chosen].sum() <= rows.sum() and not recurring and not (pair and len(rows) > 1):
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
    if pair and (len(chosen) < len(rows) or (len(rows) == 1 and not keep)):
        style = written[int(np.argmax(uses * (group_of_word >= 0)))].as_py()
        common = {spelling.lower().rstrip("."): spelling for spelling in spellings.values()}
        both = tuple(common.get(word) or _styled(word, style) for word in pair)
        return Column(name=name, kind="category", levels=both)
    levels = sorted(spellings.values(), key=_level_order)
    other = None
    if rare := len(rows) - len(chosen):
        other = _other_level(levels)
        levels += [other] * (other not in levels)
        notes.append(
            f"In {listed([name])}, '{other}' stands for {counted(rare, 'rare value')}, "
            "unless a study lists them."
        )
    return Column(name=name, kind="category", levels=tuple(levels), other=other)


def _pair_of(values: pa.Array) -> tuple[str, str] | None:
    held = set(values[:3].to_pylist())
    return next((pair for pair in _PAIRS if held and held <= set(pair)), None)


def _styled(word: str, like: str) -> str:
    return word.upper() if like.isupper() else word.title() if like.istitle() else word


def _level_order(level: str) -> tuple[bool, float, str]:
    """Never by frequency or first appearance, which are the patients' own."""
    number = as_number(level)
    return number is None, number or 0, level.casefold()


def _other_level(levels: Collection[str]) -> str:
    return next((level for level in levels if level.lower() == "other"), "other")
