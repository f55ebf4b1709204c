"""Bounds on connections, which hold memory before anyone has been admitted."""

import asyncio
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from wardsum.aggregator.settings import Limits


class Connection(H11Protocol):
    """h11 bounds a request's headers in size, and this bounds them in time."""

    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._active = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._limits.connections:
            transport.abort()

    def data_received(self, data: bytes) -> None:
        if self.conn.their_state is h11.SEND_BODY:
            self._active = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._active = time.monotonic()
        super().on_response_complete()

    def drop_if_stalled(self) -> None:
        serving = self.cycle is not None and not self.cycle.response_complete
        if not serving and time.monotonic() - self._active > self._limits.stall_seconds:
            self.transport.abort()
