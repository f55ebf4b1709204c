"""The distinct texts of a column, without a hash table of them all, which ids would fill."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wardsum.data.rows.texts import (
    contiguous,
    joined,
    kept_texts,
    text_batches,
    texts_by_batch,
    texts_to_arrays,
)
from wardsum.data.scratch import by_batch, gathered, kept

_BYTE_HASHES = np.random.default_rng(0).integers(2**32, size=256, dtype=np.uint32)
_BATCHES_A_TABLE = 8


class Words(NamedTuple):
    codes: NDArray[np.int32]  # for each row, its place in `texts`; -1 for null
    texts: pa.Array

    def spread(self, by_word: NDArray[Any]) -> NDArray[Any]:
        """Each row's value, from each word's."""
        return by_batch(by_word.take, self.codes)

    def spelled(self, by_word: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        """Each row's text, from each word's."""
        return texts_by_batch(contiguous(by_word).take, self.codes)

    def counts(self) -> NDArray[np.intp]:
        """How many rows each word has."""
        return np.bincount(self.codes, minlength=len(self.texts))


def words_of(texts: pa.Array | pa.ChunkedArray) -> Words:
    """As `dictionary_encode` gives them: in the order in which they first appear."""
    parts = [_encoded(piece) for piece in text_batches(texts)]
    if len(parts) == 1:
        return parts[0]
    merged = _merged(joined(part.texts for part in parts))
    ends = np.cumsum([len(part.texts) for part in parts])
    renumbered = (
        np.append(codes, np.int32(-1))[part.codes]
        for part, codes in zip(parts, np.split(merged.codes, ends[:-1]), strict=True)
    )
    return Words(gathered(renumbered, len(texts)), merged.texts)


def _encoded(texts: pa.ChunkedArray) -> Words:
    encoded = texts.combine_chunks().dictionary_encode()
    return Words(kept(encoded.indices.fill_null(-1).to_numpy()), kept_texts(encoded.dictionary))


def _merged(texts: pa.ChunkedArray) -> Words:
    """Equal texts fall in one share, and each share is small enough for a hash table."""
    pieces = text_batches(texts)
    if (count := -(-len(pieces) // _BATCHES_A_TABLE)) == 1:
        return _encoded(texts)
    shares = gathered(((_hashes(p) % count).astype(np.uint16) for p in pieces), len(texts))
    origins = np.empty(len(texts), np.int32)  # where each text first appears
    is_first = np.zeros(len(texts), bool)
    for share in range(count):
        places = np.flatnonzero(chosen := shares == share)
        codes = texts.filter(chosen).combine_chunks().dictionary_encode().indices.to_numpy()
        first_places = places[np.diff(np.maximum.accumulate(codes), prepend=-1) > 0]
        origins[places], is_first[first_places] = first_places[codes], True
    numbers = np.cumsum(is_first, dtype=np.int32)
    codes = by_batch(lambda places: numbers[places] - 1, origins)
    return Words(codes, contiguous(texts_by_batch(pa.ChunkedArray.filter, texts, is_first)))


def _hashes(texts: pa.ChunkedArray) -> NDArray[np.uint32]:
    """Arrow offers none. This one only has to spread texts about evenly."""
    offsets, content = texts_to_arrays(texts)
    sums = np.zeros(len(content) + 1, np.uint32)
    np.cumsum(_BYTE_HASHES[content], dtype=np.uint32, out=sums[1:])
    return np.asarray(np.diff(sums[offsets]))
