"""Around every request: the protocol version, errors as cause and remedy, and the count."""

import logging
import time
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from sqlalchemy.exc import DBAPIError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wardsum.aggregator.metrics import Metrics
from wardsum.aggregator.refusal import Refusal
from wardsum.protocol import wire
from wardsum.protocol.identity import PROTOCOL, Forged

log = logging.getLogger("wardsum.aggregator")

_CHECK_RELEASE = "Check that this party and the aggregator run the same release."


class Conventions:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 0

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[wire.VERSION_HEADER] = str(PROTOCOL)
            await send(message)

        try:
            version = Headers(scope=scope).get(wire.VERSION_HEADER, str(PROTOCOL))
            if version != str(PROTOCOL):
                problem = wire.mismatch(PROTOCOL, version[:20])
                raise Refusal(HTTPStatus.BAD_REQUEST, problem.cause, problem.remedy)
            await self._app(scope, receive, stamped)
        except Exception as error:
            if status:  # Too late for an answer; the server drops the connection.
                raise
            await answer_to(error)(scope, receive, stamped)
        route = scope.get("route")
        self._metrics.requests.labels(route.name if route else "none", status).observe(
            time.monotonic() - began
        )


def answer_to(error: Exception) -> Response:
    refusal = _as_refusal(error)
    problem = wire.Problem(cause=refusal.cause[:1000], remedy=refusal.remedy)
    # After other refusals the body is read and dropped, so that the sender gets to see the answer.
    abusive = (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.LENGTH_REQUIRED)
    close = refusal.status in (*abusive, HTTPStatus.REQUEST_TIMEOUT)
    headers = {"connection": "close"} if close else None
    return Response(problem.to_bytes(), refusal.status, headers, "application/json")


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case Forged():
            return Refusal(
                HTTPStatus.FORBIDDEN, "The message is not signed by its sender.", _CHECK_RELEASE
            )
        case ValidationError() | RequestValidationError():
            first = error.errors()[0]
            cause = f"The request is not valid at {list(first['loc'])!a}: {first['msg']!a}"
            return Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, cause, _CHECK_RELEASE)
        case HTTPException():
            return Refusal(HTTPStatus(error.status_code), f"{error.detail}.", _CHECK_RELEASE)
        case ClientDisconnect():
            return Refusal(HTTPStatus.REQUEST_TIMEOUT, "The upload broke off.", "Send it again.")
        case OSError() | DBAPIError():
            log.error("The disk or the database failed: %s", getattr(error, "orig", error))
            return Refusal(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "The aggregator cannot use its disk or its database. The disk may be full.",
                "Nothing is lost. Tell its operator, and try again.",
            )
    log.error("A request failed", exc_info=error)
    return Refusal(
        HTTPStatus.INTERNAL_SERVER_ERROR, "The aggregator failed.", "Ask its operator for the log."
    )
