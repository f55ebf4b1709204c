"""The error that users see."""


class WardsumError(Exception):
    """What Wardsum raises when it refuses something or cannot go on. It prints as two parts.

    Example:
        >>> try:
        ...     researcher.submit(study)
        ... except ws.WardsumError as error:
        ...     print(error.remedy)

    Args:
        cause: What went wrong, with every problem if there are several. It stays as `.cause`.
        remedy: What to do about it. It stays as `.remedy`.
    """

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
