"""Linux's means of confining a child: limits, Landlock and seccomp."""

import ctypes
import os
import resource
import signal
import struct
import time
from pathlib import Path

from landlock import FSAccess, Ruleset

from wardsum.sandbox import libraries, memory, syscalls
from wardsum.sandbox.wire import Job

_PR_SET_PDEATHSIG = 1
_SECCOMP_MODE_FILTER = 2
_BPF_INSTRUCTION_BYTES = 8
_SIGEV_SIGNAL = 0
_TIMER_ABSTIME = 1
_MAX_OPEN_FILES = 64
_GPU_DETAILS = (
    *("/proc/self", "/proc/devices", "/proc/driver/nvidia", "/proc/sys/vm/mmap_min_addr"),
    *("/sys/bus/pci", "/sys/devices", "/sys/module/nvidia"),
)

_libc = ctypes.CDLL(None, use_errno=True)
_librt = ctypes.CDLL("librt.so.1", use_errno=True)
_prctl, _timer_create, _timer_settime = _libc.prctl, _librt.timer_create, _librt.timer_settime
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Confinement:
    """Made once in the warmed server. Each child then calls `prepare`, `apply` and maybe `seal`."""

    def __init__(self, readable: list[str]) -> None:
        libraries.prepare()
        memory.refuse_shared()
        self._folders = [path for path in readable if Path(path).is_dir()]
        self._files = [path for path in readable if Path(path).exists() and not Path(path).is_dir()]
        self._ordinary = syscalls.compile_filter(syscalls.ORDINARY, syscalls.IGNORED)
        self._with_gpu = syscalls.compile_filter(syscalls.GPU, syscalls.IGNORED)
        self._sealed = syscalls.compile_filter(syscalls.SEALED)
        self._handled = FSAccess.all()
        self._reading = FSAccess.READ_FILE | FSAccess.READ_DIR
        self._writing = FSAccess.READ_FILE | FSAccess.WRITE_FILE
        self._scratch_rights = self._handled & (
            self._reading
            | self._writing
            | FSAccess.TRUNCATE
            | FSAccess.REFER
            | FSAccess.MAKE_REG
            | FSAccess.MAKE_DIR
            | FSAccess.REMOVE_FILE
            | FSAccess.REMOVE_DIR
        )
        # Children inherit both: they go first when memory runs out, and a dump holds no memory.
        Path("/proc/self/oom_score_adj").write_text("1000")
        Path("/proc/self/coredump_filter").write_text("0")
        # The kernel ignores a limit of 0 when dumps go to a program, but honours 1.
        _limit(resource.RLIMIT_CORE, 1)
        memory.use_huge_pages()
        memory.let_go_of_files()
        self._mapped_bytes = memory.mapped_bytes()

    def prepare(self) -> None:
        """The steps that need no job, which a child takes while it waits for one."""
        _check(_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
        _limit(resource.RLIMIT_NOFILE, _MAX_OPEN_FILES)
        ctypes.set_errno(0)  # The landlock package takes any errno for a failure.
        self._ruleset = Ruleset(self._handled)
        self._ruleset.allow(*self._folders, rules=self._reading)
        self._ruleset.allow(*self._files, rules=FSAccess.READ_FILE)
        self._ruleset.allow(os.devnull, rules=self._writing)

    def apply(self, job: Job) -> None:
        _kill_at(job.deadline)
        if job.gpu:  # CUDA reserves terabytes of addresses, so no limit on them can hold.
            self._allow_gpu()
        else:
            _limit(resource.RLIMIT_AS, self._mapped_bytes + job.input_bytes + job.memory_bytes)
        _limit(resource.RLIMIT_FSIZE, job.file_bytes)
        ctypes.set_errno(0)
        self._ruleset.allow(job.scratch, rules=self._scratch_rights)
        self._ruleset.apply()
        _load(self._with_gpu if job.gpu else self._ordinary)

    def _allow_gpu(self) -> None:
        devices = [path for path in Path("/dev").glob("nvidia*") if not path.is_dir()]
        details = [path for path in map(Path, _GPU_DETAILS) if path.exists()]
        ctypes.set_errno(0)
        self._ruleset.allow(*devices, rules=self._handled & (self._writing | FSAccess.IOCTL_DEV))
        for path in details:
            self._ruleset.allow(path, rules=self._reading if path.is_dir() else FSAccess.READ_FILE)

    def seal(self) -> None:
        _load(self._sealed)


def _kill_at(deadline: float) -> None:
    """Have the kernel end this process on time, even if the agent is busy or stopped."""
    timer = ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGKILL, _SIGEV_SIGNAL).ljust(64, b"\0")
    _check(_timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)))
    expiry = struct.pack("4l", 0, 0, *divmod(int(deadline * 1e9), 10**9))
    _check(_timer_settime(timer, _TIMER_ABSTIME, expiry, None))


def _limit(kind: int, value: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _load(instructions: bytes) -> None:
    program = _Program(len(instructions) // _BPF_INSTRUCTION_BYTES, instructions)
    _check(_prctl(syscalls.PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
