"""Which sandbox suits whom."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

from wardsum.errors import WardsumError
from wardsum.sandbox import Sandbox, confinement_problem, readable
from wardsum.sandbox.kernel import why_no_landlock
from wardsum.sandbox.spawned import SpawnedSandbox


def site_sandbox(home: Path) -> Sandbox:
    """For other people's code beside patients' records: confined, or not at all."""
    if problem := confinement_problem():
        raise WardsumError(
            f"This machine cannot confine submitted code. {problem}",
            "Put that right, or serve from another machine. docs/sandbox.md says what it needs.",
        )
    if readable(home):
        raise WardsumError(
            f"Submitted code could read {home}.", "Keep it outside the Python installation."
        )
    return _started(Sandbox())


def own_sandbox() -> Sandbox:
    """For the user's own code on the user's own files: confined where that costs it nothing."""
    if hasattr(os, "fork") and why_no_landlock():
        return _started(Sandbox(confined=False))
    return model_sandbox()


def model_sandbox() -> Sandbox:
    """For a saved model, which may be anyone's. It needs no files, so seccomp alone will do."""
    if not hasattr(os, "fork"):
        return _started(SpawnedSandbox())
    with ExitStack() as unless_fit:
        # It warms up during the trial, which seldom fails.
        confined = unless_fit.enter_context(Sandbox())
        if sys.platform == "linux":
            confined.start()
        if not confinement_problem():
            unless_fit.pop_all()
            return confined
    return _started(Sandbox(confined=False))


def _started(sandbox: Sandbox) -> Sandbox:
    sandbox.start()
    return sandbox
