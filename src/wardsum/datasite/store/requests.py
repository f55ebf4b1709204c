"""The signed requests, and where each stands. Owns `requests` and `studies`."""

import re
import sqlite3
from collections import Counter
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal

from pydantic import AwareDatetime

from wardsum.datasite.store.database import Database
from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.protocol.identity import Card, Signed
from wardsum.record import Record
from wardsum.study.messages import OPEN, RequestState
from wardsum.study.request import REQUEST, Request


class Held(WardsumError):  # noqa: N818
    """The study may not run now. The researcher may read why."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "`wardsum site show ID` says where it stands.")


class Entry(Record):
    """A row of the inbox."""

    id: str
    kind: Literal["study", "one-off"]
    name: str
    researcher: str
    dataset: str
    received: AwareDatetime
    expires: AwareDatetime
    epsilon: float | None
    state: RequestState
    reason: str
    approved_by: str | None
    note: str
    shares_figures: bool
    held: str
    failed: bytes | None
    changes: int

    @property
    def cost(self) -> str:
        if self.epsilon is not None:
            return f"ε = {self.epsilon:.3g}"
        # One that is denied on arrival has no ε, even if it asks for noise.
        return "none spent" if self.state == "denied" else "unbounded (no noise)"

    def _repr_html_(self) -> str:
        return html("request", self)


class Requests:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.request = lru_cache(16)(self._load)

    def entries(self, *states: RequestState, limit: int = -1, offset: int = 0) -> list[Entry]:
        """The latest first."""
        only = f"WHERE state IN ({', '.join('?' * len(states))})" if states else ""
        query = f"SELECT * FROM studies {only} ORDER BY rowid DESC LIMIT ? OFFSET ?"
        return [_entry(row) for row in self._database.execute(query, *states, limit, offset)]

    def find(self, study: str) -> Entry | None:
        """By its id, or enough of its start."""
        valid = re.fullmatch(r"[0-9a-f]{4,16}", study)
        query = "SELECT * FROM studies WHERE id GLOB ?"
        rows = self._database.execute(query, f"{study}*") if valid else []
        return _entry(rows[0]) if len(rows) == 1 else None

    def entry(self, study: str) -> Entry:
        if entry := self.find(study):
            return entry
        raise WardsumError(
            f"There is no single request {study!r}.", "`wardsum site requests` lists them."
        )

    def ids(self, state: RequestState) -> set[str]:
        query = "SELECT id FROM studies WHERE state = ?"
        return {row["id"] for row in self._database.execute(query, state)}

    def counts(self) -> Counter[str]:
        rows = self._database.execute("SELECT state, count(*) FROM studies GROUP BY state")
        return Counter({row[0]: row[1] for row in rows})

    def count_pending(self, researcher: str) -> int:
        query = "SELECT count(*) FROM studies WHERE researcher = ? AND state = 'pending'"
        return int(self._database.value(query, researcher))

    def add(self, request: Request, sender: Card, epsilon: float | None) -> None:
        terms, signed = request.terms, request.signed.to_bytes()
        with self._database.transaction():
            statement = "INSERT INTO requests VALUES (?, ?, ?)"
            self._database.execute(statement, request.id, signed, sender.to_bytes())
            self._database.execute(
                "INSERT INTO studies "
                "(id, kind, name, researcher, dataset, received, expires, epsilon) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                *(request.id, terms.kind, terms.name, sender.email, terms.dataset),
                *(datetime.now(UTC).isoformat(), terms.expires.isoformat(), epsilon),
            )
            if earlier := self.predecessor(request):
                self._database.set(f"successor/{earlier.id}/{request.id}", request.id)

    def predecessor(self, request: Request) -> Entry | None:
        """A researcher can replace only their own request."""
        earlier = self.find(request.terms.replaces or "")
        return earlier if earlier and earlier.researcher == request.terms.researcher.email else None

    def successors(self, study: str) -> list[Entry]:
        return [self.entry(later) for later in self._database.settings(f"successor/{study}/")]

    def names(self) -> dict[str, str]:
        rows = self._database.execute("SELECT id, name FROM studies")
        return {row["id"]: row["name"] for row in rows}

    def set_conditions(
        self, study: str, note: str, expires: datetime, shares_figures: bool
    ) -> None:
        self._database.execute(
            "UPDATE studies SET note = ?, expires = ?, shares_figures = ? "
            "WHERE id = ? AND state = 'pending'",
            *(note, expires.isoformat(), shares_figures, study),
        )

    def change(self, study: str, **columns: object) -> None:
        """A change that the researcher is to hear of."""
        assignments = "".join(f"{column} = ?, " for column in columns)
        statement = f"UPDATE studies SET {assignments}changes = changes + 1 WHERE id = ?"
        self._database.execute(statement, *columns.values(), study)

    # The column `told` counts the changes whose status has been posted.
    def unposted(self) -> list[Entry]:
        rows = self._database.execute("SELECT * FROM studies WHERE told < changes")
        return [_entry(row) for row in rows]

    def mark_posted(self, entry: Entry) -> None:
        self._database.execute("UPDATE studies SET told = ? WHERE id = ?", entry.changes, entry.id)

    def post_again(self, study: str) -> None:
        self._database.execute("UPDATE studies SET told = 0 WHERE id = ?", study)

    def post_open_again(self) -> None:
        self._database.execute("UPDATE studies SET told = 0 WHERE state IN (?, ?)", *OPEN)

    def _load(self, study: str) -> Request:
        row = self._database.execute("SELECT signed, card FROM requests WHERE id = ?", study)[0]
        signed = Signed.model_validate_json(row["signed"])
        signed.verified(Card.model_validate_json(row["card"]), REQUEST)
        request = Request.read(signed)
        if request.id != study:
            raise Held("The stored request was changed.")
        return request


def _entry(row: sqlite3.Row) -> Entry:
    return Entry.model_validate({name: row[name] for name in Entry.model_fields})
