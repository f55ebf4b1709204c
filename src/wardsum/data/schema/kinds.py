"""Telling quantities from categories and codes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.distinct import count_distinct
from wardsum.data.readers.cells import Cells, Floats, Mask, matches
from wardsum.data.rows.texts import joined, text_batches, texts_by_batch
from wardsum.data.rows.words import words_of
from wardsum.data.schema.identifiers import names_codes
from wardsum.data.schema.names import INEXACT

COMMON = 10  # a value may be published if this many patients share it
FEW_VALUES = 20
CENSORED = r"^(?:[<>]=?|[≤≥]) ?"
_FEW_GRADES = 5
_CODE = r"^[A-Za-z]{1,3}-?\d[\w.]*$"
_NEARLY_A_NUMBER = r"^[(<>≤≥~$€£]?=? ?[-+]?\d[\d., ]*[^\d]{0,12}$"


def holds_numbers(parts: list[Cells]) -> bool:
    """True also for a column with a few mistyped numbers, which is then refused, not misread."""
    numbers = sum(int((~np.isnan(part.numbers.values)).sum()) for part in parts)
    strays = [
        (part.words.texts, np.bincount(part.words.codes[part.numbers.strays]))
        for part in parts
        if part.numbers.strays.any()
    ]
    if not strays:
        return numbers > 0
    texts, counts = _tally(strays)
    if 2 * counts[matches(texts, _CODE)].sum() > counts.sum():
        return False  # diagnosis codes: 250.01 beside V57
    near = matches(texts, _NEARLY_A_NUMBER)
    distinct = sum(_count_numbers(part.word_numbers) for part in parts)
    # An assay that is mostly below its limit has scattered results, unlike a scale 0, 1, 2, >2.
    scattered = distinct > _FEW_GRADES and numbers < COMMON * distinct / 2
    if near.sum() + distinct > FEW_VALUES or (scattered and matches(texts, CENSORED).any()):
        return bool(numbers + counts[near].sum() >= 4 * counts[~near].sum())
    return bool(numbers >= 9 * counts.sum() and counts.max() < COMMON)


def _tally(parts: list[tuple[pa.Array, NDArray[np.intp]]]) -> tuple[pa.Array, NDArray[np.intp]]:
    """The texts that occur and how often, from each part's words and their counts."""
    found = (texts_by_batch(pc.filter, texts[: len(counts)], counts > 0) for texts, counts in parts)
    codes, texts = words_of(joined(found))
    total = np.zeros(len(texts), np.intp)
    np.add.at(total, codes, np.concatenate([counts[counts > 0] for _, counts in parts]))
    return texts, total


def _count_numbers(values: Floats) -> int:
    """Distinct ones, of which NaN is one."""
    gaps = np.isnan(values)
    return count_distinct(values[~gaps]) + bool(gaps.any())


def holds_codes(name: str, parts: list[Cells]) -> bool:
    """Numbers that stand for things: by their name, a leading zero, or more digits than amounts."""
    return names_codes(name) or any(map(_is_spelled_as_codes, parts))


def _is_spelled_as_codes(cells: Cells) -> bool:
    if (np.abs(cells.numbers.values) >= INEXACT).any() and matches(cells.text, r"^\d{16,}$").any():
        return True

    def is_padded(texts: pa.Array) -> Mask:
        return matches(texts.filter(pc.starts_with(texts, "0")).unique(), r"^0\d+(\.\d+)?$")

    return any(is_padded(texts).any() for texts in text_batches(cells.text))
