"""The aggregator as its operator sees it."""

import secrets
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from sqlalchemy import Connection, Engine

from wardsum.aggregator import members
from wardsum.aggregator.database import connect, transaction
from wardsum.aggregator.settings import DAY, Settings
from wardsum.errors import WardsumError
from wardsum.files import locked, private_folder
from wardsum.protocol.identity import Card, checked_email
from wardsum.protocol.invitation import Invitation
from wardsum.record import explained

INVITATION_DAYS = 7
SETTINGS = "aggregator.toml"


class Aggregator:
    def __init__(self, home: Path, settings: Settings) -> None:
        self.home = home
        self.settings = settings
        self.url = settings.url
        self.cert = home / (settings.cert or "certificate.pem")
        self.key = home / (settings.key or "certificate.key")

    @classmethod
    def create(
        cls,
        home: Path,
        url: str,
        cert: Path | None = None,
        key: Path | None = None,
        database: str | None = None,
    ) -> Self:
        from wardsum.aggregator import certificate

        home = Path(home).absolute()
        if (home / SETTINGS).exists():
            raise WardsumError(
                f"{home} is already initialised.", f"Edit {SETTINGS} there, or use another --home."
            )
        if (cert is None) != (key is None):
            raise WardsumError(
                "A certificate and its key go together.",
                "Give both --cert and --key, or neither to have them generated.",
            )
        cert, key = (Path(path).absolute() if path else None for path in (cert, key))
        with explained("The aggregator's address", "Give --url https://HOST:PORT, with no path."):
            aggregator = cls(home, Settings(url=url, cert=cert, key=key, database=database))
        private_folder(home).chmod(0o700)
        if cert is None:
            host = urlsplit(aggregator.url).hostname or ""
            certificate.generate(host, aggregator.cert, aggregator.key)
        certificate.server_context(aggregator.cert, aggregator.key)
        if aggregator.roster():
            raise WardsumError(
                "The database already holds another aggregator's members.", "Use an empty database."
            )
        aggregator.settings.write(home / SETTINGS)  # last, so that a failed attempt can be repeated
        return aggregator

    @classmethod
    def open(cls, home: Path) -> Self:
        home = Path(home).absolute()
        if not (home / SETTINGS).exists():
            raise WardsumError(
                f"There is no aggregator in {home}.",
                "Run `wardsum aggregator init`, or name the right folder with --home.",
            )
        return cls(home, Settings.read(home / SETTINGS))

    def invite(self, email: str, role: str, days: float = INVITATION_DAYS) -> str:
        """A one-time invitation. If the party is a member, using it replaces the party's key."""
        if not 0 < days <= 365:
            raise WardsumError("An invitation lasts up to 365 days.", "Give --days in that range.")
        pinned = None if self.settings.cert else ssl.PEM_cert_to_DER_cert(self.cert.read_text())
        with explained("The invitation", "Give --role site or --role researcher."):
            invitation = Invitation.model_validate(
                {
                    "url": self.url,
                    "email": checked_email(email),
                    "role": role,
                    "token": secrets.token_bytes(32),
                    "certificate": pinned,
                }
            )
        with self._transaction() as db:
            members.invite(db, invitation.email, role, invitation.token, time.time() + days * DAY)
        return invitation.to_text()

    def roster(self) -> list[Card]:
        with self._transaction() as db:
            return members.cards(db)

    def remove(self, email: str) -> None:
        """Shut a party out from its next request on, and drop its invitation, slots and sums."""
        with self._transaction() as db:
            if not members.remove(db, checked_email(email)):
                raise WardsumError(
                    f"{email} is neither a member nor invited.",
                    "`wardsum aggregator roster` lists the members.",
                )

    def serve(
        self,
        bind: str | None = None,
        ready: Callable[[], None] = lambda: None,
        auxiliary: bool = False,
    ) -> None:
        """Serve until SIGTERM or SIGINT. `ready` is called once requests are being answered."""
        from wardsum.aggregator import certificate, server
        from wardsum.aggregator.service import Service
        from wardsum.aggregator.store import Store

        tls = certificate.server_context(self.cert, self.key)
        busy = WardsumError(f"An aggregator already serves {self.home}.", "Stop that one first.")
        with (
            locked(self.home / "serve.lock", busy),
            self._engine() as engine,
            server.listen(self.url, bind) as listener,
        ):
            store = Store(engine, self.home / "blobs")
            try:
                server.Server(Service(self.settings, store, auxiliary), tls, ready).run([listener])
            finally:
                store.close()

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        engine = connect(self.home, self.settings.database)
        try:
            yield engine
        finally:
            engine.dispose()

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._engine() as engine, transaction(engine) as db:
            yield db
