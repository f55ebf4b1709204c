"""The sandbox as the rest of the site sees it."""

import copy
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from wardsum.errors import WardsumError
from wardsum.sandbox.kernel import why_no_landlock
from wardsum.sandbox.launcher import ForkServer, Loan
from wardsum.sandbox.limits import Limits, Outcome, SandboxFault
from wardsum.sandbox.supervisor import raise_if_set, supervise
from wardsum.sandbox.wire import Parts

IDLE_SECONDS = 60
_WORKER = "wardsum.sandbox.worker"


class Sandbox:
    """Runs the `work(parts)` of a worker module, whose `warm_up()` the server has called once.

    Threads may share one, and their runs go in parallel. `import_paths` are further folders that
    the worker may import from, and so read. With `confined=False` only the limits on time and
    output hold: use it for one's own code on one's own files. Without Landlock, confined code
    has no files at all, and `files` is false.
    """

    def __init__(
        self,
        worker: str = _WORKER,
        *,
        confined: bool = True,
        import_paths: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        self.confined = confined
        self.files = not (confined and why_no_landlock())
        folders = [Path(path).resolve() for path in import_paths]
        start = partial(ForkServer, worker, confined, self.files, folders)
        self._servers = _Servers(partial(start, gpu=False))
        self._gpu_servers = _Servers(partial(start, gpu=True))
        self._stop = threading.Event()

    @classmethod
    def borrowing(cls, loan: Loan, worker: str = _WORKER) -> Self:
        """It uses the lender's server until that ends or this one rests, and then its own."""
        sandbox = cls(worker, confined=loan.confined)
        sandbox._servers.live(loan=loan)
        return sandbox

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Begin the warm-up without waiting for it."""
        self._servers.live()

    def lend(self) -> Loan:
        """For another process of the same user. From now on the server does not rest."""
        self._servers.rests = False
        return self._servers.live().lend()

    def ready(self, *, sealed: bool = False) -> None:
        """Wait for the warm-up to end, and with `sealed` for the step that sealed runs add."""
        with self.kept_warm(sealed=sealed):
            pass

    @contextmanager
    def kept_warm(self, *, sealed: bool = False) -> Iterator[None]:
        """It is `ready`, and does not rest however long the block leaves it idle."""
        with self._servers.in_use() as server:
            server.wait_until_warm(sealed)
            yield

    def until(self, stop: threading.Event) -> Self:
        """This same sandbox, for runs that are killed and raise `Stopped` once `stop` is set."""
        stoppable = copy.copy(self)
        stoppable._stop = stop
        return stoppable

    def sleep(self, seconds: float) -> None:
        """Wait between runs. A stop ends this just as it ends a run."""
        self._stop.wait(seconds)
        raise_if_set(self._stop)

    def run(
        self,
        parts: Parts,
        limits: Limits,
        *,
        sealed_after: Sequence[str] | None = None,
        series: Hashable = None,
    ) -> Outcome:
        """Run the worker on `parts` in a fresh child. A fault of the sandbox itself raises.

        With `sealed_after` the child imports those modules, gives up files and system-wide
        counters, and only then receives `parts`. It still has a clock, so start such runs at
        times that do not depend on how long earlier ones took.

        Runs of one `series` may share a child, and so see what the earlier ones left in it. That
        takes a worker with `watch`, and confinement without sealing, files or a GPU.
        """
        if limits.gpu and not self.files:
            raise WardsumError(
                "Code cannot be confined beside a GPU on a machine without Landlock.",
                "Set `use_gpu = false` in the policy.",
            )
        servers = self._gpu_servers if limits.gpu and sealed_after is None else self._servers
        with servers.in_use() as server:
            try:
                server.wait_until_warm(sealed=sealed_after is not None)
                return supervise(server, parts, limits, sealed_after, series, self._stop)
            except (OSError, ValueError) as error:  # The latter for a socket that `close` took.
                raise server.fault(f"The sandbox failed: {error}") from error

    def end_series(self, series: Hashable) -> None:
        """Make room at once, rather than when its child's time is up."""
        if server := self._servers.current:
            server.residents.dismiss(series)

    def close(self) -> None:
        """End the server and any runs, for good."""
        self._servers.close()
        self._gpu_servers.close()


class _Servers:
    """One fork server at a time, replaced when it dies and ended when it is idle."""

    def __init__(self, start: Callable[..., ForkServer]) -> None:
        self.rests = True
        self._start = start
        self._lock = threading.Lock()
        self._server: ForkServer | None = None
        self._closed = False
        self._running = 0
        self._resting: threading.Timer | None = None

    @property
    def current(self) -> ForkServer | None:
        return self._server

    def live(self, loan: Loan | None = None) -> ForkServer:
        with self._lock:
            if self._closed:
                raise SandboxFault("The sandbox is closed.", "Make a new one.")
            if self._server is None or not self._server.alive():
                self._discard()
                self._server = self._start(loan=loan)
            return self._server

    @contextmanager
    def in_use(self) -> Iterator[ForkServer]:
        with self._lock:
            self._running += 1
        try:
            yield self.live()
        finally:
            with self._lock:
                self._running -= 1
                if self._resting:
                    self._resting.cancel()
                self._resting = threading.Timer(IDLE_SECONDS, self._rest)
                self._resting.daemon = True
                self._resting.start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._discard()
            resting = self._resting
        if resting:
            resting.cancel()
            resting.join()

    def _rest(self) -> None:
        """An idle site gives back the server's memory. The next run starts another."""
        with self._lock:
            if self.rests and not self._running and threading.current_thread() is self._resting:
                self._discard()

    def _discard(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()
