"""What a run may use, and what came of it."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

from wardsum.errors import WardsumError, refuse_all

Failure = Literal["crashed", "timed-out", "over-limit"]


@dataclass(frozen=True)
class Limits:
    """`memory_bytes` is address space on top of the warmed server's and the input's.

    `threads` is how many processors the run computes on, or 0 for all of the machine's. A sealed
    run has one thread and no GPU, whatever is asked for here.
    """

    seconds: float
    memory_bytes: int
    output_bytes: int
    scratch_bytes: int = 256 * 2**20
    gpu: bool = False
    threads: int = 1

    def __post_init__(self) -> None:
        refuse_all(
            "The sandbox's limits are not valid:",
            [
                f"{name} is {value}"
                for name, value in vars(self).items()
                if not 0 <= value < math.inf
            ],
            "Give each limit a finite value of zero or more.",
        )


@dataclass(frozen=True)
class Outcome:
    """Either `output` or `failure` is set. Output and log are untrusted, and may hold records."""

    output: bytes | None
    failure: Failure | None
    log: str


class Stopped(WardsumError):  # noqa: N818
    """The run's owner had it killed. That says nothing about the code or the rows."""


class SandboxFault(WardsumError):  # noqa: N818
    """The sandbox itself failed. That says nothing about the code or the rows."""


@cache
def machine_threads() -> int:
    """The cores that this process may use, within a container's quota."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))
