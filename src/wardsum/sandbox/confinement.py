"""Linux's means of confining a child: limits, seccomp and, where the kernel has it, Landlock."""

import ctypes
import os
import resource
import signal
import struct
import time
from pathlib import Path

from wardsum.sandbox import kernel, memory, syscalls
from wardsum.sandbox.files import FileRules
from wardsum.sandbox.wire import Job, Settings

_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_BPF_INSTRUCTION_BYTES = 8
_SIGEV_SIGNAL = 0
_TIMER_ABSTIME = 1
_MAX_OPEN_FILES, _MAX_OPEN_FILES_WITH_GPU = 64, 1024
_STACKS_AND_BUFFERS_OF_A_THREAD = 32 * 2**20

_libc = ctypes.CDLL(None, use_errno=True)
_librt = ctypes.CDLL("librt.so.1", use_errno=True)
_prctl, _timer_create, _timer_settime = _libc.prctl, _librt.timer_create, _librt.timer_settime
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Confinement:
    """Made once in the warmed server. Each child then calls `prepare`, `apply` and maybe `seal`."""

    def __init__(self, settings: Settings) -> None:
        memory.refuse_shared()
        self._open_files = _MAX_OPEN_FILES_WITH_GPU if settings.gpu else _MAX_OPEN_FILES
        # seccomp cannot read a path. Without Landlock to judge them, no call may take one.
        self._file_rules: FileRules | None = None
        calls, ignored = syscalls.WITHOUT_FILES, []
        if settings.files:
            self._file_rules = FileRules(settings.readable)
            calls, ignored = syscalls.WITH_FILES, syscalls.IGNORED
        self._one_thread = syscalls.compile_filter(calls, ignored)
        self._with_threads = syscalls.compile_filter(calls + syscalls.THREADS, ignored)
        self._with_gpu = syscalls.compile_filter(calls + syscalls.THREADS + syscalls.GPU, ignored)
        self._sealed = syscalls.compile_filter(syscalls.SEALED)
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
        kernel.check(_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
        kernel.check(_prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        _limit(resource.RLIMIT_NOFILE, self._open_files)
        if self._file_rules:
            self._file_rules.prepare()

    def apply(self, job: Job) -> None:
        # Landlock and seccomp bind only the calling thread and those that it starts later.
        if kernel.threads_of(os.getpid()) != 1:
            raise RuntimeError("A library started a thread before the run was confined.")
        _kill_at(job.deadline)
        if not job.gpu:  # CUDA reserves terabytes of addresses, so no limit on them can hold.
            given = job.input_bytes + (job.threads - 1) * _STACKS_AND_BUFFERS_OF_A_THREAD
            given += sum(job.mapped.values())
            _limit(resource.RLIMIT_AS, self._mapped_bytes + given + job.memory_bytes)
        _limit(resource.RLIMIT_FSIZE, job.file_bytes)
        if job.threads > 1:
            os.sched_setaffinity(0, share_of(os.sched_getaffinity(0), job.threads, os.getpid()))
        if self._file_rules:
            self._file_rules.apply(job)
        if job.gpu:
            _load(self._with_gpu)
        else:
            _load(self._with_threads if job.threads > 1 else self._one_thread)

    def seal(self) -> None:
        _load(self._sealed)


def share_of(processors: set[int], count: int, turn: int) -> set[int]:
    """`count` neighbouring processors. Runs take turns, so that they seldom crowd one another."""
    ring = sorted(processors)
    return {ring[(turn * count + step) % len(ring)] for step in range(count)}


def _kill_at(deadline: float) -> None:
    """Have the kernel end this process on time, even if the agent is busy or stopped."""
    timer = ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGKILL, _SIGEV_SIGNAL).ljust(64, b"\0")
    kernel.check(_timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)))
    expiry = struct.pack("4l", 0, 0, *divmod(int(deadline * 1e9), 10**9))
    kernel.check(_timer_settime(timer, _TIMER_ABSTIME, expiry, None))


def _limit(kind: int, value: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _load(instructions: bytes) -> None:
    program = _Program(len(instructions) // _BPF_INSTRUCTION_BYTES, instructions)
    address = ctypes.addressof(program)
    try:
        kernel.check(_prctl(syscalls.PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, address, 0, 0))
    except OSError as error:
        raise RuntimeError(f"The kernel refuses seccomp filters: {error}") from None
