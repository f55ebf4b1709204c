"""Servers on loopback: a webhook and a mail server that keep what they are sent, and a proxy."""

import json
import queue
import socket
import threading
from contextlib import closing, contextmanager
from email import message_from_bytes, policy
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller


@contextmanager
def webhook(status=lambda: 204, tls=None):
    received = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status())
            self.end_headers()

        def log_message(self, *_):
            pass

    with _serving(Handler, tls) as address:
        yield f"{address}/secret-hook", received


@contextmanager
def _serving(handler, tls):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def mail_server(**options):
    received = queue.Queue()

    class Handler:
        async def handle_DATA(self, server, session, envelope):  # noqa: N802
            received.put(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Controller(Handler(), "127.0.0.1", port, ready_timeout=60, **options)
    server.start()
    try:
        yield f"127.0.0.1:{port}", received
    finally:
        server.stop()


@contextmanager
def https_proxy(tls):
    """It ends TLS and, as nginx does by default, names the server behind it as the Host."""
    behind = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name: text for name, text in self.headers.items() if name.lower() != "host"}
            with closing(HTTPConnection(*behind)) as server:
                server.request(self.command, self.path, body, headers)
                reply = server.getresponse()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.read())

        do_POST = do_GET  # noqa: N815

    with _serving(Handler, tls) as address:
        yield address, behind
