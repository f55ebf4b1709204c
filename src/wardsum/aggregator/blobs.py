"""Payloads on disk. A blob never changes once a row refers to it."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from wardsum.crypto.adder import Adder
from wardsum.files import private_folder
from wardsum.protocol.wire import PIECE_BYTES


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = private_folder(folder)

    @staticmethod
    def new_name() -> str:
        return secrets.token_hex(16)

    def create(self, name: str) -> BinaryIO:
        return os.fdopen(
            os.open(self._folder / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b"
        )

    def open(self, name: str) -> BinaryIO:
        return (self._folder / name).open("rb")

    def make_durable(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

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
