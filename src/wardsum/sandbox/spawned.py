"""Running one's own code where there is no `fork`, as on Windows. Nothing is confined.

One process takes the runs in turn, since a new one would take seconds to load torch. It reads a
run's folder from its standard input, and answers with a line when it has written the output there.
"""

import contextlib
import importlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from wardsum.errors import WardsumError
from wardsum.sandbox import paths
from wardsum.sandbox.client import Sandbox
from wardsum.sandbox.limits import Failure, Limits, Outcome, Stopped
from wardsum.sandbox.log import Log
from wardsum.sandbox.wire import Parts, pack, unpack

_BOOTSTRAP = (
    "import sys; sys.path[:0] = [path for path in sys.argv[2:] if path not in sys.path]; "
    "from wardsum.sandbox.spawned import serve; serve(sys.argv[1])"
)
_CHECK_SECONDS = 0.05


class SpawnedSandbox(Sandbox):
    """Only the limits on time and output hold, and a run sees what earlier ones left in memory."""

    def __init__(
        self, worker: str = "wardsum.sandbox.worker", *, import_paths: Sequence[Path] = ()
    ) -> None:
        super().__init__(worker, confined=False)
        self._process = _Process(worker, import_paths)

    def start(self) -> None:
        with self._process.turn:
            self._process.start()

    @contextlib.contextmanager
    def kept_warm(self, *, sealed: bool = False) -> Iterator[None]:
        with self._process.turn:
            self._process.wait_until_warm()
        yield

    def run(
        self,
        parts: Parts,
        limits: Limits,
        *,
        sealed_after: Sequence[str] | None = None,
        series: Hashable = None,
    ) -> Outcome:
        copied = {name: _content(part) for name, part in parts.items()}
        with self._process.turn:
            return self._process.run(copied, limits, self._stop)

    def close(self) -> None:
        self._process.end()


class _Process:
    def __init__(self, worker: str, import_paths: Sequence[Path]) -> None:
        self.turn, self._worker, self._import_paths = threading.Lock(), worker, import_paths
        self._running: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._running:
            return
        self._folder = tempfile.TemporaryDirectory(
            prefix="wardsum-sandbox-", ignore_cleanup_errors=True
        )
        self._log = Path(self._folder.name, "log")
        search = map(str, [*self._import_paths, paths.PACKAGE.parent, *paths.site_packages()])
        with self._log.open("ab") as log:
            self._running = running = subprocess.Popen(
                [sys.executable, "-I", "-u", "-X", "utf8", "-c", _BOOTSTRAP, self._worker, *search],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self._answers, self._is_warm = queue.SimpleQueue[bytes](), False
        threading.Thread(target=_pass_on, args=[running, self._answers], daemon=True).start()

    def wait_until_warm(self) -> None:
        self.start()
        if not (self._is_warm or self._answers.get()):
            printed = self._printed(0)
            self.end()
            raise WardsumError(f"The sandbox could not start.\n{printed}", "Install Wardsum again.")
        self._is_warm = True

    def run(self, parts: Mapping[str, bytes], limits: Limits, stop: threading.Event) -> Outcome:
        self.wait_until_warm()
        assert self._running and self._running.stdin
        start = self._log.stat().st_size
        with tempfile.TemporaryDirectory(dir=self._folder.name, ignore_cleanup_errors=True) as run:
            Path(run, "input").write_bytes(b"".join(pack(parts)))
            self._running.stdin.write(f"{run}\n".encode())
            is_alive, failure = self._wait(limits.seconds, stop)
            written, printed = Path(run, "output"), self._printed(start)
            output = written.read_bytes() if not failure and written.exists() else None
        if not is_alive:
            self.end()
        if output is None:
            return Outcome(None, failure or "crashed", printed)
        if len(output) > limits.output_bytes:
            return Outcome(None, "over-limit", printed)
        return Outcome(output, None, printed)

    def end(self) -> None:
        running, self._running = self._running, None
        if running and running.stdin:
            running.kill()
            running.wait()
            running.stdin.close()
            self._folder.cleanup()

    def _wait(self, seconds: float, stop: threading.Event) -> tuple[bool, Failure | None]:
        """Whether the process can take another run, and how this one failed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if stop.is_set():
                self.end()
                raise Stopped("The run was stopped.", "Start another if it is still wanted.")
            with contextlib.suppress(queue.Empty):
                answered = self._answers.get(timeout=_CHECK_SECONDS)
                return (True, None) if answered else (False, "crashed")
        return False, "timed-out"

    def _printed(self, start: int) -> str:
        log = Log()
        with self._log.open("rb") as file:
            file.seek(start)
            log.add(file.read())
        return log.text()


def _content(part: bytes | IO[bytes]) -> bytes:
    if isinstance(part, bytes):
        return part
    part.seek(0)
    return part.read()


def _pass_on(running: subprocess.Popen[bytes], answers: queue.SimpleQueue[bytes]) -> None:
    """Windows cannot wait on a pipe for a limited time, so a thread does."""
    assert running.stdout
    with running.stdout:
        for line in running.stdout:
            answers.put(line)
    answers.put(b"")


def serve(worker_name: str) -> None:
    # The code gets neither pipe: it reads nothing, and all that it prints goes to the log.
    folders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    worker = importlib.import_module(worker_name)
    worker.warm_up()
    answers.write(b"warm\n")
    for line in folders:
        run = Path(line.decode().removesuffix("\n"))
        (run / "scratch").mkdir()
        try:
            with contextlib.chdir(run / "scratch"):
                parts = unpack(memoryview(bytearray((run / "input").read_bytes())))
                (run / "output").write_bytes(worker.work(parts))
        except BaseException:
            traceback.print_exc()
        answers.write(b"done\n")
