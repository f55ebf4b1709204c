"""HTTPS to the aggregator, whose replies are untrusted and read only up to a bound."""

import io
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import httpx
from pydantic import ValidationError

from wardsum.errors import WardsumError
from wardsum.protocol import wire
from wardsum.protocol.identity import PROTOCOL, Identity
from wardsum.protocol.invitation import Route
from wardsum.protocol.wire import Gone, Unreachable
from wardsum.record import Record
from wardsum.text import visible

R = TypeVar("R", bound=Record)

_PROBLEM_BYTES = 2**14
# A contribution is answered once it is added, and it may have to wait for the whole cohort's.
_PATIENCE = httpx.Timeout(120, connect=10)


class Reply:
    def __init__(self, response: httpx.Response) -> None:
        self._chunks = response.iter_raw()  # raw, so that nothing is ever decompressed
        self._spare = b""

    def up_to(self, count: int) -> bytes:
        taken = io.BytesIO()
        while (room := count - taken.tell()) and (chunk := self._spare or next(self._chunks, b"")):
            taken.write(chunk[:room])
            self._spare = chunk[room:]
        return taken.getvalue()

    def rest(self, limit: int) -> bytes:
        content = self.up_to(limit)
        if self.up_to(1):
            raise _malformed(f"it is longer than the {limit:,} bytes expected")
        return content

    def record(self, kind: type[R], limit: int = _PROBLEM_BYTES) -> R:
        return kind.model_validate_json(self.rest(limit))

    def heading(self, kind: type[R], limit: int) -> R:
        length = int.from_bytes(self.up_to(4))
        if length > limit:
            raise _malformed(f"its heading is over {limit:,} bytes")
        return kind.model_validate_json(self.up_to(length))


class Channel:
    def __init__(self, identity: Identity, route: Route) -> None:
        self._identity = identity
        self.url = route.url
        trust = _trust(route)
        try:
            # The environment's proxy settings are ignored: a site dials only where it was told to.
            self._client = httpx.Client(
                base_url=route.url,
                verify=trust,
                proxy=route.proxy and _proxy(route.proxy, trust),
                trust_env=False,
                timeout=_PATIENCE,
                limits=httpx.Limits(max_connections=32, keepalive_expiry=30),
                headers={wire.VERSION_HEADER: str(PROTOCOL), "accept-encoding": "identity"},
            )
        except (ValueError, ImportError, httpx.InvalidURL):
            raise WardsumError(
                "The proxy's or the aggregator's address is not valid.",
                "Give a proxy as http://[USER:PASSWORD@]HOST:PORT, or the same with https.",
            ) from None

    def close(self) -> None:
        self._client.close()

    def send(self, method: str, path: str, *parts: bytes, **query: str) -> None:
        with self.call(method, path, *parts, query=query) as reply:
            reply.rest(0)

    @contextmanager
    def call(
        self, method: str, path: str, *parts: bytes, query: Mapping[str, str | float] | None = None
    ) -> Iterator[Reply]:
        if self._client.is_closed:
            raise Unreachable("The connection to the aggregator was closed.", "Open a new one.")
        headers = {"authorization": f"Bearer {wire.Token.issue(self._identity, self.url)}"}
        if parts:
            headers["content-length"] = str(sum(map(len, parts)))
        content = _pieces(parts) if parts else None
        try:
            with self._client.stream(
                method, path, params=query, content=content, headers=headers
            ) as response:
                reply = Reply(response)
                self._check(response, reply)
                yield reply
        except httpx.HTTPError as error:
            raise self._unreachable(error) from error
        except ValidationError:
            raise _malformed("it does not follow the protocol") from None

    def _check(self, response: httpx.Response, reply: Reply) -> None:
        status = response.status_code
        passing = status >= 500 or status in (408, 429)
        version = response.headers.get(wire.VERSION_HEADER)
        if version is None:
            raise (Unreachable if passing else WardsumError)(
                f"{self.url} answered with status {status}, and not as a Wardsum aggregator.",
                "Check that the aggregator runs, and that any proxy on the way lets it through.",
            )
        if version != str(PROTOCOL):
            problem = wire.mismatch(visible(version[:20]), PROTOCOL)
            raise WardsumError(problem.cause, problem.remedy)
        if not response.is_success:
            problem = reply.record(wire.Problem)
            kind = Unreachable if passing else Gone if status == 410 else WardsumError
            raise kind(
                *(visible(text[:1000], lines=True) for text in (problem.cause, problem.remedy))
            )

    def _unreachable(self, error: httpx.HTTPError) -> Unreachable:
        reason = visible(str(error)[:300]) or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            remedy = (
                "If a private authority or an inspecting proxy signs its certificate, join with "
                "--ca-bundle FILE. Otherwise ask the aggregator's operator whether it has changed."
            )
        else:
            remedy = "Check that it runs. If this network needs a proxy, join with --proxy URL."
        return Unreachable(f"Cannot reach the aggregator at {self.url}: {reason}", remedy)


def _trust(route: Route) -> ssl.SSLContext:
    """The invitation's certificate and the given bundle; with neither, the system's authorities."""
    try:
        trust = ssl.create_default_context(cafile=route.ca_bundle, cadata=route.certificate)
    except OSError as error:
        raise WardsumError(
            f"Cannot load the certificates of {route.ca_bundle or 'the invitation'}: {error}",
            "Give --ca-bundle a readable file of PEM certificates.",
        ) from None
    trust.minimum_version = ssl.TLSVersion.TLSv1_2
    return trust


def _proxy(url: str, trust: ssl.SSLContext) -> httpx.Proxy:
    return httpx.Proxy(url, ssl_context=trust if url.startswith("https:") else None)


def _pieces(parts: tuple[bytes, ...]) -> Iterator[bytes]:
    for part in parts:
        for start in range(0, len(part), wire.PIECE_BYTES):
            yield part[start : start + wire.PIECE_BYTES]


def _malformed(why: str) -> WardsumError:
    return WardsumError(
        f"A reply from the aggregator was refused: {why}.", "Tell the aggregator's operator."
    )
