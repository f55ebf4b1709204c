"""Studies that were started from the dashboard, each in a thread."""

import logging
import threading

from wardsum.errors import WardsumError
from wardsum.researcher.client import Researcher
from wardsum.researcher.running.progress import Progress
from wardsum.researcher.running.watching import Watcher

log = logging.getLogger("wardsum.dashboard")


class _Stopped(BaseException):
    """Like Ctrl-C, it is no failure of the run."""


class Run(Watcher):
    def __init__(self, researcher: Researcher, study: str) -> None:
        self.waits_for, self.stopping = "", False
        self.thread = threading.Thread(target=self._run, args=[researcher, study], daemon=True)

    def progress(self, progress: Progress, total: int) -> None:
        self.waiting("")

    def waiting(self, why: str) -> None:
        if self.stopping:
            raise _Stopped
        self.waits_for = why

    def _run(self, researcher: Researcher, study: str) -> None:
        try:
            researcher.run(study, watcher=self)
        except (_Stopped, WardsumError):
            pass  # The study's folder keeps any failure, and its page shows it.
        except Exception:
            log.exception("The run of %s failed", study)


class Runs:
    def __init__(self, researcher: Researcher) -> None:
        self.researcher = researcher
        self._runs: dict[str, Run] = {}
        self._starting = threading.Lock()

    def latest(self, study: str) -> Run | None:
        return self._runs.get(study)

    def start(self, study: str) -> None:
        with self._starting:
            if not ((run := self.latest(study)) and run.thread.is_alive()):
                self._runs[study] = run = Run(self.researcher, study)
                run.thread.start()

    def stop(self, study: str) -> None:
        if run := self.latest(study):
            run.stopping = True

    def close(self) -> None:
        for study in list(self._runs):
            self.stop(study)
