"""Landlock's rules for the files that a child may open."""

import ctypes
import os
from pathlib import Path

from landlock import FSAccess, Ruleset

from wardsum.sandbox.wire import Job

_GPU_DETAILS = (
    *("/proc/self", "/proc/devices", "/proc/driver/nvidia", "/proc/sys/vm/mmap_min_addr"),
    *("/sys/bus/pci", "/sys/devices", "/sys/module/nvidia"),
)
_READING = FSAccess.READ_FILE | FSAccess.READ_DIR
_WRITING = FSAccess.READ_FILE | FSAccess.WRITE_FILE
_SCRATCH = (
    _READING
    | _WRITING
    | FSAccess.TRUNCATE
    | FSAccess.REFER
    | FSAccess.MAKE_REG
    | FSAccess.MAKE_DIR
    | FSAccess.REMOVE_FILE
    | FSAccess.REMOVE_DIR
)


class FileRules:
    def __init__(self, readable: list[str]) -> None:
        self._folders = [path for path in readable if Path(path).is_dir()]
        self._files = [path for path in readable if Path(path).exists() and not Path(path).is_dir()]
        _clear_errno()
        self._handled = FSAccess.all()

    def prepare(self) -> None:
        _clear_errno()
        self._ruleset = Ruleset(self._handled)
        self._ruleset.allow(*self._folders, rules=_READING)
        self._ruleset.allow(*self._files, rules=FSAccess.READ_FILE)
        self._ruleset.allow(os.devnull, rules=_WRITING)

    def apply(self, job: Job) -> None:
        _clear_errno()
        if job.gpu:
            self._allow_gpu()
        self._ruleset.allow(job.scratch, rules=self._handled & _SCRATCH)
        self._ruleset.apply()

    def _allow_gpu(self) -> None:
        devices = [path for path in Path("/dev").glob("nvidia*") if not path.is_dir()]
        details = [path for path in map(Path, _GPU_DETAILS) if path.exists()]
        self._ruleset.allow(*devices, rules=self._handled & (_WRITING | FSAccess.IOCTL_DEV))
        for path in details:
            self._ruleset.allow(path, rules=_READING if path.is_dir() else FSAccess.READ_FILE)


def _clear_errno() -> None:
    """The landlock package takes any errno for a failure."""
    ctypes.set_errno(0)
