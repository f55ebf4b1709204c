"""A digest of each row's content, which stands in for a patient id where there is none.

It is taken from the file's cells, before any schema, so that no draft changes it. It is not
secret and not keyed: the site passes it through a keyed hash to assign shards and splits.
"""

import hashlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.readers.cells import Cells
from wardsum.data.readers.sheet import Sheet
from wardsum.data.schema import name_key
from wardsum.data.schema.identifiers import counts_rows, is_left_out_of_digests
from wardsum.data.scratch import batches, by_batch, kept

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
    return kept(total)


def cell_digests(cells: Cells) -> Digests:
    values, strays, _ = cells.numbers
    name = digest_of(name_key(cells.name).encode())
    if strays.any():
        codes, by_word = cells.words.codes, by_batch(_word_digests, cells.words.texts)

    def of_batch(rows: slice) -> Digests:
        present, own = ~np.isnan(values[rows]), strays[rows]
        with np.errstate(over="ignore"):  # float32 outlasts a spreadsheet's rounding to 15 digits
            rounded = values[rows].astype(np.float32) + np.float32(0)
        content = rounded.view(np.uint32).astype(np.uint64)
        if own.any():
            content = np.where(own, by_word[codes[rows]], content)
            present |= own & ~cells.word_is_date[codes[rows]]  # exports spell dates their own way
        mixed: Digests = pd.util.hash_array(content ^ name)
        return mixed * present

    return np.concatenate(list(map(of_batch, batches(len(cells)))))


def _word_digests(texts: pa.Array) -> Digests:
    return pd.util.hash_array(pc.utf8_lower(texts).to_numpy(zero_copy_only=False), categorize=False)
