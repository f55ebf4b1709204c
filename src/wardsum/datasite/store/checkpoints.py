"""A site's own copy of a running study's state. Owns `checkpoints`.

It holds sums that only sites may open, so nothing shows or logs it, and it goes with the study.
"""

from wardsum.datasite.store.database import Database
from wardsum.learning.tensors import Tensors, pack, unpack

_HEADER = ""


class Checkpoints:
    def __init__(self, database: Database, study: str) -> None:
        self._database, self._study = database, study
        self._stored: Tensors = {}

    def load(self) -> tuple[bytes | None, Tensors]:
        query = "SELECT name, content FROM checkpoints WHERE study = ?"
        contents = {
            row["name"]: row["content"] for row in self._database.execute(query, self._study)
        }
        header = contents.pop(_HEADER, None)
        self._stored = {name: unpack(content)["tensor"] for name, content in contents.items()}
        return header, dict(self._stored)

    def save(self, header: bytes, tensors: Tensors) -> None:
        """Within a transaction. No tensor is changed in place, so only new ones are written."""
        for name in self._stored.keys() - tensors.keys():
            statement = "DELETE FROM checkpoints WHERE study = ? AND name = ?"
            self._database.execute(statement, self._study, name)
        self._write(_HEADER, header)
        for name, tensor in tensors.items():
            if self._stored.get(name) is not tensor:
                self._write(name, pack({"tensor": tensor}))

        def remember() -> None:
            self._stored = tensors

        self._database.after_commit(remember)

    def delete(self) -> None:
        self._database.execute("DELETE FROM checkpoints WHERE study = ?", self._study)

    def _write(self, name: str, content: bytes) -> None:
        statement = "REPLACE INTO checkpoints VALUES (?, ?, ?)"
        self._database.execute(statement, self._study, name, content)
