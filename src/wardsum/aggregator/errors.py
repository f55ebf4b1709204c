"""An error that the service sends to a party."""

from http import HTTPStatus

from wardsum.errors import WardsumError

CHECK_RELEASE = "Check that this party and the aggregator run the same release."


class ApiError(WardsumError):
    def __init__(self, status: HTTPStatus, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status


def over_quota(amount: int, unit: str) -> ApiError:
    return ApiError(
        HTTPStatus.FORBIDDEN,
        f"The aggregator keeps at most {amount:,} {unit} for one party.",
        "Cancel studies that you no longer need, or ask its operator to raise the limit.",
    )
