"""Serving a console from a thread, beside whatever else the process does."""

import errno
import ipaddress
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn

from wardsum.errors import WardsumError
from wardsum.network import PLAIN_SERVER
from wardsum.protocol.party import Party
from wardsum.web.app import App, log
from wardsum.web.guard import host_name
from wardsum.web.pages import Console

FIRST_PORTS = {"site": 8480, "researcher": 8470}

_SPARE_PORTS = 9
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Listening:
    bind: str = "127.0.0.1"
    url: str | None = None  # as people's browsers reach it, if that differs from `bind`
    hosts: Sequence[str] = ()
    cert: Path | None = None
    key: Path | None = None


@contextmanager
def served(console: Console[Any], party: Party, listening: Listening) -> Iterator[str]:
    """Yields the console's address. Connections are accepted from then on."""
    tls, public = _tls(listening), _checked_url(listening.url)
    with _listen(listening.bind, FIRST_PORTS[party.card.role]) as listener:
        host, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        shown = "127.0.0.1" if address.is_unspecified else host_name(listening.bind) or host
        netloc = f"[{shown}]:{port}" if ":" in shown else f"{shown}:{port}"
        url = public or f"{'https' if tls else 'http'}://{netloc}"
        secure = url.startswith("https:")
        if not (address.is_loopback or secure):
            log.warning("The console listens on %s without TLS: see --cert and --url.", host)
        names = map(host_name, [netloc, urlsplit(url).netloc, *listening.hosts])
        config = uvicorn.Config(
            App(console, party, secure).guarded({*_LOOPBACK, *filter(None, names)}),
            loop="asyncio",
            http="h11",
            ssl_context_factory=(lambda *_: tls) if tls else None,
            limit_concurrency=256,
            timeout_graceful_shutdown=1,
            **PLAIN_SERVER,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(5)


def _listen(bind: str, first_port: int) -> socket.socket:
    """A port that was asked for, or else the first free one, so that sites can share a machine."""
    try:
        asked = urlsplit(f"//{bind}")
        host = asked.hostname or "127.0.0.1"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if asked.port is None:
            for port in range(first_port, first_port + _SPARE_PORTS + 1):
                try:
                    return socket.create_server((host, port), family=family)
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
        return socket.create_server((host, asked.port or 0), family=family)
    except (OSError, ValueError) as error:
        raise WardsumError(
            f"The console cannot listen on {bind}: {error}.",
            "Give a free port of this machine as --bind HOST:PORT.",
        ) from None


def _tls(listening: Listening) -> ssl.SSLContext | None:
    if not (listening.cert or listening.key):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(listening.cert or "", listening.key, password="")
    except OSError as error:
        raise WardsumError(
            f"Cannot load the console's certificate: {error}.",
            "Give a PEM chain as --cert, and its unencrypted private key as --key.",
        ) from None
    return context


def _checked_url(url: str | None) -> str | None:
    if url is None:
        return None
    scheme, _, netloc = url.rstrip("/").partition("://")
    if scheme not in ("http", "https") or not host_name(netloc) or set(netloc) & set("/?#@ "):
        raise WardsumError(
            f"{url!r} is not a console's address.", "Write it as https://HOST[:PORT], with no path."
        )
    return f"{scheme}://{netloc}"
