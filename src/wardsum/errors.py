"""The error that users see."""


class WardsumError(Exception):
    """A failure with its cause and what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


def refuse_all(heading: str, problems: list[str], remedy: str) -> None:
    """Raise one error that lists every problem, if there is any."""
    if problems:
        raise WardsumError("\n  - ".join([heading, *problems]), remedy)
