"""Every failure of a request, as a cause and a remedy."""

import logging
from http import HTTPStatus

from pydantic import ValidationError
from sqlalchemy.exc import DBAPIError
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from wardsum.aggregator.errors import CHECK_RELEASE, ApiError
from wardsum.protocol import wire
from wardsum.protocol.identity import Forged

log = logging.getLogger("wardsum.aggregator")


def answer_to(error: Exception) -> Response:
    refusal = _as_api_error(error)
    problem = wire.Problem(cause=refusal.cause[:1000], remedy=refusal.remedy)
    # After other refusals the body is read and dropped, so that the sender gets to see the answer.
    abusive = (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.LENGTH_REQUIRED)
    close = refusal.status in (*abusive, HTTPStatus.REQUEST_TIMEOUT)
    headers = {"connection": "close"} if close else None
    return Response(problem.to_bytes(), refusal.status, headers, "application/json")


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case Forged():
            return ApiError(
                HTTPStatus.FORBIDDEN, "The message is not signed by its sender.", CHECK_RELEASE
            )
        case ValidationError():
            first = error.errors()[0]
            cause = f"The request is not valid at {list(first['loc'])!a}: {first['msg']!a}"
            return ApiError(HTTPStatus.UNPROCESSABLE_ENTITY, cause, CHECK_RELEASE)
        case ClientDisconnect():
            return ApiError(HTTPStatus.REQUEST_TIMEOUT, "The upload broke off.", "Send it again.")
        case OSError() | DBAPIError():
            log.error("The disk or the database failed: %s", getattr(error, "orig", error))
            return ApiError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "The aggregator cannot use its disk or its database. The disk may be full.",
                "Nothing is lost. Tell its operator, and try again.",
            )
    log.error("A request failed", exc_info=error)
    return ApiError(
        HTTPStatus.INTERNAL_SERVER_ERROR, "The aggregator failed.", "Ask its operator for the log."
    )
