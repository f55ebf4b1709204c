"""A digest of each row's content, which stands in for a patient id where there is none.

It is taken from the file's cells, before any schema, so that no draft changes it. It is not
secret and not keyed: the site passes it through a keyed hash to assign shards and splits.
"""

import hashlib

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.readers.cells import Cells
from wardsum.data.readers.sheet import Sheet
from wardsum.data.schema import name_key
from wardsum.data.schema.identifiers import counts_rows, is_left_out_of_digests

Digests = NDArray[np.uint64]


def digest_of(content: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little"))


def row_digests(sheet: Sheet) -> Digests:
    """A sum over cells, so that the order of columns and empty cells count for nothing."""
    total = np.zeros(sheet.length, dtype=np.uint64)
    if sheet.image_digests is not None:
        return sheet.image_digests  # an image stays itself when its label is corrected
    for name, cells in sheet.columns.items():
        if not is_left_out_of_digests(name) and not counts_rows(cells):
            total += cell_digests(cells)
    return total


def cell_digests(cells: Cells) -> Digests:
    values, strays, _ = cells.numbers
    present = ~np.isnan(values)
    with np.errstate(over="ignore"):  # float32 outlasts a spreadsheet's rounding to 15 digits
        content = (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)
    if strays.any():
        codes, texts = cells.words
        lowered = pc.utf8_lower(texts).to_numpy(zero_copy_only=False)
        content = np.where(strays, pd.util.hash_array(lowered, categorize=False)[codes], content)
        present |= strays & ~cells.word_is_date[codes]  # each export spells dates its own way
    mixed: Digests = pd.util.hash_array(content ^ digest_of(name_key(cells.name).encode()))
    return mixed * present
