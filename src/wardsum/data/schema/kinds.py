"""Telling quantities from categories and codes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from wardsum.data.readers.cells import Cells, matches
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
    strays = [part.words.texts.take(part.words.codes[part.numbers.strays]) for part in parts
              if part.numbers.strays.any()]  # fmt: skip
    if not strays:
        return numbers > 0
    tally = pa.concat_arrays(strays).value_counts()
    texts, counts = tally.field("values"), tally.field("counts").to_numpy()
    if 2 * counts[matches(texts, _CODE)].sum() > counts.sum():
        return False  # diagnosis codes: 250.01 beside V57
    near = matches(texts, _NEARLY_A_NUMBER)
    distinct = sum(len(pd.unique(part.word_numbers)) for part in parts)
    # An assay that is mostly below its limit has scattered results, unlike a scale 0, 1, 2, >2.
    scattered = distinct > _FEW_GRADES and numbers < COMMON * distinct / 2
    if near.sum() + distinct > FEW_VALUES or (scattered and matches(texts, CENSORED).any()):
        return bool(numbers + counts[near].sum() >= 4 * counts[~near].sum())
    return bool(numbers >= 9 * counts.sum() and counts.max() < COMMON)


def holds_codes(name: str, parts: list[Cells]) -> bool:
    """Numbers that stand for things: by their name, a leading zero, or more digits than amounts."""
    return names_codes(name) or any(map(_is_spelled_as_codes, parts))


def _is_spelled_as_codes(cells: Cells) -> bool:
    if (np.abs(cells.numbers.values) >= INEXACT).any() and matches(cells.text, r"^\d{16,}$").any():
        return True
    padded = cells.text.filter(pc.starts_with(cells.text, "0")).unique()
    return bool(matches(padded, r"^0\d+(\.\d+)?$").any())
