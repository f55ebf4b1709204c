"""The life of one child, from the fork to its verdict."""

import contextlib
import errno
import faulthandler
import importlib
import json
import mmap
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from wardsum.sandbox import libraries
from wardsum.sandbox.wire import Job, Kind, message, unpack

if TYPE_CHECKING:
    from wardsum.sandbox.confinement import Confinement

Parts = Mapping[str, memoryview]

_CHANNEL = 3
_MAX_DESCRIPTOR = 1024  # Above any that the server or a child opens.
# Without it, Linux refuses to map a file that is larger than the machine's memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class Worker(NamedTuple):
    work: Callable[[Parts], bytes]
    # Called before a series' first run. It gives the test of whether the child may take another.
    watch: Callable[[Parts], Callable[[], bool]] | None


def live(channel: int, log: int, worker: Worker, confinement: "Confinement | None") -> NoReturn:
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.dup2(channel, _CHANNEL)
        _close_other_files()
        agent = socket.socket(fileno=_CHANNEL)  # Held here, or an error would close it.
        _serve(agent, worker, confinement)
    except BaseException as error:
        with contextlib.suppress(BaseException):
            traceback.print_exc()
        _say(Kind.OVER_LIMIT if _exhausted(error) else Kind.CRASHED)
    finally:
        with contextlib.suppress(BaseException):
            os.read(_CHANNEL, 1)  # The agent takes its last measures, and then kills this process.
        os._exit(0)


def _serve(agent: socket.socket, worker: Worker, confinement: "Confinement | None") -> None:
    _say(Kind.STARTED, os.getpid())
    faulthandler.enable(all_threads=False)
    _reseed()
    if confinement:
        confinement.prepare()

    with agent.makefile("rb") as lines:
        job = Job(**json.loads(lines.readline()))
    os.chdir(job.scratch)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = job.scratch
    if confinement:
        confinement.apply(job)
        _close_other_files()
    _say(Kind.CONFINED)

    if job.sealed_after is not None:
        for name in job.sealed_after:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        if confinement:
            _close_other_files()
            confinement.seal()
    libraries.grant_threads(job.threads)
    _say(Kind.READY)

    _, (input_file, output_file, *files), _, _ = socket.recv_fds(agent, 1, 2 + len(job.mapped))

    def parts() -> Parts:
        mapped = zip(job.mapped, map(_mapped, files, job.mapped.values()), strict=True)
        return unpack(_mapped(input_file, job.input_bytes)) | dict(mapped)

    # A check that fails only keeps the child from staying.
    is_fit = None
    with contextlib.suppress(Exception):
        is_fit = worker.watch(parts()) if job.may_stay and worker.watch else None
    while True:
        written, stays = _write(worker.work(parts()), output_file, job), False
        with contextlib.suppress(Exception):
            stays = bool(is_fit and is_fit())
        _say(Kind.STAYING if stays else Kind.DONE, written)
        if not (stays and os.read(_CHANNEL, 1)):
            return


def _write(answer: bytes, output_file: int, job: Job) -> int:
    output = memoryview(answer).cast("B")
    if len(output) > job.output_bytes:
        raise OSError(errno.EFBIG, f"The output has {len(output)} bytes, over {job.output_bytes}")
    written = 0
    while written < len(output):
        written += os.pwrite(output_file, output[written:], written)
    return written


def _mapped(file: int, size: int) -> memoryview:
    """Copy-on-write, so that tensors can view the parts and be changed in place."""
    return memoryview(mmap.mmap(file, size, mmap.MAP_PRIVATE | _MAP_NORESERVE))


def _say(kind: Kind, number: int = 0) -> None:
    os.write(_CHANNEL, message(kind, number))


def _close_other_files() -> None:
    os.closerange(_CHANNEL + 1, _MAX_DESCRIPTOR)


def _reseed() -> None:
    """Python reseeds `random` at a fork by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(memoryview(os.urandom(16)).cast("I").tolist())
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(os.urandom(8)))


def _exhausted(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.EFBIG)
    # torch reports a failed allocation as a plain RuntimeError.
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)
