"""Reading a request's body: only as much as is allowed, and never all of it at once."""

import asyncio
import hashlib
from http import HTTPStatus
from typing import BinaryIO

from starlette.requests import Request

from wardsum.aggregator.errors import ApiError
from wardsum.protocol import wire
from wardsum.protocol.identity import Signed

LARGEST_BODY = wire.PAYLOAD_BYTES + 2 * wire.HEADING_BYTES


class Upload:
    def __init__(self, request: Request, limit: int, stall_seconds: float) -> None:
        if "content-length" not in request.headers or "transfer-encoding" in request.headers:
            raise ApiError(
                HTTPStatus.LENGTH_REQUIRED,
                "The request does not state its length.",
                "Send Content-Length, and have any proxy keep it.",
            )
        self.size = self._left = int(request.headers["content-length"])
        if self.size > limit:
            raise _too_large("request", limit)
        self._chunks = request.stream()
        self._buffer = bytearray()
        self._stall_seconds = stall_seconds

    async def take(self, count: int) -> bytes:
        if count > self._left:
            raise _damaged("is shorter than it says")
        while len(self._buffer) < count:
            try:
                async with asyncio.timeout(self._stall_seconds):
                    self._buffer += await anext(self._chunks)
            except TimeoutError:
                raise ApiError(
                    HTTPStatus.REQUEST_TIMEOUT, "The upload stalled.", "Send it again."
                ) from None
        taken = bytes(memoryview(self._buffer)[:count])
        del self._buffer[:count]
        self._left -= count
        return taken

    async def whole(self) -> bytes:
        return await self.take(self._left)

    async def heading(self, limit: int) -> Signed:
        length = int.from_bytes(await self.take(4))
        if length > limit:
            raise _too_large("heading", limit)
        return Signed.model_validate_json(await self.take(length))

    async def save(self, file: BinaryIO, size: int, digest: bytes) -> None:
        """Write the rest to `file`. It must have the size and digest that its sender signed."""
        if self._left != size:
            raise _damaged("does not have the size that was signed")
        hashed = hashlib.sha256()

        def keep(piece: bytes) -> None:
            hashed.update(piece)
            file.write(piece)

        while self._left:
            await asyncio.to_thread(keep, await self.take(min(self._left, wire.PIECE_BYTES)))
        if hashed.digest() != digest:
            raise _damaged("does not have the digest that was signed")


def _damaged(why: str) -> ApiError:
    return ApiError(
        HTTPStatus.BAD_REQUEST, f"The message {why}.", "Check any proxy on the way, and send again."
    )


def _too_large(what: str, limit: int) -> ApiError:
    return ApiError(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"This {what} may have {limit:,} bytes at most.",
        "See the limits in docs/aggregator.md.",
    )
