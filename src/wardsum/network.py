"""How Wardsum dials out, and what its servers have in common."""

import ssl
from typing import Any
from urllib.parse import unquote

import urllib3

from wardsum.errors import WardsumError

# Uvicorn's settings for plain HTTP: it trusts no forwarding header, names no version, logs no URL.
PLAIN_SERVER: dict[str, Any] = {
    "ws": "none",
    "lifespan": "off",
    "proxy_headers": False,
    "server_header": False,
    "access_log": False,
    "log_config": None,
}


def connections(trust: ssl.SSLContext, proxy: str | None) -> urllib3.PoolManager:
    options: dict[str, Any] = {"ssl_context": trust, "maxsize": 32}
    if proxy is None:
        return urllib3.PoolManager(**options)
    try:
        address = urllib3.util.parse_url(proxy)
        if not address.host:
            raise ValueError
        login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        headers = {name.title(): value for name, value in login.items()}  # Some proxies mind case.
        return urllib3.ProxyManager(
            proxy, proxy_headers=headers, proxy_ssl_context=trust, **options
        )
    except ValueError:
        raise WardsumError(
            "The proxy's address is not valid.",
            "Give it as http://[USER:PASSWORD@]HOST:PORT, or the same with https.",
        ) from None
