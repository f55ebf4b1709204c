"""The researcher's dashboard."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from wardsum.researcher.client import Researcher
from wardsum.researcher.dashboard import hospitals, studies
from wardsum.researcher.dashboard.runs import Runs
from wardsum.web.pages import Console


@contextmanager
def dashboard(researcher: Researcher) -> Iterator[Console[Runs]]:
    """Runs that it started stop with the block. Each can carry on from its checkpoint."""
    with closing(Runs(researcher)) as runs:
        actions = [*studies.pages, *hospitals.pages]
        yield Console("Researcher's dashboard", __name__, actions, lambda _: runs)
