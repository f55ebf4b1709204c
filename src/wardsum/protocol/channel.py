"""HTTPS to the aggregator, whose replies are untrusted and read only up to a bound."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar
from urllib.parse import urlencode

import urllib3
from pydantic import ValidationError

from wardsum.errors import WardsumError
from wardsum.network import connections
from wardsum.protocol import wire
from wardsum.protocol.identity import PROTOCOL, Identity
from wardsum.protocol.invitation import Route
from wardsum.protocol.wire import Gone, Unreachable
from wardsum.record import Record
from wardsum.text import visible

R = TypeVar("R", bound=Record)

_LASTING: dict[int, type[WardsumError]] = {401: wire.NotAdmitted, 410: Gone}
_PROBLEM_BYTES = 2**14
# A contribution is answered once it is added, and it may have to wait for the whole cohort's.
_PATIENCE = urllib3.Timeout(connect=20, read=120)
# urllib3 sends a body under its connect timeout, and a busy aggregator may pause a long upload.
_UPLOAD_PATIENCE = urllib3.Timeout(120)
# OpenSSL's X509_V_ERR codes. A new certificate under the pinned one's name fails with 7.
_UNKNOWN_AUTHORITY, _OUT_OF_DATE, _WRONG_NAME = (2, 7, 18, 19, 20, 21), (9, 10), (62, 64)
_STRICT_CHECKS = (78, *range(80, 94))


class Reply:
    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self._response = response

    def up_to(self, count: int) -> bytes:
        pieces = []
        # Nothing is ever decompressed. A reply that breaks off raises at the read after its end.
        while count and (piece := self._response.read(count, decode_content=False)):
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)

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
        self._pool = _pool(route)
        self._proxied = route.proxy is not None
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._pool.close()

    def send(self, method: str, path: str, *parts: bytes, **query: str) -> None:
        with self.call(method, path, *parts, query=query) as reply:
            reply.rest(0)

    @contextmanager
    def call(
        self, method: str, path: str, *parts: bytes, query: Mapping[str, str | float] | None = None
    ) -> Iterator[Reply]:
        if self._closed:
            raise Unreachable("The connection to the aggregator was closed.", "Open a new one.")
        headers = {
            wire.VERSION_HEADER: str(PROTOCOL),
            "authorization": f"Bearer {wire.Token.issue(self._identity, self.url)}",
        }
        if size := sum(map(len, parts)):
            headers["content-length"] = str(size)
        try:
            response = self._pool.urlopen(
                method,
                f"{path}?{urlencode(query)}" if query else path,
                body=parts or None,
                headers=headers,
                timeout=_UPLOAD_PATIENCE if size > wire.PIECE_BYTES else _PATIENCE,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            try:
                reply = Reply(response)
                self._check(response, reply)
                yield reply
            finally:
                response.close()  # A reply that was read to its end has already freed the line.
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from error
        except ValidationError:
            raise _malformed("it does not follow the protocol") from None

    def _check(self, response: urllib3.BaseHTTPResponse, reply: Reply) -> None:
        status = response.status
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
        if status >= 300:
            problem = reply.record(wire.Problem)
            kind = Unreachable if passing else _LASTING.get(status, WardsumError)
            raise kind(
                *(visible(text[:1000], lines=True) for text in (problem.cause, problem.remedy))
            )

    def _unreachable(self, error: BaseException) -> Unreachable:
        while deeper := error.__cause__ or error.__context__:
            error = deeper
        reason = visible(str(error)[:300]) or type(error).__name__
        if isinstance(error, ssl.SSLCertVerificationError):
            remedy = _certificate_remedy(error.verify_code)
        elif self._proxied:
            remedy = "Check that it runs, and the proxy's address and password given to `join`."
        else:
            remedy = "Check that it runs. If this network needs a proxy, join with --proxy URL."
        return Unreachable(f"Cannot reach the aggregator at {self.url}: {reason}", remedy)


def _certificate_remedy(code: int) -> str:
    if code in _OUT_OF_DATE:
        return (
            "Check this machine's clock. If it is right, ask the owner of the certificate (the "
            "aggregator's operator, an authority or a proxy) for one that is in date."
        )
    if code in _WRONG_NAME:
        return "Ask the aggregator's operator for a certificate that names this host."
    if code in _STRICT_CHECKS:
        return (
            "The certificate or its authority breaks RFC 5280, which Python enforces from 3.13. "
            "Ask the authority to issue it again with that mended, or run Wardsum on Python 3.12."
        )
    if code in _UNKNOWN_AUTHORITY:
        return (
            "If a private authority or an inspecting proxy signs its certificate, join with "
            "--ca-bundle FILE. Otherwise ask the aggregator's operator whether it has changed."
        )
    return "Give that reason to the aggregator's operator, or to whoever runs a proxy on the way."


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


def _pool(route: Route) -> urllib3.HTTPConnectionPool:
    """The environment's proxy settings are ignored: a site dials only where it was told to."""
    return connections(_trust(route), route.proxy).connection_from_url(route.url)


def _malformed(why: str) -> WardsumError:
    return WardsumError(
        f"A reply from the aggregator was refused: {why}.", "Tell the aggregator's operator."
    )
