"""Keyed hashes that stand for patients and rows, and mean nothing outside the site."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from wardsum.data.table import Table

Integers = NDArray[np.int64]


def _pseudonyms(names: Iterable[bytes], key: bytes) -> Integers:
    """A keyed 64-bit hash of each name."""
    digests = (hashlib.blake2b(name, digest_size=8, key=key).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<i8")


def row_pseudonyms(table: Table, key: bytes) -> Integers:
    return _pseudonyms((digest.tobytes() for digest in table.row_digests.astype("<u8")), key)


def id_pseudonyms(patients: Iterable[object], key: bytes) -> Integers:
    return _pseudonyms((str(patient).encode() for patient in patients), key)


def patient_pseudonyms(table: Table, key: bytes) -> Integers:
    """From the patient's id, or else the row's content; never from its position."""
    if table.patient_ids is None:
        return row_pseudonyms(table, key)
    return id_pseudonyms(table.patient_ids, key)
