"""The seccomp allow-lists. A call that is not listed fails with EPERM."""

import errno
import fcntl
import mmap
import os
import socket
import termios
from collections.abc import Sequence

import pyseccomp
from pyseccomp import EQ, LE, MASKED_EQ, Arg

from wardsum.sandbox import kernel

PR_SET_SECCOMP = 22
_FUTEX_WAIT_BITSET, _FUTEX_PRIVATE, _FUTEX_CLOCK_REALTIME = 9, 128, 256
_MADV_FREE = 8
_MAP_KIND = 0xF
_MAP_HUGETLB = 0x40000
_CLOCK_TAI = 11
# As pthread_create gives them: CLONE_VM, FS, FILES, SIGHAND, THREAD, SYSVSEM, SETTLS,
# PARENT_SETTID and CHILD_CLEARTID.
_PLAIN_THREAD = 0x3D0F00
_O_TMPFILE_BIT = os.O_TMPFILE & ~os.O_DIRECTORY

Rule = tuple[str, list[Arg]]


def _always(names: str) -> list[Rule]:
    return [(name, []) for name in names.split()]


def _only(name: str, argument: int, *values: int) -> list[Rule]:
    return [(name, [Arg(argument, EQ, value)]) for value in values]


def _opening(name: str, flags: int) -> list[Rule]:
    # Landlock overlooks O_PATH, and before Linux 6.2 also O_TRUNC on a file opened for reading.
    # A file made with O_TMPFILE would escape the scratch folder's measure.
    checked = os.O_ACCMODE | os.O_PATH | _O_TMPFILE_BIT
    return [
        (name, [Arg(flags, MASKED_EQ, checked | os.O_TRUNC, os.O_RDONLY)]),
        (name, [Arg(flags, MASKED_EQ, checked, os.O_WRONLY)]),
        (name, [Arg(flags, MASKED_EQ, checked, os.O_RDWR)]),
    ]


# Computing, and using the descriptors that the child was given.
SEALED: list[Rule] = [
    *_always("brk munmap mprotect getrandom exit exit_group restart_syscall sched_yield"),
    *_always("read readv pread64 write writev pwrite64 lseek close recvmsg"),
    *_always("rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack"),
    *_always("nanosleep gettimeofday time uname getcwd getuid geteuid getgid getegid"),
    # Shared memory takes a number from a system-wide inode counter, huge pages from a pool.
    ("mmap", [Arg(3, MASKED_EQ, _MAP_KIND | _MAP_HUGETLB, mmap.MAP_PRIVATE)]),
    # Other advice loads or evicts the page cache.
    *_only("madvise", 2, mmap.MADV_DONTNEED, _MADV_FREE, mmap.MADV_HUGEPAGE),
    # A shared futex on a library's page would reach every process that maps the library.
    ("futex", [Arg(1, MASKED_EQ, _FUTEX_PRIVATE, _FUTEX_PRIVATE)]),
    # Higher clock numbers read other processes' CPU time.
    *[
        (name, [Arg(0, LE, _CLOCK_TAI)])
        for name in ("clock_gettime", "clock_getres", "clock_nanosleep")
    ],
    # No locks, leases, notifications or signal ownership.
    *_only("fcntl", 1, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD_CLOEXEC),
    *_only("sched_getaffinity", 0, 0),
    ("prlimit64", [Arg(0, EQ, 0), Arg(2, EQ, 0)]),
]

# What libraries ask about their own process. No call here takes a path.
WITHOUT_FILES: list[Rule] = [
    *SEALED,
    *_always("getpid gettid getrusage times getcpu poll ppoll select pselect6"),
    ("mmap", [Arg(3, MASKED_EQ, _MAP_KIND | _MAP_HUGETLB, mmap.MAP_SHARED)]),
    *_always("mremap msync fstat dup dup2 dup3"),
    # With a flag, a thread could take descriptors of its own, which the agent would not see.
    *_only("close_range", 2, 0),
    *_only("ioctl", 1, termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX),
    # For sealing. A further filter can only take calls away.
    *_only("prctl", 0, PR_SET_SECCOMP),
]

# Files as far as Landlock allows.
WITH_FILES: list[Rule] = [
    *WITHOUT_FILES,
    *_opening("open", 1),
    *_opening("openat", 2),
    *_always("stat lstat newfstatat statx access faccessat faccessat2 readlink readlinkat"),
    *_always("getdents64 chdir fchdir umask mkdir mkdirat rmdir unlink unlinkat"),
    *_always("rename renameat renameat2 ftruncate fsync fdatasync"),
]

# Threads that share the child's memory, descriptors and confinement.
THREADS: list[Rule] = [
    *_only("clone", 0, _PLAIN_THREAD),
    *_always("set_robust_list rseq"),
    # The wait with which pthread_join sees a thread end.
    *_only("futex", 1, _FUTEX_WAIT_BITSET | _FUTEX_CLOCK_REALTIME),
]

# What NVIDIA's driver needs besides: its devices, and a Unix socket that it listens on
# but that can neither connect, accept nor send.
GPU: list[Rule] = [
    *_always("ioctl madvise sysinfo get_mempolicy sched_getaffinity"),
    *_always("eventfd2 pipe2 epoll_create1 epoll_ctl epoll_wait epoll_pwait"),
    *_always("sched_get_priority_min sched_get_priority_max futex"),
    *_only("fcntl", 1, fcntl.F_SETFL),
    *_only("socket", 0, socket.AF_UNIX),
    *_always("bind listen setsockopt"),
]

# These report success and do nothing. Landlock cannot hold them to the scratch folder, and
# refusing them would break `shutil.copy2`, with which Syft stores a dataset.
IGNORED: list[Rule] = _always("chmod fchmod fchmodat utimensat listxattr llistxattr flistxattr")


def compile_filter(allowed: Sequence[Rule], ignored: Sequence[Rule] = ()) -> bytes:
    """The BPF program for these rules, so that a child has only to load it."""
    program = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))
    program.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    # A filter cannot read clone3's flags. Told that it is absent, libc uses clone.
    absent = pyseccomp.ERRNO(errno.ENOSYS), _always("clone3")
    for action, rules in ((pyseccomp.ALLOW, allowed), (pyseccomp.ERRNO(0), ignored), absent):
        for name, conditions in rules:
            # A call that this architecture or this libseccomp lacks resolves below zero.
            number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)
            if number >= 0:
                program.add_rule(action, number, *conditions)
    with kernel.memory_file() as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
