"""The agent's hold on a fork server and on the children that it forks."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wardsum.datasite.sandbox import paths, scratch
from wardsum.datasite.sandbox.wire import MESSAGE, Kind, Settings, message
from wardsum.errors import WardsumError
from wardsum.text import visible

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
# Isolated mode ignores PYTHONPATH and the user's site-packages, so the agent names its own.
_BOOTSTRAP = (
    "import sys; sys.path[:0] = [path for path in sys.argv[1:-1] if path not in sys.path]; "
    "from wardsum.datasite.sandbox.server import main; main()"
)
_FORK_SECONDS = 60


@dataclass
class Child:
    channel: socket.socket
    log: socket.socket
    pid: int | None = None


class ForkServer:
    def __init__(self, worker: str, confined: bool, import_paths: Sequence[Path]) -> None:
        self.confined = confined
        self.folder = Path(tempfile.mkdtemp(prefix="wardsum-sandbox-")).resolve()
        self._lock = threading.RLock()
        self._warming = threading.Lock()
        self._warm = False
        self._spare: Child | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair()
        readable = [str(path) for path in (*paths.readable_roots(), *import_paths)]
        settings = Settings(worker, confined, theirs.fileno(), str(self.folder), readable)
        search = [*import_paths, paths.PACKAGE.parent, *paths.site_packages()]
        python = [sys.executable, "-I", "-u", "-X", "utf8", "-c", _BOOTSTRAP]
        with theirs:
            self._keeper = subprocess.Popen(
                [*python, *map(str, search), json.dumps(vars(settings))],
                stdin=subprocess.PIPE,
                stdout=self._errors,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env={**_ENVIRONMENT, "HOME": str(self.folder), "TMPDIR": str(self.folder)},
                cwd="/",
                start_new_session=True,  # Ctrl-C reaches the agent alone.
            )

    def wait_until_warm(self) -> None:
        with self._warming:
            if not self._warm:
                with contextlib.suppress(OSError):
                    self._warm = bool(self._control.recv(MESSAGE.size))
                if not self._warm:
                    raise self.fault("The sandbox could not start.")
                with self._lock:
                    self._spare = self._fork()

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
            child.channel.settimeout(_FORK_SECONDS)
            child.pid = MESSAGE.unpack(_receive_whole(child.channel))[1]
        except BaseException:
            self.release(child)
            raise
        return child

    def kill(self, child: Child) -> None:
        # The pid cannot have been reused: a live server reaps a child only once it is released.
        if child.pid is not None and self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)

    def release(self, child: Child) -> None:
        self.kill(child)
        child.channel.close()
        child.log.close()
        if child.pid is not None:
            with self._lock, contextlib.suppress(OSError):
                self._control.sendall(message(Kind.REAP, child.pid))

    def fault(self, cause: str, detail: str = "") -> WardsumError:
        if not detail:
            with contextlib.suppress(ValueError):  # Closed by another thread.
                detail = os.pread(self._errors.fileno(), 2**20, 0).decode(errors="replace")
        last_lines = [visible(line) for line in detail.splitlines()[-6:]]
        return WardsumError(
            "\n".join([cause, *last_lines]),
            "Try again. If it happens again, run `wardsum site doctor`.",
        )

    def close(self) -> None:
        with self._lock:
            # The shutdown comes first, so that a run cut short is not blamed on its code.
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            self._keeper.communicate()
            if self._spare:
                self.release(self._spare)
            self._spare = None
            self._control.close()
            self._errors.close()
        scratch.remove(self.folder)  # The keeper has, unless it was killed.

    def _fork(self) -> Child:
        channel, their_channel = socket.socketpair()
        log, their_log = socket.socketpair()
        # If the server is gone, whoever takes this child finds its channel closed.
        with their_channel, their_log, contextlib.suppress(OSError):
            descriptors = [their_channel.fileno(), their_log.fileno()]
            socket.send_fds(self._control, [message(Kind.FORK)], descriptors)
        return Child(channel, log)


def _receive_whole(channel: socket.socket) -> bytes:
    received = channel.recv(MESSAGE.size)
    if len(received) != MESSAGE.size:
        raise ConnectionError("The fork server made no child.")
    return received
