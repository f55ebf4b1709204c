"""Parties that are forks of the demo's own process, and so need not import everything again."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from wardsum.demo import party
from wardsum.sandbox import Sandbox
from wardsum.sandbox.launcher import Loan

_LOAN_DESCRIPTOR = 3


class Forked:
    """It waits to be told which party it is. To the demo it is like a `subprocess.Popen`."""

    def __init__(self, loan: Loan) -> None:
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        self._status: int | None = None
        self.pid = os.fork()
        if not self.pid:
            _live([their_input, their_output, 2, loan.control], loan)
        for theirs in (their_input, their_output, loan.control):
            os.close(theirs)
        self.stdin, self.stdout = os.fdopen(our_input, "wb", 0), os.fdopen(our_output, "rb")

    def become(self, role: str, homes: Sequence[Path], log: Path, *, borrows: bool) -> None:
        self.stdin.write(json.dumps([str(log), borrows, role, *map(str, homes)]).encode() + b"\n")

    def poll(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def wait(self, timeout: float | None = None) -> int:
        start = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() > start + timeout:
                raise subprocess.TimeoutExpired("a party", timeout)
            time.sleep(0.005)
        return status

    def communicate(self, *, timeout: float | None = None) -> None:
        self.stdin.close()
        self.wait(timeout)
        self.stdout.close()

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def fork_parties(count: int, sandbox: Sandbox) -> list[Forked]:
    """Call it before this process has any key or database. If a fork is unsafe, it gives none."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return []
    import wardsum.datasite.agent.agent
    import wardsum.syftbox.datasets
    import wardsum.syftbox.jobs  # noqa: F401
    from wardsum.study.request import any_terms

    any_terms()
    gc.freeze()  # Or each fork's collector would copy every page.
    return [Forked(sandbox.lend()) for _ in range(count)]


def _live(descriptors: list[int], loan: Loan) -> NoReturn:
    status = 1
    try:
        os.setsid()  # Ctrl-C goes to the demo, which ends them in order.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
        os.closerange(len(descriptors), os.sysconf("SC_OPEN_MAX"))
        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        with os.fdopen(0, "rb", closefd=False) as told:
            line = told.readline()
        if line:
            log, borrows, role, *homes = json.loads(line)
            with Path(log).open("ab") as file:
                os.dup2(file.fileno(), 2)
            lent = loan._replace(control=_LOAN_DESCRIPTOR) if borrows else None
            party.main(role, *homes, loan=lent)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
