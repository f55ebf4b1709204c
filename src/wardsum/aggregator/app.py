"""The HTTP routes.

No route declares its body to FastAPI, which would read all of it before the caller is known.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from typing import Annotated, BinaryIO

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import literal, select
from starlette.exceptions import HTTPException

from wardsum.aggregator import slots, sums
from wardsum.aggregator.metrics import CONTENT_TYPE, Metrics
from wardsum.aggregator.middleware import Conventions, answer_to
from wardsum.aggregator.service import Service
from wardsum.aggregator.upload import LARGEST_BODY, Upload
from wardsum.protocol import wire
from wardsum.protocol.identity import PROTOCOL, Card, Email
from wardsum.record import Record

_BINARY = "application/octet-stream"
_BODY = {
    "requestBody": {
        "required": True,
        "content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}},
    }
}
_ENROLMENT_BYTES = 2**12

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
Name = Annotated[wire.Name, Query()]


def build(service: Service) -> FastAPI:
    store, admission = service.store, service.admission
    metrics = Metrics(store)
    app = FastAPI(title="Wardsum aggregator", version=str(PROTOCOL), docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    app.add_middleware(Conventions, metrics=metrics)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)

    async def admitted(request: Request, bearer: Bearer) -> AsyncIterator[Card]:
        card = await admission.authenticated(
            bearer.credentials if bearer else "", _address(request)
        )
        with admission.serving(card.email):
            yield card

    async def counted(request: Request) -> None:
        admission.anonymous.charge(_address(request))

    member, anyone = Depends(admitted), [Depends(counted)]

    def upload(request: Request, limit: int) -> Upload:
        return Upload(request, limit, service.limits.stall_seconds)

    @app.get("/health", dependencies=anyone)
    async def health() -> Response:
        await store.run(lambda db: db.scalar(select(literal(1))))
        return _json(wire.Health(protocol=PROTOCOL, time=time.time()))

    @app.get("/metrics", dependencies=anyone)
    async def measure() -> Response:
        return Response(await metrics.exposition(), media_type=CONTENT_TYPE)

    @app.put("/member", dependencies=anyone, status_code=204, openapi_extra=_BODY)
    async def enrol(request: Request) -> None:
        await service.enrol(upload(request, _ENROLMENT_BYTES))

    @app.get("/listing")
    async def listing(
        request: Request,
        after: str = "",
        wait: Annotated[float, Query(ge=0, le=wire.LONGEST_WAIT)] = 0,
        caller: Card = member,
    ) -> Response:
        async def hang_up() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        return _json(await service.listing(caller.email, after, wait, hang_up))

    @app.put("/slot", openapi_extra=_BODY)
    async def post(
        request: Request, sequence: Annotated[wire.Sequenced, Query()], caller: Card = member
    ) -> Response:
        return _json(await service.post(caller, sequence, upload(request, LARGEST_BODY)))

    @app.get("/slot")
    async def read(
        sender: Annotated[Email, Query()], slot: Name, caller: Card = member
    ) -> Response:
        return _download(await service.read(caller.email, sender, slot))

    @app.delete("/slot", status_code=204)
    async def withdraw(slot: Name, caller: Card = member) -> None:
        await store.run(slots.withdraw, caller.email, slot)

    @app.put("/sum", status_code=204, openapi_extra=_BODY)
    async def open_sum(request: Request, caller: Card = member) -> None:
        await service.open_sum(caller.email, upload(request, wire.HEADING_BYTES))

    @app.put("/contribution", status_code=204, openapi_extra=_BODY)
    async def contribute(request: Request, caller: Card = member) -> None:
        await service.contribute(caller, upload(request, LARGEST_BODY))

    @app.get("/sum")
    async def collect(name: Name, caller: Card = member) -> Response:
        receipts, total = await service.collect(caller.email, name)
        return _download(total, wire.framed(receipts))

    @app.delete("/sum", status_code=204)
    async def close_sum(name: Name, caller: Card = member) -> None:
        await store.run(sums.close, caller.email, name)

    return app


async def _refuse(_: Request, error: Exception) -> Response:
    return answer_to(error)


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


def _json(record: Record) -> Response:
    return Response(record.to_bytes(), media_type="application/json")


def _download(file: BinaryIO, start: bytes = b"") -> Response:
    async def pieces() -> AsyncIterator[bytes]:
        with file:
            yield start
            while piece := await asyncio.to_thread(file.read, wire.PIECE_BYTES):
                yield piece

    length = len(start) + os.fstat(file.fileno()).st_size
    return StreamingResponse(pieces(), headers={"content-length": str(length)}, media_type=_BINARY)
