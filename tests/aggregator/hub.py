"""A real aggregator process on loopback, and parties enrolled with it."""

import itertools
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx
import numpy as np

from wardsum.aggregator.home import SETTINGS, Aggregator
from wardsum.aggregator.settings import Limits
from wardsum.crypto.adder import IntegerAdder
from wardsum.protocol import wire
from wardsum.protocol.party import Party

WORDS = IntegerAdder(block_bytes=4)

SERVE = """
import sys
from wardsum.aggregator.home import Aggregator
Aggregator.open(sys.argv[1]).serve(ready=lambda: print("ready", flush=True))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def words(seed, count):
    return np.random.default_rng(seed).integers(0, 2**32, count, dtype="<u4")


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Member:
    def __init__(self, party, board):
        self.party, self.board = party, board
        self.identity, self.card, self.email = party.identity, party.card, party.card.email


class Hub(ExitStack):
    def __init__(self, folder, limits=None, **options):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.aggregator = Aggregator.create(folder / "aggregator", self.url, **options)
        self.home = self.aggregator.home
        self.limit(**limits or {})
        self._numbers = itertools.count()

    def limit(self, **limits):
        settings = self.aggregator.settings.model_copy(update={"limits": Limits(**limits)})
        settings.write(self.home / SETTINGS)
        return self

    def start(self, prelude=""):
        command = [sys.executable, "-c", prelude + SERVE, self.home]
        self.process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(self.process.kill)
        assert self.process.stdout.readline() == b"ready\n"
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def party(self, role="site", email=None):
        number = next(self._numbers)
        email = email or f"{role}{number:03}@example.org"
        return Party.create(self.folder / str(number), name="St Olav", email=email, role=role)

    def member(self, role="site", party=None, **route):
        party = party or self.party(role)
        party.join(self.aggregator.invite(party.card.email, party.card.role), **route)
        return Member(party, self.enter_context(party.board()))

    def trust(self):
        return ssl.create_default_context(cafile=self.aggregator.cert)

    def http(self, identity=None):
        """A client without the board's manners."""
        token = identity and wire.Token.issue(identity, self.url)
        headers = {"authorization": f"Bearer {token}"} if token else {}
        client = httpx.Client(
            base_url=self.url, verify=self.trust(), headers=headers, trust_env=False, timeout=30
        )
        return self.enter_context(client)

    def connection(self):
        plain = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        return self.enter_context(self.trust().wrap_socket(plain, server_hostname="127.0.0.1"))

    def begin(self, identity, target, length, start=b""):
        """A PUT that has announced `length` bytes and sent only `start`."""
        line = self.connection()
        token = wire.Token.issue(identity, self.url)
        head = f"PUT {target} HTTP/1.1\r\nhost: hub\r\nauthorization: Bearer {token}\r\n"
        line.sendall(f"{head}content-length: {length}\r\n\r\n".encode() + start)
        return line

    def metric(self, name):
        lines = httpx.get(f"{self.url}/metrics", verify=self.trust(), trust_env=False).iter_lines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def blobs(self):
        return set((self.home / "blobs").iterdir())
