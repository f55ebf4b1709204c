"""Where several studies stand, for the price of one listing of the board."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from wardsum.protocol.board import Board, Listing, Unreachable
from wardsum.researcher.client import Overview, Researcher
from wardsum.researcher.store import Stored


class _ListedOnce(Board):
    def __init__(self, board: Board) -> None:
        vars(self).update(vars(board))  # It shares the other's connections.
        self._listed: Listing | None = None

    def listing(self, after: Listing | None = None, wait: float = 0) -> Listing:
        self._listed = self._listed or super().listing()
        return self._listed


@dataclass(frozen=True)
class _Glance(Researcher):
    shared: Board

    @cached_property
    def board(self) -> Board:
        return _ListedOnce(self.shared)


def overviews(researcher: Researcher, studies: Iterable[Stored]) -> dict[str, Overview]:
    """As many as the aggregator can be asked about."""
    glance, found = _Glance(researcher.party, researcher.board), {}
    with suppress(Unreachable):
        for stored in studies:
            found[stored.id] = glance.status(stored.id)
    return found
