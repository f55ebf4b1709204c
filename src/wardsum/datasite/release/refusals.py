"""The ways in which a call goes unanswered."""

from wardsum.errors import WardsumError
from wardsum.study.messages import Failure


class Refused(WardsumError):  # noqa: N818
    """A call that the site will not answer. The researcher may read why."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "A site answers only the calls that its owner approved.")


class AlreadyPast(Refused):
    """The site has gone further than the call, so an older copy of the researcher's sent it."""


class RunFailed(Exception):  # noqa: N818
    """The category is all that the researcher is told."""

    def __init__(self, category: Failure) -> None:
        self.category = category


class Breach(Exception):  # noqa: N818
    """With noise, work on the records failed or overran where it cannot. It ends the study."""


class Unreadable(WardsumError):  # noqa: N818
    """A dataset's file is missing or damaged, which says nothing of its patients."""
