"""A run's scratch folder: making, measuring and removing it."""

import contextlib
import errno
import os
import secrets
import tempfile
from pathlib import Path

from wardsum.errors import WardsumError

MAX_ENTRIES = 2000
# What /proc answers for a process that is exiting, and so holds nothing for long.
_EXITING = (FileNotFoundError, ProcessLookupError, PermissionError)


def create_parent() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="wardsum-sandbox-")).resolve()
    except OSError as error:
        raise WardsumError(
            f"The sandbox cannot make its scratch folder: {error}",
            "Set TMPDIR to a writable folder. In a read-only container, mount a tmpfs at /tmp.",
        ) from None


def create(parent: Path) -> Path:
    # Landlock does not stop stat, so only the name keeps other runs from watching the folder.
    folder = parent / secrets.token_hex(16)
    folder.mkdir(mode=0o700)
    os.utime(folder, (0, 0))
    return folder


def untouched(folder: Path) -> bool:
    """Whether nothing was ever made in it. The child cannot set times."""
    return folder.stat().st_mtime == 0


def overfull(folder: Path, pid: int, limit: int) -> bool:
    """Whether the child holds over `limit` bytes there, or has made that impossible to tell."""
    try:
        if untouched(folder):
            return False
        sizes = _listed_sizes(folder)
        # A deleted file keeps its space while it is open or mapped.
        mapped = _deleted_but_mapped(folder, pid)
        sizes |= _open_sizes(folder, pid)
        # Only root can measure a file that is merely mapped. The second look excuses one that
        # the child let go of in the meantime.
        unmeasured = mapped - sizes.keys()
        if unmeasured and unmeasured & _deleted_but_mapped(folder, pid):
            return True
    except OSError:
        return True
    return len(sizes) > MAX_ENTRIES or sum(sizes.values()) > limit


def _listed_sizes(folder: Path) -> dict[int, int]:
    sizes: dict[int, int] = {}
    pending = [str(folder)]
    while pending:
        with contextlib.suppress(FileNotFoundError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.inode()] = entry.stat(follow_symlinks=False).st_size
                if len(sizes) > MAX_ENTRIES:
                    return sizes
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return sizes


def _open_sizes(folder: Path, pid: int) -> dict[int, int]:
    sizes = {}
    with contextlib.suppress(*_EXITING):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if link.readlink().is_relative_to(folder):
                    status = link.stat()
                    sizes[status.st_ino] = status.st_size
    return sizes


def _deleted_but_mapped(folder: Path, pid: int) -> set[int]:
    try:
        lines = Path(f"/proc/{pid}/maps").read_bytes().split(b"\n")
    except _EXITING:
        return set()
    name = folder.name.encode()
    return {int(line.split()[4]) for line in lines if line.endswith(b"(deleted)") and name in line}


def remove(folder: Path) -> None:
    """Remove a killed child's folder, however deep it is and whatever its modes.

    `shutil.rmtree` recurses, so deep nesting defeats it. Here each pass lifts folders up a level.
    """
    while folder.exists():
        try:
            folder.chmod(0o700)
            for entry in list(folder.iterdir()):
                _dissolve(entry)
            folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise


def _dissolve(entry: Path) -> None:
    if not _unlock_folder(entry):
        entry.unlink()
        return
    for inner in list(entry.iterdir()):
        _unlock_folder(inner)
        inner.rename(entry.parent / secrets.token_hex(16))
    entry.rmdir()


def _unlock_folder(entry: Path) -> bool:
    is_folder = not entry.is_symlink() and entry.is_dir()
    if is_folder:
        entry.chmod(0o700)
    return is_folder
