"""One submitted request's folder: its terms, keys, checkpoint and the sites' latest words."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from wardsum.errors import WardsumError
from wardsum.files import locked, private_folder, write_durably
from wardsum.learning.tensors import frame, unframe, unpack
from wardsum.protocol.identity import Signed
from wardsum.protocol.wire import Problem
from wardsum.record import Record, explained
from wardsum.researcher.planning.keys import Keys
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.progress import Progress
from wardsum.researcher.running.upgrade import OutdatedCheckpoint, converted_progress
from wardsum.study.messages import Status
from wardsum.study.request import Request


class Standing(Record):
    format: Literal[1] = 1
    outcome: Literal["done", "cancelled"] | None = None
    # Whether the sites have been sent the outcome, and whether all have answered it.
    announced: bool = False
    tidied: bool = False
    sites: dict[str, Status] = {}
    # When each site's latest answer or change of status was seen here, to the minute.
    heard: dict[str, datetime] = {}
    # Until the aggregator is known to have the request.
    unsent: bool = False
    # What ended the latest run, unless it finished or a person stopped it.
    failure: Problem | None = None
    successor: str | None = None


class Stored:
    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, folder.name

    @classmethod
    def create(
        cls, home: Path, request: Request, keys: Keys | None = None, start: Checkpoint | None = None
    ) -> Self:
        stored = cls(private_folder(home / "studies" / request.id))
        if keys and start:
            write_durably(stored.folder / "keys.json", keys.to_bytes())
            stored.keep(start)
        stored.note(unsent=True)
        write_durably(stored.folder / "request.json", request.signed.to_bytes())
        return stored

    @classmethod
    def all(cls, home: Path) -> list[Self]:
        """The latest first."""
        requests = sorted(home.glob("studies/*/request.json"), key=lambda p: -p.stat().st_mtime_ns)
        return [cls(path.parent) for path in requests]

    @classmethod
    def find(cls, home: Path, study: str) -> Self:
        """By its id, or enough of its start."""
        valid = re.fullmatch(r"[0-9a-f]{4,16}", study)
        found = list(home.glob(f"studies/{study}*/request.json")) if valid else []
        if len(found) != 1:
            raise WardsumError(
                f"There is no single study {study!r}.", "`wardsum researcher list` gives the ids."
            )
        return cls(found[0].parent)

    @cached_property
    def request(self) -> Request:
        with self._reading():
            return Request.read(Signed.model_validate_json(self._read("request.json")))

    @property
    def submitted(self) -> datetime:
        return datetime.fromtimestamp((self.folder / "request.json").stat().st_mtime, UTC)

    def keys(self) -> Keys:
        with self._reading():
            return Keys.model_validate_json(self._read("keys.json"))

    def progress(self) -> Progress:
        with self._reading(), (self.folder / "checkpoint").open("rb") as file:
            read = converted_progress if self.request.is_outdated else Progress.model_validate_json
            return read(file.readline())

    def checkpoint(self) -> Checkpoint:
        request = self.request.study
        header, tensors = unframe(self._read("checkpoint"))
        with self._reading():
            if first := request.first_format:
                return OutdatedCheckpoint.read(request, first, header, unpack(tensors))
            return Checkpoint(request, Progress.model_validate_json(header), unpack(tensors))

    def keep(self, checkpoint: Checkpoint) -> None:
        write_durably(self.folder / "checkpoint", frame(checkpoint.progress, checkpoint.tensors))

    def standing(self) -> Standing:
        if not (self.folder / "standing.json").exists():
            return Standing()
        with self._reading():
            return Standing.model_validate_json(self._read("standing.json"))

    def note(
        self,
        sites: dict[str, Status] | None = None,
        heard: dict[str, datetime] | None = None,
        **changes: object,
    ) -> Standing:
        with locked(self.folder / "standing.lock"):
            before = self.standing()
            merged = {"sites": before.sites | (sites or {}), "heard": before.heard | (heard or {})}
            after = before.model_copy(update=changes | merged)
            if after != before:
                write_durably(self.folder / "standing.json", after.to_bytes())
        if after.outcome:
            (self.folder / "keys.json").unlink(missing_ok=True)
        return after

    @contextmanager
    def running(self) -> Iterator[None]:
        """The one run at a time. Its failure is kept for whoever asks later."""
        busy = WardsumError(f"{self.id} is already being run.", "`status` shows how far it is.")
        # `is_running` tries only the second lock, so that it never turns a run away.
        with locked(self.folder / "run.lock", busy), locked(self.folder / "running.lock"):
            self.note(failure=None)
            try:
                yield
            except Exception as error:
                with suppress(OSError):
                    self.note(failure=_problem(error))
                raise

    def is_running(self) -> bool:
        """In any process. A lock tells, since a run that is killed can note nothing."""
        busy = WardsumError("It is running.", "Wait.")
        try:
            with (
                locked(self.folder / "standing.lock"),
                locked(self.folder / "running.lock", busy),
            ):
                return False
        except WardsumError:
            return True

    def _read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def _reading(self) -> AbstractContextManager[None]:
        return explained(f"The study in {self.folder}", "Restore the folder from a backup.")


def _problem(error: Exception) -> Problem:
    if isinstance(error, WardsumError):
        return Problem(cause=error.cause, remedy=error.remedy)
    return Problem(cause=f"The run failed: {error!r}", remedy="Remove the cause, and run it again.")
