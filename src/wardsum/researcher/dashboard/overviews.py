"""Where several studies stand, for the price of one listing of the board."""

from collections.abc import Sequence

from wardsum.protocol.board import Unreachable
from wardsum.researcher.client import Researcher
from wardsum.researcher.reporting.overview import Overview, overview
from wardsum.researcher.running.store import Stored


def overviews(researcher: Researcher, studies: Sequence[Stored]) -> tuple[list[Overview], bool]:
    """Also whether they are fresh. Without the aggregator, they are as last heard."""
    try:
        return list(researcher.overviews(studies)), True
    except Unreachable:
        return [overview(stored, missing=()) for stored in studies], False


def online(researcher: Researcher) -> dict[str, bool] | None:
    """None if the aggregator cannot be asked."""
    try:
        return researcher.board.online()
    except Unreachable:
        return None
