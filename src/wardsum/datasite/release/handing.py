"""The rows of one run, as the sandbox takes them. A file that it maps holds no other rows."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.rows import Rows
from wardsum.learning.tensors import Tensors, pack
from wardsum.learning.workspace import Stored, rows_at
from wardsum.study.code.job import MAPPED_ROWS

# The value of a field in any batch of rows, and what fills it in a row of padding.
Column = tuple[Callable[[slice], NDArray[Any]], int]
Parts = Mapping[str, bytes | Stored]


def column(rows: Rows, name: str, function: Callable[[NDArray[Any]], NDArray[Any]]) -> Column:
    values = rows.by_batch(name)
    return lambda batch: function(values[batch]), 0


def row_parts(
    rows: Rows, columns: Mapping[str, Column], beside: Tensors, *, least: int = 0, reuse: str = ""
) -> Parts:
    """Filled up to `least` rows, a public number, so that the work does not count them.

    Under the name `reuse`, a file is kept with the rows for later runs, which cannot change it.
    """
    length, read = max(len(rows), least), partial(_padded, columns, len(rows))
    if not rows.space:
        return {"rows": pack(read(slice(0, length)) | beside)}
    stored = _noted(rows, reuse, partial(rows.space.store, length, read))
    return {"rows": pack(beside), MAPPED_ROWS: stored}


def frame_part(rows: Rows, *, reuse: bool) -> Parts:
    if not rows.space:
        return {"frame": rows.frame_bytes}
    store = partial(rows.space.frame, len(rows), partial(rows_at, rows.by_batch("frame")))
    return {"frame": _noted(rows, "frame" if reuse else "", store)}


def as_files(parts: Parts) -> dict[str, bytes | IO[bytes]]:
    """They stay open for as long as `parts` is held."""
    return {name: part.file if isinstance(part, Stored) else part for name, part in parts.items()}


def _noted(rows: Rows, name: str, store: Callable[[], Stored]) -> Stored:
    if not name:
        return store()
    if not isinstance(stored := rows.notes.get(f"/{name}"), Stored):
        rows.notes[f"/{name}"] = stored = store()
    return stored


def _padded(columns: Mapping[str, Column], real: int, batch: slice) -> Tensors:
    padded, wanted = {}, batch.stop - batch.start
    for name, (read, filler) in columns.items():
        padded[name] = values = read(slice(min(batch.start, real), min(batch.stop, real)))
        if len(values) < wanted:
            padded[name] = np.full((wanted, *values.shape[1:]), filler, values.dtype)
            padded[name][: len(values)] = values
    return padded
