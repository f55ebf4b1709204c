"""`ws.launch`: a consortium on this machine, to try things in."""

import atexit
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from wardsum.datasite.agent.turns import Syncs
from wardsum.demo.consortium import RESEARCHER, Consortium
from wardsum.demo.scenario import Scenario
from wardsum.errors import WardsumError
from wardsum.notebook.markup import page, paragraph, table
from wardsum.protocol.identity import checked_email

if TYPE_CHECKING:
    from wardsum.pysyft.owner import Owner
    from wardsum.pysyft.scientist import Scientist

_MOST_SITES = 200


class Launched(Consortium):
    """A running consortium, in which everyone has joined and pinned everyone else.

    Attributes:
        sites: Each hospital, as a `ws.Site`.
        researcher: The researcher, as from `ws.connect`.
    """

    def __init__(self, sites: int | Sequence[str], researcher: str) -> None:
        folder = tempfile.TemporaryDirectory(prefix="wardsum-", ignore_cleanup_errors=True)
        super().__init__(Path(folder.name), sites, researcher=researcher)
        # Entered first, so that it is left after the folder has gone.
        self.enter_context(
            subprocess.Popen(
                [sys.executable, "-P", "-m", "wardsum.demo.sweeper", folder.name],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
        )
        self.enter_context(folder)
        atexit.register(self.close)
        self.callback(atexit.unregister, self.close)
        super().__enter__()

    def __enter__(self) -> Self:
        return self

    def login_ds(self) -> "Scientist":
        """The researcher's PySyft client."""
        from wardsum.pysyft.scientist import login_ds

        client = login_ds(self.researcher.party.home)
        self.enter_context(client.researcher)
        return client

    def login_do(self, site: int = 0, *, yes: bool = False) -> "Owner":
        """The PySyft client of the owner of `sites[site]`. `yes` is as for `ws.login_do`."""
        from wardsum.pysyft.owner import login_do

        client = login_do(self.sites[site].home, yes=yes)
        self.callback(client.site.records.database.close)
        return client

    def _repr_html_(self) -> str:
        if not self.folder.exists():
            return page(paragraph("This consortium is closed."))
        rows = [(party.card.role, party.card.email, party.home) for party in self._parties]
        url = self.researcher.party.route.url
        return page(
            table("", ["Role", "Address", "Home"], rows),
            paragraph(f"The aggregator is at {url}. close() ends it all and deletes the folders."),
        )


def launch(
    sites: int | Sequence[str] | None = None,
    *,
    data: str | None = None,
    researcher: str = RESEARCHER,
) -> Launched:
    """Start an aggregator and hospitals as real processes, in a temporary folder.

    The processes and the folder go at `close()`, at the end of a `with` block, or when this
    Python ends, however it ends.

    Args:
        sites: How many hospitals, or their addresses. By default 3, or those of `data`.
        data: A public set, such as "breast-cancer" or "heart", which they share out and publish.
        researcher: The researcher's address.
    """
    emails = [sites] if isinstance(sites, str) else sites
    if isinstance(emails, Sequence):
        emails = list(map(checked_email, emails))
        if len({*emails, checked_email(researcher)}) <= len(emails):
            raise WardsumError("Two parties have the same address.", "Give each its own.")
    count = len(emails) if isinstance(emails, Sequence) else emails
    if count is not None and not 1 <= count <= _MOST_SITES:
        raise WardsumError(f"{count} hospitals cannot be started.", f"Give 1 to {_MOST_SITES}.")
    tables = Scenario.of(None, data, count).tables() if data else []
    consortium = Launched(emails or len(tables) or 3, researcher)
    try:
        # One process and one sandbox for all, since each would take seconds to load torch.
        consortium.start("site", *(site.home for site in consortium.sites))
        if data:
            consortium.publish(data, tables)
        for syncs in (Syncs(site.records.database) for site in consortium.sites):
            consortium.wait_for(partial(syncs.is_answered, syncs.ask()))
    except BaseException:
        consortium.close()
        raise
    return consortium
