"""Children that stay, stopped, for the next run of a series. A fork costs more than a short run."""

import contextlib
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from wardsum.sandbox.limits import Limits
from wardsum.sandbox.wire import Job

if TYPE_CHECKING:
    from wardsum.sandbox.launcher import Child

# A child takes further runs for this long after its first began.
STAY_SECONDS = 20
# For all that stay beside one server.
_ROOM_BYTES = 512 * 2**20


@dataclass(eq=False)
class Lodging:
    """A child, with the files and the folder that last as long as it does."""

    child: "Child"
    job: Job
    limits: Limits
    input_file: IO[bytes]
    output_file: IO[bytes]
    mapped: list[IO[bytes]]
    cleanup: contextlib.ExitStack
    leaves_at: float
    runs: int = 0
    held_bytes: int = 0


class Residents:
    """At most one child for each series. Whoever takes one must keep it again or clear it up."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, Lodging] = {}

    def take(self, series: Hashable, limits: Limits, input_bytes: int) -> Lodging | None:
        with self._lock:
            lodging = self._waiting.pop(series, None)
        if lodging is None:
            return None
        fits = lodging.limits == limits and input_bytes <= lodging.job.input_bytes
        if fits and time.monotonic() < lodging.leaves_at:
            return lodging
        lodging.cleanup.close()
        return None

    def keep(self, series: Hashable, lodging: Lodging, stop: threading.Event) -> bool:
        """Until its time is up or `stop` is set, if there is room."""
        with self._lock:
            held = sum(each.held_bytes for each in (lodging, *self._waiting.values()))
            is_over = stop.is_set() or time.monotonic() >= lodging.leaves_at
            if is_over or held > _ROOM_BYTES or series in self._waiting:
                return False
            self._waiting[series] = lodging
        if lodging.runs == 1:
            threading.Thread(target=self._end, args=(series, lodging, stop), daemon=True).start()
        return True

    def dismiss(self, series: Hashable) -> None:
        with self._lock:
            lodging = self._waiting.pop(series, None)
        if lodging:
            lodging.cleanup.close()

    def clear(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        for lodging in waiting.values():
            lodging.cleanup.close()

    def _end(self, series: Hashable, lodging: Lodging, stop: threading.Event) -> None:
        stop.wait(lodging.leaves_at - time.monotonic())
        with self._lock:
            if self._waiting.get(series) is lodging:
                del self._waiting[series]
                lodging.cleanup.close()
