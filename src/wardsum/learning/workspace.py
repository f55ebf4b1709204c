"""Where one study's rows lie at a site when they are too many to hold.

Public sizes alone decide whether a study has a workspace and how much disk it takes, so neither
its speed nor a full disk tells of a patient. Its files have no names: no other process can open
them, and they are gone when the last array that views them is, or when the process ends.
"""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.rows.array_files import header_of, viewed_arrays
from wardsum.data.rows.frames import LAYOUT, frame_from_arrays, frame_to_arrays, layout_of
from wardsum.data.scratch import bytes_of, needing_room, row_bytes
from wardsum.learning.tensors import Integers, Tensors

Places = slice | Integers

_BATCH_BYTES, _BATCH_ROWS = 16 << 20, 1 << 16
_HELD_BYTES = 1 << 20  # An array below this is not worth a file and its descriptor.


def row_batches(length: int, width: int) -> Iterator[slice]:
    """Of rows that take `width` bytes each."""
    step = min(max(_BATCH_BYTES // max(width, 1), 1), _BATCH_ROWS)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


@dataclass(frozen=True)
class Stored:
    """A safetensors file, and read-only views of it."""

    file: IO[bytes]
    arrays: Tensors


class Workspace:
    """It takes `reserved` bytes of the disk at once, and the same however many of them it uses."""

    def __init__(self, folder: Path | None = None, reserved: int = 0) -> None:
        self._folder, self._unused, self._lock = folder, reserved, threading.RLock()
        self._spare: IO[bytes] | None = None
        if reserved:
            with needing_room(folder, reserved):
                self._spare = self._new_file()
                weakref.finalize(self, self._spare.close)
                self._set_aside(0)

    def store(
        self,
        length: int,
        read: Callable[[slice], Tensors],
        fixed: Tensors | None = None,
        work: int = 0,
    ) -> Stored:
        """The arrays of which `read` gives any batch of rows, and `fixed` ones beside them.

        `work` is the bytes that `read` needs for each row, if that is more than it gives.
        """
        empty, fixed = read(slice(0, 0)), fixed or {}
        shapes = {
            name: np.broadcast_to(np.zeros((), like.dtype), (length, *like.shape[1:]))
            for name, like in empty.items()
        }
        header, starts = header_of(shapes | fixed)
        width = sum(map(row_bytes, empty.values()))
        size = len(header) + length * width + sum(array.nbytes for array in fixed.values())
        with needing_room(self._folder):
            file = self._new_file()
            self._set_aside(-size)
            try:
                # Through a mapping, a full disk would end the process with a signal.
                file.write(header)
                for name, array in fixed.items():
                    file.seek(starts[name])
                    file.write(bytes_of(array))
                for rows in row_batches(length, max(width, work)):
                    for name, piece in read(rows).items():
                        like = empty[name]
                        assert piece.dtype == like.dtype
                        assert piece.shape == (rows.stop - rows.start, *like.shape[1:])
                        file.seek(starts[name] + rows.start * row_bytes(like))
                        file.write(bytes_of(piece))
                file.flush()
                content = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            except BaseException:
                self._free(file, size)
                raise
        weakref.finalize(content, self._free, file, size).atexit = False
        return Stored(file, viewed_arrays(content))

    def array(
        self, length: int, read: Callable[[slice], NDArray[Any]], work: int = 0
    ) -> NDArray[Any]:
        empty = read(slice(0, 0))
        if length * row_bytes(empty) < _HELD_BYTES:
            return np.concatenate([empty, *map(read, row_batches(length, work))])
        return self.store(length, lambda rows: {"": read(rows)}, work=work).arrays[""]

    def keep(self, array: NDArray[Any]) -> NDArray[Any]:
        return self.array(len(array), array.__getitem__)

    def frame(self, length: int, read: Callable[[slice], pd.DataFrame]) -> Stored:
        """As `frame_to_bytes` lays it out."""

        def columns(rows: slice) -> Tensors:
            return {k: v for k, v in frame_to_arrays(read(rows)).items() if k != LAYOUT}

        return self.store(length, columns, {LAYOUT: layout_of(read(slice(0, 0)), length)})

    def _new_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._folder, prefix=".partial-")

    def _free(self, file: IO[bytes], size: int) -> None:
        with suppress(OSError):
            file.close()
        with suppress(OSError):  # The next change tries again.
            self._set_aside(size)

    def _set_aside(self, more: int) -> None:
        """An empty file holds the part of the reservation that is not in use."""
        with self._lock:
            self._unused += more
            if not self._spare or self._spare.closed:
                return
            held, wanted = os.fstat(self._spare.fileno()).st_size, max(self._unused, 0)
            if wanted > held:
                os.posix_fallocate(self._spare.fileno(), held, wanted - held)
            else:
                self._spare.truncate(wanted)


class Deferred:
    """A value for each row, as an array or a frame. Rows are worked out only as they are needed.

    With `once`, all are worked out and stored when the first is needed.
    """

    def __init__(
        self,
        space: Workspace,
        length: int,
        read: Callable[[Places], Any],
        *,
        once: bool = False,
        work: int = 0,
    ) -> None:
        self._space, self._length, self._read, self._once = space, length, read, once
        self._work = work

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, places: Places) -> Any:
        if self._once or "whole" in vars(self):
            return rows_at(self.whole, places)
        return self._read(places)

    @cached_property
    def whole(self) -> Any:
        if isinstance(self._read(slice(0, 0)), pd.DataFrame):
            return frame_from_arrays(self._space.frame(self._length, self._read).arrays)
        return self._space.array(self._length, self._read, self._work)


def rows_at(values: Any, places: Places) -> Any:
    """Of an array, a frame or a `Deferred`."""
    if isinstance(values, pd.DataFrame):
        return values.iloc[places].reset_index(drop=True)
    return values[places]
