"""Where several studies stand, for the price of one listing of the board."""

from collections.abc import Iterable
from contextlib import suppress

from wardsum.protocol.board import Unreachable
from wardsum.researcher.client import Researcher
from wardsum.researcher.reporting.overview import Overview
from wardsum.researcher.running.store import Stored


def overviews(researcher: Researcher, studies: Iterable[Stored]) -> dict[str, Overview]:
    """As many as the aggregator can be asked about."""
    found = {}
    with suppress(Unreachable):
        for overview in researcher.overviews(studies):
            found[overview.id] = overview
    return found
