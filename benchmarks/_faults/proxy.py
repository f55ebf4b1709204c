"""Stands between the parties and the aggregator, with its certificate, and sees every message."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import urllib3

from wardsum.aggregator.certificate import server_context

from .machines import HUB

PORT = 8443
Reply = urllib3.BaseHTTPResponse


@dataclass(frozen=True)
class Message:
    source: str
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def route(self) -> str:
        return f"{self.method} {self.target.partition('?')[0]}"


class Proxy(ThreadingHTTPServer):
    """`relay` gives the reply to a message, or None to hang up."""

    request_queue_size = 128

    def __init__(self, upstream: str, cert: Path, key: Path) -> None:
        super().__init__((HUB, PORT), _Handler)
        self.socket = server_context(cert, key).wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )
        self.relay: Callable[[Message], Reply | None] = self.deliver
        self._upstream = urllib3.HTTPSConnectionPool(
            upstream,
            PORT,
            ssl_context=ssl.create_default_context(cafile=cert),
            server_hostname=HUB,
            retries=False,
            maxsize=64,
        )

    def deliver(self, message: Message) -> Reply | None:
        try:
            return self._upstream.urlopen(
                message.method, message.target, message.body or None, message.headers
            )
        except urllib3.exceptions.HTTPError:
            return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        with suppress(OSError):  # A party was killed.
            super().handle()

    def _relay(self) -> None:
        size = int(self.headers.get("content-length", 0))
        body = self.rfile.read(size)
        message = Message(self.client_address[0], self.command, self.path, dict(self.headers), body)
        if len(body) < size or (reply := self.server.relay(message)) is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.data)

    do_GET = do_PUT = do_DELETE = _relay  # noqa: N815

    def log_message(self, *_: Any) -> None:
        return
