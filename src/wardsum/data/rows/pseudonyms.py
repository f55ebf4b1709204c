"""Keyed hashes that stand for patients and rows, and mean nothing outside the site."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wardsum.data.rows.texts import TEXT_BYTES, as_arrow
from wardsum.data.scratch import batches, gathered
from wardsum.data.table import Table

Integers = NDArray[np.int64]


def _pseudonyms(names: Iterable[bytes], key: bytes) -> Integers:
    """A keyed 64-bit hash of each name."""
    keyed, digests = hashlib.blake2b(digest_size=8, key=key), bytearray()
    for name in names:
        own = keyed.copy()
        own.update(name)
        digests += own.digest()
    return np.frombuffer(digests, "<i8")


def row_pseudonyms(table: Table, key: bytes) -> Integers:
    parts = (table.row_digests[rows].astype("<u8") for rows in batches(len(table), TEXT_BYTES))
    return gathered((_pseudonyms(part.view("V8").tolist(), key) for part in parts), len(table))


def id_pseudonyms(patients: Iterable[object], key: bytes) -> Integers:
    return _pseudonyms((str(patient).encode() for patient in patients), key)


def patient_pseudonyms(table: Table, key: bytes) -> Integers:
    """From the patient's id, or else the row's content; never from its position."""
    if table.patient_ids is None:
        return row_pseudonyms(table, key)
    ids = as_arrow(table.patient_ids)

    def of_batch(rows: slice) -> Integers:
        encoded = ids[rows].combine_chunks().dictionary_encode()
        names = encoded.dictionary.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        found: Integers = _pseudonyms(names, key)[encoded.indices.to_numpy()]
        return found

    return gathered(map(of_batch, batches(len(table), TEXT_BYTES)), len(table))
