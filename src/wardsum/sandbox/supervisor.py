"""The agent's side of one run. Whatever a confined child says is untrusted."""

import contextlib
import json
import os
import selectors
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NoReturn

from wardsum.sandbox import kernel, scratch
from wardsum.sandbox.launcher import Child, ForkServer
from wardsum.sandbox.limits import Failure, Limits, Outcome, Stopped, machine_threads
from wardsum.sandbox.log import Log
from wardsum.sandbox.wire import MESSAGE, Job, Kind, Parts, pack

_CHECK_SECONDS = 0.025
_LOG_CHUNK_BYTES = 2**20
# Each library keeps a pool of its own, and a GPU's driver has some more.
_POOLS, _SPARE_THREADS = 6, 32
_NO_FILES = (
    "This machine has no Landlock, so code opens no file and imports only the modules that "
    "docs/sandbox.md lists."
)


class _RunFailedError(Exception):
    def __init__(self, failure: Failure, remark: str = "") -> None:
        self.failure = failure
        self.remark = remark


def supervise(
    server: ForkServer,
    parts: Parts,
    limits: Limits,
    sealed_after: Sequence[str] | None,
    stop: threading.Event,
) -> Outcome:
    raise_if_set(stop)
    deadline = time.monotonic() + limits.seconds
    pieces = pack({name: part for name, part in parts.items() if isinstance(part, bytes)})
    files = {name: part for name, part in parts.items() if not isinstance(part, bytes)}
    with contextlib.ExitStack() as cleanup:
        folder = scratch.create(server.folder)
        cleanup.callback(scratch.remove, folder)
        child = server.take_child()
        cleanup.callback(server.release, child)
        job = Job(
            scratch=str(folder),
            deadline=deadline,
            memory_bytes=limits.memory_bytes,
            file_bytes=max(limits.scratch_bytes, limits.output_bytes),
            output_bytes=limits.output_bytes,
            gpu=limits.gpu and sealed_after is None,
            threads=(limits.threads or machine_threads()) if sealed_after is None else 1,
            input_bytes=sum(map(len, pieces)),
            sealed_after=None if sealed_after is None else list(sealed_after),
            mapped={name: os.fstat(file.fileno()).st_size for name, file in files.items()},
        )
        child.channel.sendall(json.dumps(vars(job)).encode() + b"\n")
        input_file = cleanup.enter_context(
            _anonymous_file(server.confined, pieces, job.input_bytes)
        )
        output_file = cleanup.enter_context(_anonymous_file(server.confined, [], job.output_bytes))
        selector = cleanup.enter_context(selectors.DefaultSelector())
        mapped = [
            cleanup.enter_context(kernel.read_only(file)) if server.confined else file
            for file in files.values()
        ]
        run = _Run(server, child, job, limits, selector, stop)
        return run.outcome(input_file, output_file, mapped)


def raise_if_set(stop: threading.Event) -> None:
    if stop.is_set():
        raise Stopped("The run was stopped.", "Start another if it is still wanted.")


def _anonymous_file(confined: bool, pieces: list[bytes], size: int) -> IO[bytes]:
    """A file with no name. For a confined child it lies in memory and cannot change its size."""
    file = kernel.memory_file() if confined else tempfile.TemporaryFile()  # noqa: SIM115
    file.writelines(pieces)
    file.flush()
    file.truncate(size)
    if confined:
        kernel.fix_size(file)
    return file


