"""Where a study has got to. With its tensors, this is the checkpoint."""

from typing import Literal

from wardsum.protocol.identity import Signed
from wardsum.record import Record


class Step(Record):
    """One finished release of the method named `kind`. An evaluation also has its figures."""

    fit: int
    kind: str
    round: int
    sites: int
    upload_bytes: int
    seconds: float
    # "finish" is the round in which the sites say that a method needs no more.
    part: Literal["sums", "finish", "result"] = "sums"
    after_round: int = 0  # of the study's main method
    figures: dict[str, float | None] = {}
    rough: tuple[str, ...] = ()  # those of them that were blurred


class Progress(Record):
    format: Literal[2] = 2
    history: tuple[Step, ...] = ()
    place: int = 0  # in the schedule, of which a method that finishes early skips a part
    attempt: int = 0
    # The current attempt's cohort. Once sites may have seen it, it must not change.
    cohort: tuple[Signed, ...] = ()
    lost: tuple[str, ...] = ()
    limits: dict[str, float] = {}
    retries: dict[str, int] = {}
    # The hash of the call whose sum was opened last.
    answers: bytes | None = None
