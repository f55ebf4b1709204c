"""`ws.connect`: a researcher's client, together with the simulator that tries its studies."""

from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.files import chosen_home
from wardsum.protocol.party import Party
from wardsum.researcher.client import Researcher
from wardsum.study.definition import Study

if TYPE_CHECKING:
    from wardsum.simulator.scripts import ScriptTrial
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

    def try_script(
        self,
        script: Path | str,
        dataset: str | None = None,
        *,
        entrypoint: str | None = None,
        site: str | None = None,
    ) -> "ScriptTrial":
        """Run a script or a folder here, on one site's mock data, and return what it wrote.

        Args:
            script: A Python file or a folder.
            dataset: The one that it reads. By default, the one that the code names.
            entrypoint: Where a folder starts. By default main.py, or its only Python file.
            site: The address of the site whose mock it gets. By default, the first that offers it.
        """
        from wardsum.simulator.scripts import try_script

        sites = [site] if site else None
        request = self.plan_script(script, dataset, entrypoint=entrypoint, sites=sites)
        site, offer = next(iter(self.offers(request.terms.dataset, sites).items()))
        return try_script(request, site, offer)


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
    return Connection(Party.open(chosen_home(home, "researcher"), "researcher"))
