"""Landlock's rules for the files that a child may open."""

import ctypes
import os
import re
from pathlib import Path

from landlock import FSAccess, Ruleset

from wardsum.sandbox.wire import Job

_GPU_DEVICES = ("nvidia[0-9]*", "nvidiactl", "nvidia-uvm")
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
        devices = [path for pattern in _GPU_DEVICES for path in Path("/dev").glob(pattern)]
        details = [path for path in map(Path, _GPU_DETAILS) if path.exists()]
        details += _driver_libraries()
        _clear_errno()
        self._ruleset.allow(*devices, rules=self._handled & (_WRITING | FSAccess.IOCTL_DEV))
        # CUDA does not start unless it can name its threads.
        self._ruleset.allow("/proc/self/task", rules=self._handled & (_WRITING | FSAccess.TRUNCATE))
        for path in details:
            self._ruleset.allow(path, rules=_READING if path.is_dir() else FSAccess.READ_FILE)


def _driver_libraries() -> list[Path]:
    """CUDA loads more from beside itself, and a container may mount it anywhere."""
    mapped = re.findall(r" (/.*)/libcuda\.so", Path("/proc/self/maps").read_text())
    found = [path for folder in set(mapped) for path in Path(folder).glob("libnvidia-*.so*")]
    return [path for path in found if path.is_file()]


def _clear_errno() -> None:
    """The landlock package takes any errno for a failure."""
    ctypes.set_errno(0)
