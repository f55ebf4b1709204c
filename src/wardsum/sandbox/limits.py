"""What a run may use, and what came of it."""

import math
from dataclasses import dataclass
from typing import Literal

from wardsum.errors import refuse_all

Failure = Literal["crashed", "timed-out", "over-limit"]


@dataclass(frozen=True)
class Limits:
    """`memory_bytes` is address space on top of the warmed server's and the input's."""

    seconds: float
    memory_bytes: int
    output_bytes: int
    scratch_bytes: int = 256 * 2**20
    gpu: bool = False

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
