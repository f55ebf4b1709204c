"""Linux's calls that Python lacks. conda-forge's Python, built for older systems, lacks more."""

import ctypes
import errno
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import IO

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_LANDLOCK_CREATE_RULESET, _LANDLOCK_VERSION = 444, 1
_WHY_NO_LANDLOCK = {
    errno.ENOSYS: "this kernel was built without Landlock, or a container hides it",
    errno.EOPNOTSUPP: "Landlock is off in this kernel; add it to the `lsm=` boot parameter",
}


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memory_file() -> IO[bytes]:
    return os.fdopen(check(_libc().memfd_create(b"run", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)), "w+b")


def fix_size(file: IO[bytes]) -> None:
    """Of a memory file, for good."""
    import fcntl

    fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_GROW | _F_SEAL_SHRINK)


def read_only(file: IO[bytes]) -> IO[bytes]:
    """The same file, even one with no name, through a descriptor that cannot change it."""
    return Path(f"/proc/self/fd/{file.fileno()}").open("rb")


def own_bytes(pid: int) -> int:
    """The memory that a process holds, without the pages of files on disk."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 1024 * sum(map(int, re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)))


def why_no_landlock() -> str | None:
    """None if this process can use Landlock."""
    if sys.platform != "linux":
        return "only Linux has Landlock"
    arguments = map(ctypes.c_long, (_LANDLOCK_CREATE_RULESET, 0, 0, _LANDLOCK_VERSION))
    try:
        check(_libc().syscall(*arguments))
    except OSError as error:
        refused = "a container's or a service's system call filter refuses Landlock"
        return _WHY_NO_LANDLOCK.get(error.errno or 0, refused)
    return None


def threads_of(pid: int) -> int:
    """Zero once the process's first thread has ended, even if others go on."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    state, threads = fields[0], fields[17]
    return 0 if state in (b"Z", b"X") else int(threads)
