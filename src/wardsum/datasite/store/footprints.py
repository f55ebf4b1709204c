"""Whom each request without noise rested on. Owns `footprints` and `footprint_users`."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from wardsum.datasite.store.database import Database
from wardsum.datasite.store.populations import Pseudonyms


@dataclass(frozen=True, eq=False)
class Footprint:
    """For each row: pseudonyms of its content and its patient, and whether the method used it."""

    rows: Pseudonyms
    patients: Pseudonyms
    used: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: Pseudonyms, patients: Pseudonyms, used: NDArray[np.bool_]) -> Self:
        """Equal rows are numbered, so that one more or fewer of them is a difference."""
        order = np.lexsort((patients, rows))
        rows = rows[order]
        repeats = np.arange(len(rows)) - np.searchsorted(rows, rows)
        return cls(rows + repeats, patients[order], used[order])

    def distance(self, other: "Footprint") -> int:
        """How few patients tell the two apart. It is 0 if both ask for the same records."""
        asked = self._differing(other)
        # Patients whom both methods drop must not make up the numbers.
        return min(asked, self._used_part()._differing(other._used_part()) or asked)

    def _used_part(self) -> "Footprint":
        return Footprint(self.rows[self.used], self.patients[self.used], self.used[self.used])

    def _differing(self, other: "Footprint") -> int:
        """By presence or by record, as a new column changes every record, and new ids everyone."""
        by_presence = np.setxor1d(self.patients, other.patients)
        by_record = np.union1d(
            self.patients[~np.isin(self.rows, other.rows)],
            other.patients[~np.isin(other.rows, self.rows)],
        )
        return min(len(by_presence) or len(by_record), len(by_record))


class Footprints:
    """Most studies of a dataset share one footprint, which is stored once."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def keep(self, study: str, footprint: Footprint) -> None:
        columns = [footprint.rows, footprint.patients, footprint.used]
        content = np.stack(columns).astype("<i8").tobytes()
        digest = hashlib.sha256(content).digest()
        with self._database.transaction():
            statement = "INSERT OR IGNORE INTO footprints VALUES (?, ?)"
            self._database.execute(statement, digest, content)
            self._database.execute("REPLACE INTO footprint_users VALUES (?, ?)", study, digest)

    def digests(self) -> dict[str, bytes]:
        """By study."""
        rows = self._database.execute("SELECT study, digest FROM footprint_users")
        return {row["study"]: row["digest"] for row in rows}

    def read(self, digest: bytes) -> Footprint:
        content = self._database.value("SELECT content FROM footprints WHERE digest = ?", digest)
        rows, patients, used = np.frombuffer(content, "<i8").reshape(3, -1)
        return Footprint(rows, patients, used.astype(bool))
