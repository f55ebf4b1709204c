"""Listening over TLS until a signal says stop."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import cast
from urllib.parse import urlsplit

import uvicorn
from sqlalchemy.exc import DBAPIError

from wardsum.aggregator.app import build
from wardsum.aggregator.connection import Connection
from wardsum.aggregator.failures import log
from wardsum.aggregator.service import Service
from wardsum.errors import WardsumError
from wardsum.network import PLAIN_SERVER

_SWEEP_SECONDS = 60


def listen(url: str, bind: str | None) -> socket.socket:
    """By default the URL's port: on loopback if the URL names loopback, else on every address."""
    public = urlsplit(url)
    try:
        asked = urlsplit(f"//{bind or ''}")
        host = asked.hostname or _default_host(public.hostname or "")
        port = asked.port or public.port or 443
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, ValueError) as error:
        raise WardsumError(
            f"Cannot listen on {bind or url}: {error}",
            "Stop whatever uses the port, or give another address as --bind HOST:PORT.",
        ) from None


def _default_host(public: str) -> str:
    try:
        address = ipaddress.ip_address("127.0.0.1" if public == "localhost" else public)
    except ValueError:
        return "0.0.0.0"
    return str(address if address.is_loopback else type(address)(0))


def _allow_open_files(connections: int) -> None:
    """Each connection may hold a socket, a contribution and a total. Many systems allow 1,024."""
    try:
        import resource
    except ImportError:  # Windows has no such limit.
        return
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 3 * connections + 100
    soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


class Server(uvicorn.Server):
    def __init__(self, service: Service, tls: ssl.SSLContext, ready: Callable[[], None]) -> None:
        super().__init__(
            uvicorn.Config(
                build(service),
                loop="auto",  # uvloop, except on Windows
                http=cast(type[Connection], partial(Connection, service.limits)),
                interface="asgi3",
                ssl_context_factory=lambda *_: tls,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=2,
                **PLAIN_SERVER,
            )
        )
        self._service = service
        self._ready = ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _allow_open_files(self._service.limits.connections)
        await self._sweep()
        await super().startup(sockets)
        self._ready()

    async def main_loop(self) -> None:
        async def keep_house() -> None:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                await self._sweep()

        housekeeping = asyncio.create_task(keep_house())
        await super().main_loop()
        housekeeping.cancel()

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            for connection in list(self.server_state.connections):
                cast(Connection, connection).drop_if_stalled()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Every call is safe to repeat, so nothing is gained by waiting for a long poll.
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0.01)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn, do not raise the signal again: a requested stop is a success."""
        self.should_exit = True

    async def _sweep(self) -> None:
        self._service.admission.anonymous.forget_idle()
        try:
            await self._service.store.sweep(self._service.limits)
        except (OSError, DBAPIError) as error:
            log.error("Could not clear abandoned data: %s", error)
