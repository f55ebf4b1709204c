"""The agent's side of one run. Whatever a confined child says is untrusted."""

import contextlib
import json
import os
import selectors
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn

from wardsum.sandbox import kernel, scratch
from wardsum.sandbox.launcher import ForkServer
from wardsum.sandbox.limits import Failure, Limits, Outcome, Stopped, machine_threads
from wardsum.sandbox.log import Log
from wardsum.sandbox.residents import STAY_SECONDS, Lodging
from wardsum.sandbox.wire import MESSAGE, Job, Kind, Parts, pack

_CHECK_SECONDS = 0.025
_LOG_CHUNK_BYTES = 2**20
# The inputs of a series differ a little in size.
_SPARE_INPUT_BYTES = 2**14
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
    series: Hashable,
    stop: threading.Event,
) -> Outcome:
    raise_if_set(stop)
    deadline = time.monotonic() + limits.seconds
    pieces = pack({name: part for name, part in parts.items() if isinstance(part, bytes)})
    files = {name: part for name, part in parts.items() if not isinstance(part, bytes)}
    size = sum(map(len, pieces))
    is_light = sealed_after is None and not (limits.gpu or files)
    may_stay = series is not None and server.confined and is_light

    def run_in(lodging: Lodging) -> Outcome:
        with contextlib.ExitStack() as leaving, selectors.DefaultSelector() as selector:
            leaving.push(lodging.cleanup)
            lodging.input_file.seek(0)
            lodging.input_file.writelines(pieces)
            lodging.input_file.flush()
            run = _Run(server, lodging, deadline, selector, stop)
            outcome = run.outcome()
            if run.stays and server.residents.keep(series, lodging, stop):
                leaving.pop_all()
            return outcome

    # A used child may have been killed as it waited, or fail for what earlier runs left in it.
    if may_stay and (used := server.residents.take(series, limits, size)):
        outcome = run_in(used)
        if not outcome.failure or time.monotonic() >= deadline:
            return outcome
    return run_in(_lodge(server, size, files, limits, sealed_after, deadline, may_stay))


def _lodge(
    server: ForkServer,
    input_bytes: int,
    files: Mapping[str, IO[bytes]],
    limits: Limits,
    sealed_after: Sequence[str] | None,
    deadline: float,
    may_stay: bool,
) -> Lodging:
    """A fresh child, which is told its job."""
    stay, spare_bytes = (STAY_SECONDS, _SPARE_INPUT_BYTES) if may_stay else (0, 0)
    with contextlib.ExitStack() as cleanup:
        folder = scratch.create(server.folder)
        cleanup.callback(scratch.remove, folder)
        child = server.take_child()
        cleanup.callback(server.release, child)
        job = Job(
            scratch=str(folder),
            deadline=deadline + stay,
            memory_bytes=limits.memory_bytes,
            file_bytes=max(limits.scratch_bytes, limits.output_bytes),
            output_bytes=limits.output_bytes,
            gpu=limits.gpu and sealed_after is None,
            threads=(limits.threads or machine_threads()) if sealed_after is None else 1,
            input_bytes=input_bytes + spare_bytes,
            sealed_after=None if sealed_after is None else list(sealed_after),
            mapped={name: os.fstat(file.fileno()).st_size for name, file in files.items()},
            may_stay=may_stay,
        )
        child.channel.sendall(json.dumps(vars(job)).encode() + b"\n")
        input_file = cleanup.enter_context(_anonymous_file(server.confined, job.input_bytes))
        output_file = cleanup.enter_context(_anonymous_file(server.confined, job.output_bytes))
        mapped = [
            cleanup.enter_context(kernel.read_only(file)) if server.confined else file
            for file in files.values()
        ]
        leaves_at = job.deadline - limits.seconds
        return Lodging(
            child, job, limits, input_file, output_file, mapped, cleanup.pop_all(), leaves_at
        )