class _Run:
    def __init__(
        self,
        server: ForkServer,
        child: Child,
        job: Job,
        limits: Limits,
        selector: selectors.BaseSelector,
        stop: threading.Event,
    ) -> None:
        self._server = server
        self._child = child
        self._job = job
        self._limits = limits
        self._selector = selector
        self._stop = stop
        self._log = Log()
        self._most_own_bytes: int | None = None
        self._next_check = time.monotonic() + _CHECK_SECONDS
        for stream in (child.channel, child.log):
            stream.setblocking(False)
            selector.register(stream, selectors.EVENT_READ)

    def outcome(
        self, input_file: IO[bytes], output_file: IO[bytes], mapped: list[IO[bytes]]
    ) -> Outcome:
        started = False
        try:
            self._expect(Kind.CONFINED)
            started = True
            self._expect(Kind.READY)
            if self._job.sealed_after is not None:
                self._server.cache_libraries(self._child.pid)
            if mapped and self._server.confined and not self._job.gpu:
                given = kernel.own_bytes(self._child.pid) + self._job.input_bytes
                self._most_own_bytes = given + self._limits.memory_bytes
            with contextlib.suppress(ConnectionError):
                descriptors = [file.fileno() for file in (input_file, output_file, *mapped)]
                socket.send_fds(self._child.channel, [b"\0"], descriptors)
            size = self._expect(Kind.DONE)
            if size > self._limits.output_bytes:
                raise _RunFailedError("over-limit", "The output is over its limit.")
            self._check_use()
        except _RunFailedError as failed:
            self._kill()
            if not self._server.alive():
                raise self._server.fault("The sandbox's server stopped during a run.") from None
            if not started and failed.failure == "crashed":
                raise self._server.fault("A run could not be set up.", self._log.text()) from None
            if failed.remark:
                self._log.note(failed.remark)
            if failed.failure == "crashed" and not self._server.files:
                self._log.note(_NO_FILES)
            return Outcome(None, failed.failure, self._log.text())
        # The child is killed first and the output is a copy, so nobody need wait for the exit.
        self._kill()
        output_file.seek(0)
        return Outcome(output_file.read(size), None, self._log.text())

    def _kill(self) -> None:
        self._server.kill(self._child)
        self._read_log()

    def _expect(self, expected: Kind) -> int:
        received = self._receive()
        if len(received) != MESSAGE.size:
            self._ended_early()
        kind, number = MESSAGE.unpack(received)
        if kind != expected:
            raise _RunFailedError("over-limit" if kind == Kind.OVER_LIMIT else "crashed")
        return int(number)

    def _ended_early(self) -> NoReturn:
        self._check_time()  # The kernel's timer may have come before ours.
        raise _RunFailedError("crashed", "The process ended without a result.")

    def _receive(self) -> bytes:
        while True:
            raise_if_set(self._stop)
            wait = min(self._job.deadline, self._next_check) - time.monotonic()
            ready = [key.fileobj for key, _ in self._selector.select(wait)]
            if self._child.log in ready and not self._read_log():
                self._selector.unregister(self._child.log)
            if self._child.channel in ready:
                try:
                    return self._child.channel.recv(MESSAGE.size)
                except ConnectionError:
                    return b""
            self._check_time()
            if time.monotonic() >= self._next_check:
                self._check_use()
                self._next_check = time.monotonic() + _CHECK_SECONDS

    def _read_log(self) -> bool:
        """Take what the child has printed, and say whether more can come."""
        try:
            chunk = self._child.log.recv(_LOG_CHUNK_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self._log.add(chunk)
        return bool(chunk)

    def _check_time(self) -> None:
        if time.monotonic() >= self._job.deadline:
            raise _RunFailedError("timed-out", f"Stopped after {self._limits.seconds:g} seconds.")

    def _check_use(self) -> None:
        if self._server.confined:
            if self._job.threads > 1 or self._job.gpu:
                self._check_threads()
            self._check_memory()
            self._check_scratch()

    def _check_threads(self) -> None:
        count, most = (
            kernel.threads_of(self._child.pid),
            _POOLS * self._job.threads + _SPARE_THREADS,
        )
        if not count:  # Other threads may go on, but /proc no longer shows the files they hold.
            self._ended_early()
        if count > most:
            raise _RunFailedError("over-limit", f"The process has over {most} threads.")

    def _check_memory(self) -> None:
        """The limit on addresses leaves room for mapped files, which the child could overwrite."""
        if self._most_own_bytes and kernel.own_bytes(self._child.pid) > self._most_own_bytes:
            most = self._limits.memory_bytes >> 20
            raise _RunFailedError("over-limit", f"The process holds over {most:,} MB of memory.")

    def _check_scratch(self) -> None:
        folder, limit = Path(self._job.scratch), self._limits.scratch_bytes
        if scratch.overfull(folder, self._child.pid, limit):
            raise _RunFailedError(
                "over-limit",
                f"The scratch folder holds over {limit} bytes or {scratch.MAX_ENTRIES} files, "
                "or files that cannot be measured.",
            )
