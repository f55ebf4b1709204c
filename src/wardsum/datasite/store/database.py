"""The site's one SQLite database. A transaction is durable when its block ends."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.scratch import batches, bytes_of, gathered
from wardsum.errors import WardsumError

# Only the module that owns a table runs SQL on it; this one owns `settings`.
# Entry n takes a database from format n to n + 1.
_MIGRATIONS = [
    """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE datasets (name TEXT PRIMARY KEY, entry BLOB NOT NULL);
    CREATE TABLE populations (account TEXT NOT NULL, name TEXT NOT NULL, marks BLOB NOT NULL);
    CREATE TABLE opt_outs (account TEXT NOT NULL, mark INTEGER NOT NULL);
    CREATE TABLE charges (study TEXT PRIMARY KEY, account TEXT NOT NULL, entry BLOB NOT NULL);
    CREATE TABLE requests (id TEXT PRIMARY KEY, signed BLOB NOT NULL, card BLOB NOT NULL);
    CREATE TABLE studies (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, researcher TEXT NOT NULL, dataset TEXT NOT NULL,
        received TEXT NOT NULL, expires TEXT NOT NULL, epsilon REAL,
        state TEXT NOT NULL DEFAULT 'pending', reason TEXT NOT NULL DEFAULT '',
        approved_by TEXT, note TEXT NOT NULL DEFAULT '', shares_figures INTEGER NOT NULL DEFAULT 0,
        kind TEXT NOT NULL, held TEXT NOT NULL DEFAULT '', failed BLOB,
        changes INTEGER NOT NULL DEFAULT 1, told INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX studies_by_state ON studies (state);
    CREATE TABLE releases (
        study TEXT, fit INTEGER, stage INTEGER, round INTEGER, attempt INTEGER,
        input BLOB NOT NULL, failure TEXT, PRIMARY KEY (study, fit, stage, round, attempt)
    ) WITHOUT ROWID;
    CREATE TABLE outbox (study TEXT PRIMARY KEY, input BLOB NOT NULL, payload BLOB NOT NULL);
    CREATE TABLE audit (
        number INTEGER PRIMARY KEY, study TEXT, entry BLOB NOT NULL, signature BLOB NOT NULL
    );
    CREATE INDEX audit_by_study ON audit (study);
    """,
    """
    CREATE TABLE alerts (
        kind TEXT, study TEXT, researcher TEXT NOT NULL, text TEXT NOT NULL,
        cleared INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (kind, study)
    );
    """,
    """
    CREATE TABLE checkpoints (
        study TEXT, name TEXT, content BLOB NOT NULL, PRIMARY KEY (study, name)
    );
    """,
    """
    CREATE TABLE footprints (digest BLOB PRIMARY KEY, content BLOB NOT NULL);
    CREATE TABLE footprint_users (study TEXT PRIMARY KEY, digest BLOB NOT NULL);
    CREATE TABLE set_apart (
        study TEXT, site TEXT, witness TEXT, earlier TEXT NOT NULL,
        agreed INTEGER NOT NULL, posted INTEGER NOT NULL, PRIMARY KEY (study, site, witness)
    );
    """,
]


_MAX_BLOB_BYTES = 999_000_000  # SQLite's limit on a row is a billion


def integer_bytes(arrays: Sequence[NDArray[Any]]) -> Iterator[memoryview]:
    return (bytes_of(own[rows].astype("<i8")) for own in arrays for rows in batches(len(own)))


class Database:
    def __init__(self, path: Path | None) -> None:
        """Without a path it lives in memory, for the simulator."""
        self._lock = threading.RLock()
        self._after_commit: list[Callable[[], None]] = []
        self._connection = sqlite3.connect(
            path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False
        )
        self._connection.row_factory = sqlite3.Row
        # A new file's pages are large, which halves the work of recording a round.
        self.execute("PRAGMA page_size = 16384")
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = FULL")
        if self.value("PRAGMA user_version") != len(_MIGRATIONS):
            self._migrate(path)

    def _migrate(self, path: Path | None) -> None:
        with self.transaction():
            if (version := self.value("PRAGMA user_version")) > len(_MIGRATIONS):
                raise WardsumError(f"A later Wardsum wrote {path}.", "Upgrade Wardsum.")
            for statement in ";".join(_MIGRATIONS[version:]).split(";"):
                self.execute(statement)
            self.execute(f"PRAGMA user_version = {len(_MIGRATIONS)}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The one writer, among threads and processes alike. Inner blocks join the outer."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE")
            self._after_commit.clear()
            with self._connection:
                yield
            actions, self._after_commit = self._after_commit, []
            for action in actions:
                action()

    def after_commit(self, action: Callable[[], None]) -> None:
        if action not in self._after_commit:
            self._after_commit.append(action)

    def execute(self, statement: str, *values: object) -> list[sqlite3.Row]:
        with self._lock:
            return self._connection.execute(statement, values).fetchall()

    def value(self, statement: str, *values: object) -> Any:
        """The first cell, or None."""
        rows = self.execute(statement, *values)
        return rows[0][0] if rows else None

    def integers(self, table: str, column: str, row: int) -> NDArray[np.int64]:
        """A blob of them, which may be too large to hold. `row` is its rowid."""
        with self._lock, self._connection.blobopen(table, column, row, readonly=True) as blob:
            pieces = (blob.read(8 * (rows.stop - rows.start)) for rows in batches(len(blob) // 8))
            return gathered((np.frombuffer(piece, "<i8") for piece in pieces), len(blob) // 8)

    def insert_integers(
        self, table: str, column: str, arrays: Sequence[NDArray[Any]], *values: object
    ) -> None:
        """A row of `values`, whose last `column` is the arrays in turn, as one blob."""
        if (size := 8 * sum(map(len, arrays))) > _MAX_BLOB_BYTES:
            raise WardsumError(
                "This dataset has had more rows than the site's database can record.",
                "Add it under a new name, or with fewer rows.",
            )
        statement = f"INSERT INTO {table} VALUES ({'?, ' * len(values)}zeroblob(?))"
        with self.transaction():
            self.execute(statement, *values, size)
            row = self.value("SELECT last_insert_rowid()")
            with self._connection.blobopen(table, column, row) as blob:
                for piece in integer_bytes(arrays):
                    blob.write(piece)

    def setting(self, name: str) -> str:
        return str(self.value("SELECT value FROM settings WHERE name = ?", name) or "")

    def set(self, name: str, value: str) -> None:
        self.execute("REPLACE INTO settings VALUES (?, ?)", name, value)

    def settings(self, prefix: str) -> list[str]:
        rows = self.execute("SELECT value FROM settings WHERE name GLOB ?", f"{prefix}*")
        return [row["value"] for row in rows]

    def check(self) -> None:
        if (verdict := self.value("PRAGMA quick_check")) != "ok":
            raise sqlite3.DatabaseError(verdict)

    def copy_to(self, path: Path) -> None:
        """One consistent state, whoever else is writing."""
        with self._lock, closing(sqlite3.connect(path)) as copy:
            self._connection.backup(copy)

    def close(self) -> None:
        with self._lock:
            self._connection.close()