def raise_if_set(stop: threading.Event) -> None:
    if stop.is_set():
        raise Stopped("The run was stopped.", "Start another if it is still wanted.")


def _anonymous_file(confined: bool, size: int) -> IO[bytes]:
    """A file with no name. For a confined child it lies in memory and cannot change its size."""
    file = kernel.memory_file() if confined else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    if confined:
        kernel.fix_size(file)
    return file


class _Run:
    def __init__(
        self,
        server: ForkServer,
        lodging: Lodging,
        deadline: float,
        selector: selectors.BaseSelector,
        stop: threading.Event,
    ) -> None:
        self._server = server
        self._lodging = lodging
        self._child = child = lodging.child
        self._job = lodging.job
        self._limits = lodging.limits
        self._deadline = deadline
        self._selector = selector
        self._stop = stop
        self._log = Log()
        self._most_own_bytes: int | None = None
        self.stays = False
        self._next_check = time.monotonic() + _CHECK_SECONDS
        for stream in (child.channel, child.log):
            stream.setblocking(False)
            selector.register(stream, selectors.EVENT_READ)

    def outcome(self) -> Outcome:
        lodging = self._lodging
        lodging.runs += 1
        started = lodging.runs > 1
        try:
            if started:
                self._wake()
            else:
                self._expect(Kind.CONFINED)
                started = True
                self._hand_over_files()
            kind, size = self._expect(Kind.DONE, Kind.STAYING)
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
        # The child is halted first and the output is a copy, so nobody need wait for the exit.
        self.stays = kind == Kind.STAYING and self._job.may_stay and self._pause()
        if not self.stays:
            self._kill()
        # Through a reader of its own, since a buffer might hold an earlier run's bytes.
        with open(lodging.output_file.fileno(), "rb", closefd=False) as output:
            output.seek(0)
            return Outcome(output.read(size), None, self._log.text())

    def _hand_over_files(self) -> None:
        self._expect(Kind.READY)
        if self._job.sealed_after is not None:
            self._server.cache_libraries(self._child.pid)
        lodging = self._lodging
        if lodging.mapped and self._server.confined and not self._job.gpu:
            given = kernel.own_bytes(self._child.pid) + self._job.input_bytes
            self._most_own_bytes = given + self._limits.memory_bytes
        with contextlib.suppress(ConnectionError):
            files = lodging.input_file, lodging.output_file, *lodging.mapped
            descriptors = [file.fileno() for file in files]
            socket.send_fds(self._child.channel, [b"\0"], descriptors)

    def _wake(self) -> None:
        with contextlib.suppress(ConnectionError, BlockingIOError):
            self._child.channel.send(b"\0")
        self._server.send_signal(self._child, signal.SIGCONT)

    def _pause(self) -> bool:
        """Stop the child, so that it does nothing between runs, and say whether it may stay."""
        self._server.send_signal(self._child, signal.SIGSTOP)
        self._read_log()
        files = self._job.input_bytes + 512 * os.fstat(self._lodging.output_file.fileno()).st_blocks
        self._lodging.held_bytes = self._server.added_bytes(self._child) + files
        return scratch.untouched(Path(self._job.scratch))

    def _kill(self) -> None:
        self._server.send_signal(self._child, signal.SIGKILL)
        self._read_log()

    def _expect(self, *expected: Kind) -> tuple[int, int]:
        received = self._receive()
        if len(received) != MESSAGE.size:
            self._ended_early()
        kind, number = MESSAGE.unpack(received)
        if kind not in expected:
            raise _RunFailedError("over-limit" if kind == Kind.OVER_LIMIT else "crashed")
        return kind, number

    def _ended_early(self) -> NoReturn:
        self._check_time()  # The kernel's timer may have come before ours.
        raise _RunFailedError("crashed", "The process ended without a result.")

    def _receive(self) -> bytes:
        while True:
            raise_if_set(self._stop)
            wait = min(self._deadline, self._next_check) - time.monotonic()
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
        if time.monotonic() >= self._deadline:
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
