"""Who decided what, and every release: a signed chain of hashes."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import AwareDatetime, JsonValue

from wardsum.datasite.store.database import Database
from wardsum.errors import WardsumError
from wardsum.files import replacing, write_durably
from wardsum.record import Record, explained

_PAGE = 5000
_TAMPERED = "Keep the folder as it is, and compare it with a backup or an earlier export."


class Entry(Record):
    format: Literal[1] = 1
    number: int
    time: AwareDatetime
    actor: str
    action: str
    study: str | None
    details: dict[str, JsonValue]
    previous: str


class Head(Record):
    """The end of the chain. A copy kept elsewhere shows whether its tail was cut."""

    number: int = 0
    hash: str = ""


class _SignedHead(Record):
    format: Literal[1] = 1
    head: Head
    signature: bytes


def _hash(entry: bytes) -> str:
    return hashlib.sha256(entry).hexdigest()


class Audit:
    def __init__(self, database: Database, seed: bytes, head_file: Path | None = None) -> None:
        self._database, self._head_file = database, head_file
        self._key = Ed25519PrivateKey.from_private_bytes(seed)

    def add(self, actor: str, action: str, study: str | None = None, **details: JsonValue) -> None:
        """Call it inside the transaction that makes the change, so both last or neither does."""
        with self._database.transaction():
            head = self.head()
            entry = Entry(
                number=head.number + 1,
                time=datetime.now(UTC),
                actor=actor,
                action=action,
                study=study,
                details=details,
                previous=head.hash,
            ).to_bytes()
            row = head.number + 1, study, entry, self._key.sign(entry)
            self._database.execute("INSERT INTO audit VALUES (?, ?, ?, ?)", *row)
            self._database.after_commit(self._keep_head)

    def head(self) -> Head:
        number = self._database.value("SELECT max(number) FROM audit") or 0
        return Head(number=number, hash=self._hash_at(number))

    def reaches(self, head: Head) -> bool:
        return head.hash == self._hash_at(head.number)

    def entries(
        self,
        *,
        study: str | None = None,
        before: int | None = None,
        limit: int = 100,
        where: Callable[[Entry], bool] | None = None,
    ) -> list[Entry]:
        """The latest first."""
        with explained("The audit log", _TAMPERED):
            latest = self._backwards(study, before or 2**62, _PAGE if where else limit)
            return list(islice(filter(where, latest), limit if limit >= 0 else None))

    def _backwards(self, study: str | None, before: int, at_once: int) -> Iterator[Entry]:
        only, values = ("AND study = ?", [study]) if study else ("", [])
        query = f"SELECT * FROM audit WHERE number < ? {only} ORDER BY number DESC LIMIT ?"
        while rows := self._database.execute(query, before, *values, at_once):
            yield from (Entry.model_validate_json(row["entry"]) for row in rows)
            before = rows[-1]["number"]

    def latest(self, study: str, action: str) -> Entry | None:
        found = self.entries(study=study, limit=1, where=lambda entry: entry.action == action)
        return found[0] if found else None

    def verify(self) -> int:
        """Check every signature and link, and the end against the head file. Count the entries."""
        kept, previous, count = self.kept_head(), "", 0
        for count, (number, study, entry, signature) in enumerate(self._rows(), 1):
            signed = Entry.model_validate_json(entry) if self._signed(entry, signature) else None
            if signed and (number, signed.previous) != (count, previous):
                raise WardsumError(f"Audit entry {count} was removed or moved.", _TAMPERED)
            # The row's own `study` is unsigned, and decides what a filtered view shows.
            if not signed or signed.study != study:
                raise WardsumError(f"Audit entry {number} was edited.", _TAMPERED)
            previous = _hash(entry)
        if kept is None:
            raise WardsumError(f"{self._head_file} is missing or was edited.", _TAMPERED)
        self.require(kept)
        return count

    def require(self, head: Head) -> None:
        if not self.reaches(head):
            cause = f"The audit log once reached an entry {head.number} that it no longer holds."
            raise WardsumError(cause, _TAMPERED)

    def export(self, path: Path, where: Callable[[Entry], bool] | None = None) -> None:
        """JSON lines: the public key, then each entry's exact text with its Ed25519 signature."""
        key = self._key.public_key().public_bytes_raw().hex()
        heading = {"format": 1, "public_key": key} | ({"filtered": True} if where else {})
        with replacing(path) as file, explained("The audit log", _TAMPERED):
            file.write(json.dumps(heading).encode() + b"\n")
            for _, _, entry, signature in self._rows():
                if where and not where(Entry.model_validate_json(entry)):
                    continue
                line = {"entry": entry.decode(errors="replace"), "signature": signature.hex()}
                file.write(json.dumps(line).encode() + b"\n")

    def kept_head(self) -> Head | None:
        try:
            assert self._head_file
            kept = _SignedHead.model_validate_json(self._head_file.read_bytes())
        except (OSError, ValueError):
            return None
        return kept.head if self._signed(kept.head.to_bytes(), kept.signature) else None

    def accept_head(self) -> None:
        """Take the log's present end as the true one."""
        assert self._head_file
        head = self.head()
        signed = _SignedHead(head=head, signature=self._key.sign(head.to_bytes()))
        write_durably(self._head_file, signed.to_bytes())

    def _keep_head(self) -> None:
        if self._head_file is None:
            return
        # The entry is durable already. If the disk is full, the next one moves the head on.
        with suppress(OSError, sqlite3.Error), self._database.transaction():
            # Never paper over a cut: the file then stays as evidence.
            if (kept := self.kept_head()) and self.reaches(kept):
                self.accept_head()

    def _hash_at(self, number: int) -> str:
        query = "SELECT CAST(entry AS BLOB) FROM audit WHERE number = ?"
        return _hash(entry) if (entry := self._database.value(query, number)) else ""

    def _signed(self, content: bytes, signature: bytes) -> bool:
        try:
            self._key.public_key().verify(signature, content)
        except InvalidSignature:
            return False
        return True

    def _rows(self) -> Iterator[tuple[int, str | None, bytes, bytes]]:
        last = -(2**63)
        while rows := self._database.execute(
            "SELECT number, study, CAST(entry AS BLOB), CAST(signature AS BLOB) FROM audit "
            "WHERE number > ? ORDER BY number LIMIT ?",
            last,
            _PAGE,
        ):
            yield from map(tuple, rows)
            last = rows[-1][0]
