"""The HTTP routes."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from typing import BinaryIO

from pydantic import Field
from sqlalchemy import literal, select
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from wardsum.aggregator import slots, sums
from wardsum.aggregator.api import BINARY, Api, NoQuery
from wardsum.aggregator.metrics import CONTENT_TYPE, Metrics
from wardsum.aggregator.service import Service
from wardsum.aggregator.upload import LARGEST_BODY, Upload
from wardsum.protocol import wire
from wardsum.protocol.identity import PROTOCOL, Card, Email
from wardsum.record import Record

_ENROLMENT_BYTES = 2**12


class _Poll(Record):
    after: str = ""
    wait: float = Field(default=0, ge=0, le=wire.LONGEST_WAIT)


class _Post(Record):
    sequence: wire.Sequenced


class _OwnSlot(Record):
    slot: wire.Name


class _Slot(_OwnSlot):
    sender: Email


class _Sum(Record):
    name: wire.Name


def build(service: Service) -> Api:
    store = service.store
    metrics = Metrics(store)
    api = Api(service.admission, metrics)

    def upload(request: Request, limit: int) -> Upload:
        return Upload(request, limit, service.limits.stall_seconds)

    @api.for_anyone("GET", "/health")
    async def health(_: Request) -> Response:
        await store.run(lambda db: db.scalar(select(literal(1))))
        return _json(wire.Health(protocol=PROTOCOL, time=time.time()))

    @api.for_anyone("GET", "/metrics")
    async def measure(_: Request) -> Response:
        return Response(await metrics.exposition(), media_type=CONTENT_TYPE)

    @api.for_anyone("GET", "/openapi.json")
    async def describe(_: Request) -> Response:
        return JSONResponse(api.description())

    @api.for_anyone("PUT", "/member")
    async def enrol(request: Request) -> None:
        await service.enrol(upload(request, _ENROLMENT_BYTES))

    @api.for_members("GET", "/listing", _Poll)
    async def listing(request: Request, caller: Card, query: _Poll) -> Response:
        async def hang_up() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        return _json(await service.listing(caller.email, query.after, query.wait, hang_up))

    @api.for_members("GET", "/presence", NoQuery)
    async def presence(_: Request, caller: Card, __: NoQuery) -> Response:
        return _json(await service.presence(caller.email))

    @api.for_members("PUT", "/slot", _Post)
    async def post(request: Request, caller: Card, query: _Post) -> Response:
        return _json(await service.post(caller, query.sequence, upload(request, LARGEST_BODY)))

    @api.for_members("GET", "/slot", _Slot)
    async def read(_: Request, caller: Card, query: _Slot) -> Response:
        return _download(await service.read(caller.email, query.sender, query.slot))

    @api.for_members("DELETE", "/slot", _OwnSlot)
    async def withdraw(_: Request, caller: Card, query: _OwnSlot) -> None:
        await store.run(slots.withdraw, caller.email, query.slot)

    @api.for_members("PUT", "/sum", NoQuery)
    async def open_sum(request: Request, caller: Card, _: NoQuery) -> None:
        await service.open_sum(caller.email, upload(request, wire.HEADING_BYTES))

    @api.for_members("PUT", "/contribution", NoQuery)
    async def contribute(request: Request, caller: Card, _: NoQuery) -> None:
        await service.contribute(caller, upload(request, LARGEST_BODY))

    @api.for_members("GET", "/sum", _Sum)
    async def collect(_: Request, caller: Card, query: _Sum) -> Response:
        receipts, total = await service.collect(caller.email, query.name)
        return _download(total, wire.framed(receipts))

    @api.for_members("DELETE", "/sum", _Sum)
    async def close_sum(_: Request, caller: Card, query: _Sum) -> None:
        await store.run(sums.close, caller.email, query.name)

    return api


def _json(record: Record) -> Response:
    return Response(record.to_bytes(), media_type="application/json")


def _download(file: BinaryIO, start: bytes = b"") -> Response:
    size = os.fstat(file.fileno()).st_size
    if size <= wire.PIECE_BYTES:  # Streaming would cost more than this read does.
        with file:
            return Response(start + file.read(), media_type=BINARY)

    async def pieces() -> AsyncIterator[bytes]:
        with file:
            yield start
            for _ in range(0, size, wire.PIECE_BYTES):
                yield await asyncio.to_thread(file.read, wire.PIECE_BYTES)

    headers = {"content-length": str(len(start) + size)}
    return StreamingResponse(pieces(), headers=headers, media_type=BINARY)
