"""Finds out what code without files cannot import, by trying. The module is its own worker."""

import contextlib
import json
from collections.abc import Mapping
from functools import lru_cache

from wardsum.sandbox.client import Sandbox
from wardsum.sandbox.limits import Limits, SandboxFault

_LIMITS = Limits(seconds=60, memory_bytes=2**30, output_bytes=2**24)


@lru_cache(maxsize=100)
def missing(names: tuple[str, ...]) -> tuple[str, ...]:
    """Of these modules and members of modules, those that confined code would not find here."""
    with Sandbox(__name__) as sandbox:
        outcome = sandbox.run({"names": json.dumps(names).encode()}, _LIMITS)
    if outcome.output is None:
        raise SandboxFault(f"A trial of the imports {outcome.failure}.", "Submit it again.")
    return tuple(json.loads(outcome.output))


def warm_up() -> None:
    from wardsum.sandbox import worker

    worker.warm_up()


def work(parts: Mapping[str, memoryview]) -> bytes:
    absent = [name for name in json.loads(bytes(parts["names"])) if not _is_found(name)]
    return json.dumps([name for name in absent if name.rpartition(".")[0] not in absent]).encode()


def _is_found(name: str) -> bool:
    package, _, last = name.removesuffix(".*").rpartition(".")
    with contextlib.suppress(ImportError):
        return bool(__import__(name.removesuffix(".*")))
    with contextlib.suppress(ImportError):
        return bool(package) and hasattr(__import__(package, fromlist=[last]), last)
    return False
