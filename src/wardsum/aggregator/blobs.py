"""Payloads on disk. A blob never changes once a row refers to it."""

import os
import secrets
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from wardsum.crypto.adder import Adder
from wardsum.files import flush, private_folder
from wardsum.protocol.wire import PIECE_BYTES


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = private_folder(folder)

    @staticmethod
    def new_name() -> str:
        return secrets.token_hex(16)

    def create(self, name: str) -> BinaryIO:
        return open(self._folder / name, "x+b", opener=partial(os.open, mode=0o600))

    def open(self, name: str) -> BinaryIO:
        return (self._folder / name).open("rb")

    def make_durable(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())
        flush(self._folder)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def names(self) -> set[str]:
        return {path.name for path in self._folder.iterdir()}

    def delete(self, names: Iterable[str | None]) -> None:
        for name in filter(None, names):
            (self._folder / name).unlink(missing_ok=True)


def fold(adder: Adder, total: BinaryIO, part: BinaryIO) -> None:
    """Turn `part` into the new total, piece by piece. The old one stands until the commit."""
    step = PIECE_BYTES - PIECE_BYTES % adder.block_bytes
    part.seek(0)
    while piece := part.read(step):
        part.seek(-len(piece), os.SEEK_CUR)
        part.write(adder.add(total.read(step), piece))
