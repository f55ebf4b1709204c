"""A text for each row, such as its patient's id, with no Python object for each."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.scratch import batches, gathered, kept

Texts = NDArray[np.object_] | pd.api.extensions.ExtensionArray
TEXT_BYTES = 32  # about what a short text takes, to size a batch by


def as_arrow(texts: Texts) -> pa.ChunkedArray:
    return joined([pa.array(texts).cast(pa.large_string())])


def as_pandas(texts: pa.Array | pa.ChunkedArray) -> Texts:
    wrapped: Texts = pd.array(texts, dtype=pd.StringDtype("pyarrow", np.nan), copy=False)
    return wrapped


def blank_texts(length: int) -> Texts:
    """Zeros that are never written take no memory."""
    return as_pandas(texts_from_arrays(np.zeros(length + 1, np.int64), np.zeros(0, np.uint8)))


def joined(pieces: Iterable[pa.Array | pa.ChunkedArray]) -> pa.ChunkedArray:
    """Without a copy."""
    chunks = [chunk for piece in pieces for chunk in getattr(piece, "chunks", [piece])]
    return pa.chunked_array(chunks, pa.large_string())


def kept_texts(texts: pa.Array) -> pa.Array:
    """The same texts, on disk if memory has no room for them."""
    buffers = [
        None if buffer is None else pa.py_buffer(kept(np.frombuffer(buffer, np.uint8)))
        for buffer in texts.buffers()
    ]
    return pa.Array.from_buffers(texts.type, len(texts), buffers, texts.null_count, texts.offset)


def text_batches(texts: pa.Array | pa.ChunkedArray) -> list[pa.ChunkedArray]:
    size = max(texts.nbytes // max(len(texts), 1), TEXT_BYTES)
    return [joined([texts[rows]]) for rows in batches(len(texts), size)]


def texts_by_batch(function: Callable[..., Any], *arrays: Any) -> pa.ChunkedArray:
    """`function(*arrays)`, where each text of the result depends on that row alone."""
    rows = batches(len(arrays[0]), TEXT_BYTES)
    pieces = (joined([function(*(array[part] for array in arrays))]) for part in rows)
    return joined(kept_texts(piece.combine_chunks()) for piece in pieces)


def contiguous(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Arrow can pick rows only from one chunk, and would first join them all in memory."""
    whole = joined([texts])
    if whole.num_chunks == 1:
        return whole.chunk(0)
    valid = pc.is_valid(whole).combine_chunks().buffers()[1] if whole.null_count else None
    return texts_from_arrays(*texts_to_arrays(whole), valid)


def chosen_texts(texts: Texts, chosen: NDArray[np.bool_]) -> Texts:
    return as_pandas(contiguous(texts_by_batch(pc.filter, as_arrow(texts), chosen)))


def texts_to_arrays(texts: pa.Array | pa.ChunkedArray) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where each text starts and the last one ends, and all their bytes. Null becomes ""."""
    pieces = text_batches(texts)
    sizes = [pc.sum(pc.binary_length(piece)).as_py() or 0 for piece in pieces]
    starts = np.cumsum([0, *sizes])

    def ends(piece: pa.ChunkedArray, start: int) -> NDArray[np.int64]:
        return start + np.cumsum(pc.binary_length(piece).fill_null(0).to_numpy(), dtype=np.int64)

    def content(piece: pa.ChunkedArray, size: int) -> NDArray[np.uint8]:
        whole = pa.concat_arrays([pa.array([], piece.type), *piece.fill_null("").chunks])
        return np.frombuffer(whole.buffers()[2] or b"", np.uint8, size)

    offsets = chain([np.zeros(1, np.int64)], map(ends, pieces, starts))
    return gathered(offsets, len(texts) + 1), gathered(map(content, pieces, sizes), sum(sizes))


def texts_from_arrays(
    offsets: NDArray[Any], content: NDArray[Any], valid: pa.Buffer | None = None
) -> pa.Array:
    buffers = [valid, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
