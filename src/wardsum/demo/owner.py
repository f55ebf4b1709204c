"""`wardsum demo --review`: the user owns the first hospital, and gets both consoles."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wardsum.demo.consortium import Consortium
from wardsum.web.logins import FIRST_NAMES, Logins

if TYPE_CHECKING:
    from wardsum.data.table import Table

_SAMPLES = 8


class Owner:
    def __init__(self, consortium: Consortium) -> None:
        """Make it before the sites start: a site that has a login serves its console."""
        self._consortium, self._site = consortium, consortium.sites[0]
        parties = self._site.party, consortium.researcher.party
        self.passwords = {
            (name := FIRST_NAMES[party.card.role]): Logins(party.home).set_up(name)
            for party in parties
        }
        self.console = self.dashboard = ""

    def open_consoles(self) -> None:
        """The dashboard lasts as long as the consortium."""
        from wardsum.researcher.dashboard import dashboard
        from wardsum.web.server import Listening, served

        consortium, researcher = self._consortium, self._consortium.researcher
        output = consortium.processes[self._site.home].stdout
        assert output
        self.console = output.readline().decode().strip()
        consortium.require_running()
        pages = consortium.enter_context(dashboard(researcher))
        self.dashboard = consortium.enter_context(served(pages, researcher.party, Listening()))

    def invite(self, study: str) -> str:
        """Let the other owners approve, and say how to decide."""
        site = self._site
        self._consortium.approve(study, self._consortium.sites[1:])
        self._consortium.wait_for(lambda: site.inbox.find(study))
        self.open_consoles()
        home = shlex.quote(str(site.home))
        return (
            f"\n{site.review(study).text()}\n\n"
            f"You own {site.email}, and the study waits for your decision.\n"
            f"  Owner's console: {self.console}/requests/{study}\n"
            f"    Log in as owner with {self.passwords['owner']}\n"
            f"  Researcher's dashboard: {self.dashboard}/studies/{study}\n"
            f"    Log in as researcher with {self.passwords['researcher']}\n"
            "Or, in another terminal, run one of:\n"
            f"  wardsum site approve {study} --home {home}\n"
            f"  wardsum site deny {study} --reason TEXT --home {home}"
        )

    def offer_diagnosis(self, study: str, table: "Table") -> str:
        samples = write_samples(table, self._consortium.folder / "samples")
        return (
            f"\nYour hospital now has the model: {self.console}/diagnose/{study}\n"
            f"Some held-out patients to try it on are in {samples}"
        )


def write_samples(table: "Table", folder: Path) -> Path:
    from wardsum.data.public import table_to_csv

    held_out = np.arange(len(table)) if table.held_out is None else np.flatnonzero(table.held_out)
    table = table.take(held_out[:: max(1, len(held_out) // _SAMPLES)][:_SAMPLES])
    folder.mkdir()
    table_to_csv(table, folder / "patients.csv")
    if table.images is None:
        return folder / "patients.csv"
    from matplotlib.image import imsave

    for number, pixels in enumerate(table.images, 1):
        colour = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)
        imsave(folder / f"scan-{number}.png", np.ascontiguousarray(colour))
    return folder
