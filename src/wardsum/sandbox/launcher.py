"""The agent's hold on a fork server and on the children that it forks."""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from wardsum.sandbox import paths, scratch
from wardsum.sandbox.kernel import own_bytes
from wardsum.sandbox.limits import SandboxFault
from wardsum.sandbox.page_cache import PageCache
from wardsum.sandbox.residents import Residents
from wardsum.sandbox.wire import MESSAGE, Kind, Settings, message
from wardsum.text import visible

_ENVIRONMENT = {
    # One thread everywhere: a fork copies no others, and a child is confined before it has any.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "JOBLIB_MULTIPROCESSING": "0",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    # Otherwise each thread of a child would reserve 64 MiB of its address space.
    "MALLOC_ARENA_MAX": "1",
    # A waiting thread soon gives way. OpenMP's long spin is ruinous on a busy machine.
    "GOMP_SPINCOUNT": "1500",
}
# How an owner chooses among GPUs, and how a container finds the driver.
_FOR_GPUS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH")
# Isolated mode ignores PYTHONPATH and the user's site-packages, so the agent names its own.
_BOOTSTRAP = (
    "import sys; sys.path[:0] = [path for path in sys.argv[1:-1] if path not in sys.path]; "
    "from wardsum.sandbox.server import main; main()"
)
_FORK_SECONDS = 60
# The server's pages that a run writes to, and so has copies of.
_COPIED_BYTES = 12 * 2**20


@dataclass
class Child:
    channel: socket.socket
    log: socket.socket
    # Open until the child has them, because macOS can lose a socket that is closed in transit.
    far_ends: list[socket.socket]
    pid: int = 0  # Until the child has reported.


class Loan(NamedTuple):
    """A way for another process to ask a server for children. `control` is a descriptor."""

    control: int
    folder: str
    confined: bool


