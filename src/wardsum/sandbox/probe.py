"""Finds out whether this machine can confine code, by trying. The module is its own worker."""

import ctypes.util
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from wardsum.errors import WardsumError
from wardsum.sandbox.client import Sandbox
from wardsum.sandbox.limits import Limits

_LIMITS = Limits(seconds=30, memory_bytes=64 * 2**20, output_bytes=1024)


def confinement_problem() -> str | None:
    """Why this machine cannot confine code, or None if it can."""
    if sys.platform != "linux":
        return f"The sandbox needs Linux, and this system is {sys.platform}."
    with Sandbox(__name__) as sandbox:
        try:
            sandbox.start()
        except WardsumError as error:
            return f"{error.cause} {error.remedy}"
        try:
            with tempfile.NamedTemporaryFile() as private:
                outcome = sandbox.run({"path": os.fsencode(private.name)}, _LIMITS)
        except WardsumError as error:
            if not ctypes.util.find_library("seccomp"):
                return "libseccomp is missing: install the system's libseccomp2 or libseccomp."
            return error.cause
    if outcome.output is None:
        return f"A trial run failed ({outcome.failure}): {outcome.log.strip()}"
    return outcome.output.decode() or None


def warm_up() -> None:
    """The probe needs nothing loaded."""


def work(parts: Mapping[str, memoryview]) -> bytes:
    attempts: dict[str, Callable[[], object]] = {
        "read a private file": Path(os.fsdecode(bytes(parts["path"]))).read_bytes,
        "open a socket": socket.socket,
    }
    for deed, attempt in attempts.items():
        try:
            attempt()
        except PermissionError:
            continue
        return f"A trial run was able to {deed}.".encode()
    return b""
