"""Whether this machine has room for a study, and the part of its disk that the study takes."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from wardsum.data.scratch import NoRoom
from wardsum.datasite.store.records import Records
from wardsum.study.manifest import Manifest
from wardsum.study.needs import Needs, megabytes

if TYPE_CHECKING:
    from wardsum.learning.workspace import Workspace

# What a study leaves free, so that the site can go on keeping its records.
_SPARE_BYTES = 64 << 20
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def shortfalls(records: Records, manifest: Manifest) -> list[str]:
    """The researcher reads these, so they go by the machine's whole size, which no row changes."""
    disk = shutil.disk_usage(records.scratch).total
    needs = Needs.of(manifest, records.email)
    return list(needs.beyond("the site's machine has", memory=machine_memory(), disk=disk))


def require_free_disk(records: Records, manifest: Manifest) -> None:
    """For the owner alone: how much is free depends on the datasets' true sizes."""
    folder, needed = records.scratch, Needs.of(manifest, records.email).disk
    if needed > (free := max(shutil.disk_usage(folder).free - _SPARE_BYTES, 0)):
        raise NoRoom(
            f"The study needs {megabytes(needed)} of scratch disk, and {folder} has "
            f"{free >> 20:,} MB to spare.",
            "Make room, or wait for another study to end.",
        )


def workspace(records: Records, manifest: Manifest, *, reserve: bool = True) -> "Workspace | None":
    """None for a study that is small enough to hold its rows. Raises `NoRoom`."""
    from wardsum.learning.workspace import Workspace

    if not (disk := Needs.of(manifest, records.email).disk):
        return None
    if not (reserve and hasattr(os, "posix_fallocate")):  # The demo also runs on macOS.
        return Workspace(records.scratch)
    require_free_disk(records, manifest)  # A reservation that failed would first fill the disk.
    return Workspace(records.scratch, disk)


def machine_memory() -> int:
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # Without a limit the file is absent, or says "max".
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    return total