class ForkServer:
    def __init__(
        self,
        worker: str,
        confined: bool,
        files: bool,
        import_paths: Sequence[Path],
        *,
        gpu: bool,
        loan: Loan | None = None,
    ) -> None:
        """With a `loan` it starts nothing, and closing it leaves the lender's server running."""
        self.confined, self.files = confined, files
        self.folder = Path(loan.folder) if loan else scratch.create_parent()
        self.residents = Residents()
        self._lock = threading.RLock()
        self._warming = threading.Lock()
        self._pid: int | None = None
        self._page_cache = PageCache()
        self._warm_for_sealing = False
        self._spare: Child | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._keeper: subprocess.Popen[bytes] | None = None
        if loan:
            self._control = socket.socket(fileno=loan.control)
            return
        self._control, theirs = socket.socketpair()
        readable = [str(path) for path in (*paths.readable_roots(), *import_paths)]
        folder = str(self.folder)
        settings = Settings(worker, confined, files, gpu, theirs.fileno(), folder, readable)
        search = [*import_paths, paths.PACKAGE.parent, *paths.site_packages()]
        python = [sys.executable, "-I", "-u", "-X", "utf8", "-c", _BOOTSTRAP]
        with theirs:
            self._keeper = subprocess.Popen(
                [*python, *map(str, search), json.dumps(vars(settings))],
                stdin=subprocess.PIPE,
                stdout=self._errors,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env={**_environment(gpu), "HOME": folder, "TMPDIR": folder},
                cwd="/",
                start_new_session=True,  # Ctrl-C reaches the agent alone.
            )

    def lend(self) -> Loan:
        """The caller passes the loan's descriptor on, and closes it."""
        ours, theirs = socket.socketpair()
        with ours, self._lock, contextlib.suppress(OSError):  # A borrower finds out if it is gone.
            socket.send_fds(self._control, [message(Kind.LEND)], [ours.fileno()])
        return Loan(theirs.detach(), str(self.folder), self.confined)

    def wait_until_warm(self, sealed: bool) -> None:
        with self._warming:
            if self._pid is None:
                try:
                    self._pid = _receive_pid(self._control)
                except OSError:
                    raise self.fault("The sandbox could not start.") from None
                with self._lock:
                    self._spare = self._fork()
            if sealed and not self._warm_for_sealing:
                self.cache_libraries(self._pid)
                self._warm_for_sealing = True

    def cache_libraries(self, pid: int) -> None:
        if self.confined:
            self._page_cache.load_files_of(pid)

    def added_bytes(self, child: Child) -> int:
        """About how much memory the child holds beyond the server's."""
        assert self._pid
        return _COPIED_BYTES + max(own_bytes(child.pid) - own_bytes(self._pid), 0)

    def alive(self) -> bool:
        try:
            return bool(self._control.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            # A cleaner of temporary files may have taken the folder of an idle server.
            return self.folder.exists()
        except OSError:
            return False

    def take_child(self) -> Child:
        """A child that has run nothing yet. The next is forked while this one works."""
        with self._lock:
            child = self._spare or self._fork()
            self._spare = self._fork()
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(child.channel, selectors.EVENT_READ)
                selector.register(self._control, selectors.EVENT_READ)  # Only by closing.
                selector.select(_FORK_SECONDS)
            child.pid = _receive_pid(child.channel, socket.MSG_DONTWAIT)
        except BaseException:
            self.release(child)
            raise
        finally:
            for end in child.far_ends:
                end.close()
        return child

    def send_signal(self, child: Child, number: signal.Signals) -> None:
        # The pid cannot have been reused: a live server reaps a child only once it is released.
        if child.pid and self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def release(self, child: Child) -> None:
        self.send_signal(child, signal.SIGKILL)
        for end in (child.channel, child.log, *child.far_ends):
            end.close()
        if child.pid:
            with self._lock, contextlib.suppress(OSError):
                self._control.sendall(message(Kind.REAP, child.pid))

    def fault(self, cause: str, detail: str = "") -> SandboxFault:
        if not detail:
            with contextlib.suppress(ValueError):  # Closed by another thread.
                detail = os.pread(self._errors.fileno(), 2**20, 0).decode(errors="replace")
        last_lines = [visible(line) for line in detail.splitlines()[-6:]]
        return SandboxFault(
            "\n".join([cause, *last_lines]),
            "Try again. If it happens again, run `wardsum site doctor`.",
        )

    def close(self) -> None:
        with self._lock:
            # The shutdown comes first, so that a run cut short is not blamed on its code.
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            if self._keeper:
                self._keeper.communicate(b"stop")  # A fork of the agent may hold the pipe open.
            if self._spare:
                self.release(self._spare)
            self._spare = None
            self._control.close()
            self._errors.close()
        self.residents.clear()
        if self._keeper:
            scratch.remove(self.folder)  # The keeper has, unless it was killed.

    def _fork(self) -> Child:
        channel, their_channel = socket.socketpair()
        log, their_log = socket.socketpair()
        # If the server is gone, whoever takes this child finds out.
        with contextlib.suppress(OSError):
            descriptors = [their_channel.fileno(), their_log.fileno()]
            socket.send_fds(self._control, [message(Kind.FORK)], descriptors)
        return Child(channel, log, [their_channel, their_log])


def _environment(gpu: bool) -> dict[str, str]:
    names = ("GOMP_SPINCOUNT", *_FOR_GPUS) if gpu else ("GOMP_SPINCOUNT",)
    chosen = _ENVIRONMENT | {name: os.environ[name] for name in names if name in os.environ}
    if gpu:
        # The cache needs file locks, and would go with the scratch folder anyway.
        return chosen | {"CUDA_CACHE_DISABLE": "1"}
    # If torch saw a GPU while it warmed up, every child would inherit the device's memory.
    return chosen | {"CUDA_VISIBLE_DEVICES": ""}


def _receive_pid(channel: socket.socket, flags: int = 0) -> int:
    received = channel.recv(MESSAGE.size, flags)
    if len(received) != MESSAGE.size:
        raise ConnectionError("the fork server has stopped")
    return int(MESSAGE.unpack(received)[1])
