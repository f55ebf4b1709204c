"""A file's bytes, unpacked as they are read: no plain file is left on the disk."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from wardsum.errors import WardsumError
from wardsum.text import counted, visible

MAX_UNPACKED_BYTES = 4 << 30
_ANY_RATIO_BYTES = 64 << 20
_MAX_RATIO = 200  # tables shrink about tenfold


@contextmanager
def _only_member(path: Path) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not Path(member.filename).name.startswith(".")
        ]
        if len(members) != 1:
            raise zipfile.BadZipFile(f"it holds {counted(len(members), 'file')}, not one")
        with archive.open(members[0]) as file:
            yield file


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}
PACKINGS = tuple(_OPENERS)


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    opener = _OPENERS.get(path.suffix.lower())
    with opener(path) if opener else path.open("rb") as file:
        yield file


def check_packing(path: Path) -> None:
    """Read a compressed file through, keeping nothing, so that its size and checksum are known."""
    if path.suffix.lower() not in _OPENERS:
        return
    limit = min(MAX_UNPACKED_BYTES, max(_ANY_RATIO_BYTES, _MAX_RATIO * path.stat().st_size))
    try:
        with unpacked(path) as file:
            while file.read(1 << 20):
                if file.tell() > limit:
                    raise ValueError(f"it unpacks to more than {limit >> 20:,} MB")
    except (
        OSError,
        EOFError,
        ValueError,
        RuntimeError,  # a password, or an unknown method
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        raise WardsumError(
            f"Cannot unpack {visible(path.name)}: {visible(str(error))}.",
            "Unpack it yourself, and name the table in it.",
        ) from None
