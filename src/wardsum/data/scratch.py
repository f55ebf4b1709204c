"""Arrays too large to hold: worked on in batches, and kept in mapped files that have no name.

A process holds `HELD_BYTES` of kept arrays in memory, so a small table never touches the disk.
The files are gone when their last array is, or when the process ends, however it ends.
"""

import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError

HELD_BYTES = 96 << 20
BATCH_BYTES = 2 << 20
_FILE_BYTES = 256 << 20  # Small arrays share a file, since each file takes descriptors.
_ALIGNMENT = 64

_folder: ContextVar[Path | None] = ContextVar("scratch_folder", default=None)


@contextmanager
def scratch_in(folder: Path) -> Iterator[None]:
    """Within the block, the files lie in `folder` and not in the system's temporary one."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def batches(length: int, row_bytes: int = 8) -> list[slice]:
    """At least one, so that even an empty result has a type."""
    step = max(BATCH_BYTES // max(row_bytes, 1), 1)
    return [slice(start, min(start + step, length)) for start in range(0, length or 1, step)]


def row_bytes(array: NDArray[Any]) -> int:
    return array.dtype.itemsize * math.prod(array.shape[1:])


def kept(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself, or else a read-only copy on disk."""
    if array.dtype.hasobject:  # such as a DataFrame's index
        return array
    return array if _space.hold(array) else _space.written([array], array, len(array))


def gathered(pieces: Iterable[NDArray[Any]], length: int) -> NDArray[Any]:
    """One or more pieces of one type, which have `length` rows together, as one kept array."""
    rest = iter(pieces)
    first = next(rest)
    if len(first) == length:
        return kept(first)
    if first.dtype.hasobject or _space.has_room(length * row_bytes(first)):
        return kept(np.concatenate([first, *rest]))
    like, each = np.empty_like(first[:0]), chain(iter([first]), rest)
    del first  # A piece may be a whole volume, so none is held while the next is made.
    return _space.written(each, like, length)


def by_batch(function: Callable[..., NDArray[Any]], *arrays: Any) -> NDArray[Any]:
    """`function(*arrays)`, where each row of the result depends on that row alone."""
    length = len(arrays[0])
    pieces = (function(*(array[rows] for array in arrays)) for rows in batches(length))
    return gathered(pieces, length)


def chosen_rows(array: NDArray[Any], chosen: NDArray[np.bool_]) -> NDArray[Any]:
    pieces = (array[rows][chosen[rows]] for rows in batches(len(array), row_bytes(array)))
    return gathered(pieces, int(np.count_nonzero(chosen)))


def bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class _File:
    def __init__(self, size: int) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile(dir=_folder.get(), prefix=".partial-")  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.file.truncate(size)
        self.content = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_READ)
        self.owner, self.used = (_folder.get(), os.getpid()), 0

    def fits(self, size: int) -> bool:
        """A forked process must not write where its parent will."""
        is_ours = self.owner == (_folder.get(), os.getpid())
        return is_ours and self.used + size <= len(self.content)


class _Space:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held = 0
        # Each thread fills a file of its own, for as long as any array in it is in use.
        self._filling = threading.local()

    def has_room(self, size: int) -> bool:
        return self._held + size <= HELD_BYTES

    def hold(self, array: NDArray[Any]) -> bool:
        if array.nbytes and not self.has_room(array.nbytes):
            return False
        self._count(array.nbytes)
        weakref.finalize(array, self._count, -array.nbytes)
        return True

    def _count(self, size: int) -> None:
        with self._lock:
            self._held += size

    def written(
        self, pieces: Iterable[NDArray[Any]], like: NDArray[Any], length: int
    ) -> NDArray[Any]:
        size = length * row_bytes(like)
        with needing_room(_folder.get()):
            target, start = self._reserved(size)
        end = start
        for piece in pieces:
            assert piece.dtype == like.dtype
            # Through the mapping, a full disk would end the process with a signal.
            with needing_room(_folder.get()):
                target.file.seek(end)
                end += target.file.write(bytes_of(piece))
                target.file.flush()
            del piece
        assert end == start + size
        whole = np.frombuffer(target.content, like.dtype, size // like.dtype.itemsize, start)
        weakref.finalize(whole, id, target)  # Views keep `whole`, and so its file, alive.
        return whole.reshape(length, *like.shape[1:])

    def _reserved(self, size: int) -> tuple[_File, int]:
        target = self._filling.file() if hasattr(self._filling, "file") else None
        if not (target and target.fits(size)):
            target = _File(max(size, _FILE_BYTES))
            self._filling.file = weakref.ref(target)
        start = target.used
        target.used += size + -size % _ALIGNMENT
        return target, start


class NoRoom(WardsumError):  # noqa: N818
    """A disk is full, or cannot be written. Its text is for the machine's owner."""


@contextmanager
def needing_room(folder: Path | None, size: int = 0) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoRoom(
            f"Data this large needs {f'{size >> 20:,} MB of ' if size else ''}working room on "
            f"disk, in {folder or tempfile.gettempdir()}: {error.strerror or error}.",
            "Make room there." if folder else "Make room there, or name another folder in TMPDIR.",
        ) from None


_space = _Space()
