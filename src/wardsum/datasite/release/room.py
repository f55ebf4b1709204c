"""Whether this machine has room for a study, and the part of its disk that the study takes."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from wardsum.data.scratch import NoRoom
from wardsum.datasite.store.records import Records
from wardsum.learning.workspace import Workspace
from wardsum.study.manifest import Manifest
from wardsum.study.needs import Needs, megabytes

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def scratch_folder(records: Records) -> Path:
    return records.scratch


def shortfalls(records: Records, manifest: Manifest) -> list[str]:
    """The researcher reads these, so they go by the machine's whole size, which no row changes."""
    disk = shutil.disk_usage(scratch_folder(records)).total
    needs = Needs.of(manifest, records.email)
    return list(needs.beyond("the site's machine has", memory=machine_memory(), disk=disk))


def require_free_disk(records: Records, manifest: Manifest) -> None:
    """For the owner alone: how much is free depends on the datasets' true sizes."""
    folder, needed = scratch_folder(records), Needs.of(manifest, records.email).disk
    if needed > (free := shutil.disk_usage(folder).free):
        raise NoRoom(
            f"The study needs {megabytes(needed)} of scratch disk, and {folder} has "
            f"{free >> 20:,} MB free.",
            "Make room, or wait for another study to end, and approve it then.",
        )


def workspace(records: Records, manifest: Manifest, *, reserve: bool = True) -> Workspace | None:
    """None for a study that is small enough to hold its rows. Raises `NoRoom`."""
    disk = Needs.of(manifest, records.email).disk
    return Workspace(scratch_folder(records), disk * reserve) if disk else None


def machine_memory() -> int:
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # Without a limit the file is absent, or says "max".
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    return total
