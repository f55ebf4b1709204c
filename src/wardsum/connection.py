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
        """Run a study here on mock data, through the sites' own sandbox and gate.

        Args:
            study: The `ws.Study` that you mean to submit.

        Returns:
            What it would release and cost, and what its code printed. Print it to read it.
        """
        from wardsum.simulator.trial import try_study

        return try_study(self, study)


def connect(home: Path | str | None = None) -> Connection:
    """Open a researcher's folder, to find datasets and to submit and run studies.

    Example:
        >>> with ws.connect() as researcher:
        ...     result = researcher.run(researcher.submit(study))

    Args:
        home: The folder that `wardsum researcher init` made. By default it is WARDSUM_HOME, or
            else the usual one.

    Returns:
        The researcher's client. It reaches the aggregator only when it needs to.

    Raises:
        WardsumError: If the folder is not a researcher's.
    """
    folder = home or os.environ.get("WARDSUM_HOME") or default_home("researcher")
    return Connection(Party.open(Path(folder).expanduser(), "researcher"))
