"""Bringing a site and the board into step, whether or not its agent serves."""

import time

from wardsum.datasite.agent.agent import Agent
from wardsum.datasite.agent.turns import Syncs, visiting
from wardsum.datasite.core import Datasite
from wardsum.errors import WardsumError
from wardsum.sandbox import Sandbox

_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.05


def sync(site: Datasite) -> None:
    """On return, earlier requests are filed, and earlier decisions and datasets are posted."""
    syncs, deadline = Syncs(site.records.database), time.monotonic() + _PATIENCE_SECONDS
    ticket = syncs.ask()
    while not syncs.is_answered(ticket):
        with visiting(site.home) as is_alone:
            if is_alone:
                with site.party.board() as board, Sandbox() as unused:
                    Agent(site, board, unused, lambda entry: None, lambda alert: None).visit()
                return
        if time.monotonic() > deadline:
            raise WardsumError(
                f"The agent of {site.email} has not caught up with the aggregator in a minute.",
                "Read its log, or run `wardsum site doctor`.",
            )
        time.sleep(_POLL_SECONDS)
