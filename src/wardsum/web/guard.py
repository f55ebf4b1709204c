"""What every request must satisfy and every response carries, whatever its path."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


def host_name(address: str) -> str | None:
    """The host of `host[:port]`, in lower case and without brackets."""
    try:
        return urlsplit(f"//{address}").hostname
    except ValueError:
        return None


class Guard:
    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app, self._hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = "max-age=600" if scope["path"].startswith("/static/") else "no-store"
                for name, value in {**_HEADERS, "cache-control": caching}.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        headers, app = Headers(scope=scope), self._app
        # Otherwise any web page could point its own name at this address and read the console.
        if host_name(headers.get("host", "")) not in self._hosts:
            text = "The console does not answer to this name. Start it with --allow-host NAME."
            app = PlainTextResponse(text, 421)
        elif scope["method"] not in ("GET", "HEAD") and _is_from_elsewhere(headers):
            app = PlainTextResponse("The console takes forms only from its own pages.", 403)
        await app(scope, receive, send_guarded)


def _is_from_elsewhere(headers: Headers) -> bool:
    """This also covers the login form, which has no session yet to hold a token."""
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")
