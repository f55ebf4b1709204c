"""Around every route: the protocol version, admission, failures, the count and the OpenAPI page."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wardsum.aggregator.admission import Admission
from wardsum.aggregator.errors import CHECK_RELEASE, ApiError
from wardsum.aggregator.failures import answer_to
from wardsum.aggregator.metrics import Metrics
from wardsum.protocol import wire
from wardsum.protocol.identity import PROTOCOL, Card
from wardsum.record import Record

BINARY = "application/octet-stream"

Q = TypeVar("Q", bound=Record)
Answer = Awaitable[Response | None]


class NoQuery(Record):
    pass


@dataclass(frozen=True)
class _Route:
    handler: Callable[..., Answer]
    query: type[Record] | None  # none if anyone may call it


class Api:
    """An ASGI application. It reads no byte of a body before it has admitted the caller."""

    def __init__(self, admission: Admission, metrics: Metrics) -> None:
        self._admission = admission
        self._metrics = metrics
        self._routes: dict[tuple[str, str], _Route] = {}

    def for_anyone(self, method: str, path: str) -> Callable[[Callable[[Request], Answer]], None]:
        return lambda handler: self._routes.update({(method, path): _Route(handler, None)})

    def for_members(
        self, method: str, path: str, query: type[Q]
    ) -> Callable[[Callable[[Request, Card, Q], Answer]], None]:
        return lambda handler: self._routes.update({(method, path): _Route(handler, query)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 0

        async def reply(response: Response | None) -> None:
            nonlocal status
            response = response or Response(status_code=HTTPStatus.NO_CONTENT)
            status = int(response.status_code)
            response.headers[wire.VERSION_HEADER] = str(PROTOCOL)
            await response(scope, receive, send)

        route = self._routes.get((scope["method"], scope["path"]))
        try:
            await self._serve(route, Request(scope, receive), reply)
        except Exception as error:
            if status:  # Too late for an answer; the server drops the connection.
                raise
            await reply(answer_to(error))
        name = route.handler.__name__ if route else "none"
        self._metrics.requests.labels(name, status).observe(time.monotonic() - began)

    async def _serve(
        self,
        route: _Route | None,
        request: Request,
        reply: Callable[[Response | None], Awaitable[None]],
    ) -> None:
        version = request.headers.get(wire.VERSION_HEADER, str(PROTOCOL))
        if version != str(PROTOCOL):
            problem = wire.mismatch(PROTOCOL, version[:20])
            raise ApiError(HTTPStatus.BAD_REQUEST, problem.cause, problem.remedy)
        if route is None:
            raise ApiError(HTTPStatus.NOT_FOUND, "There is no such route.", CHECK_RELEASE)
        address = request.client.host if request.client else ""
        if route.query is None:
            self._admission.anonymous.charge(address)
            return await reply(await route.handler(request))
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        caller = await self._admission.authenticated(bearer, address)
        with self._admission.serving(caller.email):
            query = route.query.model_validate(dict(request.query_params))
            return await reply(await route.handler(request, caller, query))

    def description(self) -> dict[str, Any]:
        paths: dict[str, dict[str, Any]] = {}
        for (method, path), route in self._routes.items():
            paths.setdefault(path, {})[method.lower()] = _operation(method, route)
        return {
            "openapi": "3.1.0",
            "info": {"title": "Wardsum aggregator", "version": str(PROTOCOL)},
            "components": {"securitySchemes": {"member": {"type": "http", "scheme": "bearer"}}},
            "paths": paths,
        }


def _operation(method: str, route: _Route) -> dict[str, Any]:
    query = (route.query or NoQuery).model_json_schema()
    problem = {"application/json": {"schema": wire.Problem.model_json_schema()}}
    body = {"required": True, "content": {BINARY: {"schema": {"format": "binary"}}}}
    return {
        "operationId": route.handler.__name__,
        "security": [{"member": []}] if route.query else [],
        "parameters": [
            {
                "name": name,
                "in": "query",
                "required": name in query.get("required", ()),
                "schema": schema,
            }
            for name, schema in query["properties"].items()
        ],
        **({"requestBody": body} if method == "PUT" else {}),
        "responses": {
            "2XX": {"description": "Done."},
            "default": {"description": "Refused.", "content": problem},
        },
    }
