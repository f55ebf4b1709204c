"""Connecting to SQLite or PostgreSQL, and bringing the schema up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from wardsum.errors import WardsumError

REVISION = "0001"


def connect(home: Path, url: str | None) -> Engine:
    engine = _postgres(url) if url else _sqlite(home / "aggregator.sqlite")
    with transaction(engine) as db:
        # Importing Alembic would double the time of a short command.
        if _revision(db) != REVISION:
            _migrate(db)
    return engine


@contextmanager
def transaction(engine: Engine) -> Iterator[Connection]:
    try:
        with engine.begin() as db:
            yield db
    except DBAPIError as error:
        raise WardsumError(
            f"The aggregator's database failed: {error.orig}",
            "Check that the disk has room and, with PostgreSQL, that the server runs and the URL "
            "is right.",
        ) from None


def _sqlite(path: Path) -> Engine:
    path.touch(0o600)
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": 30, "isolation_level": None},
    )

    @event.listens_for(engine, "connect")
    def prepare(connection: sqlite3.Connection, _: object) -> None:
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"
        )

    @event.listens_for(engine, "begin")
    def begin(db: Connection) -> None:
        # The operator's commands write too, and a reader cannot wait its turn to become a writer.
        db.exec_driver_sql("BEGIN IMMEDIATE")

    return engine


def _postgres(url: str) -> Engine:
    try:
        parsed = make_url(url)
        if parsed.get_backend_name() not in ("postgres", "postgresql"):
            raise ValueError
        return create_engine(parsed.set(drivername="postgresql+psycopg"))
    except (ArgumentError, ValueError):
        raise WardsumError(
            "The database URL is not a PostgreSQL URL.",
            "Give postgresql://USER:PASSWORD@HOST/NAME, or none to use SQLite.",
        ) from None
    except ImportError:
        raise WardsumError(
            "The PostgreSQL driver is not installed.",
            "Run `pip install '.[postgres]'` in the Wardsum folder.",
        ) from None


def _revision(db: Connection) -> object:
    versioned = inspect(db).has_table("alembic_version")
    return db.scalar(text("SELECT version_num FROM alembic_version")) if versioned else None


def _migrate(db: Connection) -> None:
    from alembic import command, config, util

    setup = config.Config(attributes={"connection": db})
    setup.set_main_option("script_location", "wardsum.aggregator:migrations")
    try:
        command.upgrade(setup, "head")
    except util.CommandError as error:
        raise WardsumError(
            f"This release cannot use the aggregator's database: {error}",
            "If a newer release wrote it, install that release.",
        ) from None
