"""Disk space held back, so that an owner can still pause or revoke when the disk is full."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from wardsum.files import write_durably

RESERVE = "reserve"

# One step is enough to open the database and commit a decision.
_STEP_BYTES, _STEPS = 256 << 10, 16


def hold_back(home: Path) -> None:
    path, size = home / RESERVE, _STEPS * _STEP_BYTES
    is_whole = path.exists() and path.stat().st_size == size
    if not is_whole and shutil.disk_usage(home).free > 4 * size:
        write_durably(path, secrets.token_bytes(size))  # Zeros might be compressed to nothing.


def make_room(home: Path) -> None:
    """Give up one step, if that much is not free."""
    if shutil.disk_usage(home).free < _STEP_BYTES:
        with suppress(FileNotFoundError):
            os.truncate(home / RESERVE, max((home / RESERVE).stat().st_size - _STEP_BYTES, 0))
