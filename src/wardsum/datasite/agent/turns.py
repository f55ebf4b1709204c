"""Who speaks for a site: its agent, or an owner's client while no agent serves."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from wardsum.datasite.store.database import Database
from wardsum.datasite.store.records import UPLOADS
from wardsum.errors import WardsumError
from wardsum.files import locked

_ASKED, _ANSWERED = "sync/asked", "sync/answered"


@contextmanager
def serving(home: Path) -> Iterator[None]:
    """Wait for any visit to end. Another agent is an error."""
    with ExitStack() as held:
        with locked(home / "visit.lock"):
            held.enter_context(_alone(home))
        # A crash leaves these. Without the lock, they could be another console's, still in use.
        shutil.rmtree(home / UPLOADS, ignore_errors=True)
        yield


@contextmanager
def visiting(home: Path) -> Iterator[bool]:
    """True if no agent serves. None then starts until the block ends."""
    with locked(home / "visit.lock"), ExitStack() as held:
        try:
            held.enter_context(_alone(home))
        except WardsumError:
            is_alone = False
        else:
            is_alone = True
        yield is_alone


class Syncs:
    """An owner takes a ticket, and the agent answers it once it has caught up with the board."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def ask(self) -> int:
        with self._database.transaction():
            self._database.set(_ASKED, str(ticket := self._number(_ASKED) + 1))
        return ticket

    def waiting(self) -> int | None:
        ticket = self._number(_ASKED)
        return None if not ticket or self.is_answered(ticket) else ticket

    def answer(self, ticket: int) -> None:
        self._database.set(_ANSWERED, str(ticket))

    def is_answered(self, ticket: int) -> bool:
        return self._number(_ANSWERED) >= ticket

    def _number(self, name: str) -> int:
        return int(self._database.setting(name) or 0)


def _alone(home: Path) -> AbstractContextManager[None]:
    busy = WardsumError(f"An agent already serves {home}.", "Stop that one first.")
    return locked(home / "serve.lock", busy)
