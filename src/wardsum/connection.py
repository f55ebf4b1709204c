"""`ws.connect`: a researcher's client, together with the simulator that tries its studies."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.files import default_home
from wardsum.protocol.party import Party
from wardsum.researcher.client import Researcher
from wardsum.study.definition import Study

if TYPE_CHECKING:
    from wardsum.simulator.trial import Trial


class Connection(Researcher):
    def try_study(self, study: Study) -> "Trial":
        """Run it here on mock data, through the sites' own sandbox and gate."""
        from wardsum.simulator.trial import try_study

        return try_study(self, study)


def connect(home: Path | str | None = None) -> Connection:
    """Open a researcher's folder: `home`, else WARDSUM_HOME, else the usual one."""
    folder = home or os.environ.get("WARDSUM_HOME") or default_home("researcher")
    return Connection(Party.open(Path(folder).expanduser(), "researcher"))
