"""Whom each request without noise rested on. Owns `footprints` and `footprint_users`."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.data.distinct import count_distinct, is_among
from wardsum.data.scratch import by_batch, chosen_rows, kept
from wardsum.datasite.store.database import Database, integer_bytes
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
        order = kept(np.lexsort((patients, rows)))
        rows = by_batch(rows.take, order)

        def numbered(own: Pseudonyms, places: NDArray[np.int64]) -> Pseudonyms:
            return own + places - np.searchsorted(rows, own)

        return cls(
            by_batch(numbered, rows, np.arange(len(rows))),
            by_batch(patients.take, order),
            used[order],
        )

    def distance(self, other: "Footprint") -> int:
        """How few patients tell the two apart. It is 0 if both ask for the same records."""
        asked = self._differing(other)
        # Patients whom both methods drop must not make up the numbers.
        return min(asked, self._used_part()._differing(other._used_part()) or asked)

    def _used_part(self) -> "Footprint":
        rows, patients = chosen_rows(self.rows, self.used), chosen_rows(self.patients, self.used)
        return Footprint(rows, patients, self.used[self.used])

    def _differing(self, other: "Footprint") -> int:
        """By presence or by record, as a new column changes every record, and new ids everyone."""
        both = (self, other), (other, self)
        absent = (one.patients[_absent(one.patients, two.patients)] for one, two in both)
        by_presence = sum(map(count_distinct, absent))
        changed = [one.patients[_absent(one.rows, two.rows)] for one, two in both]
        by_record = count_distinct(np.concatenate(changed))
        return min(by_presence or by_record, by_record)

    @property
    def columns(self) -> list[NDArray[Any]]:
        return [self.rows, self.patients, self.used]

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in integer_bytes(self.columns):
            digest.update(piece)
        return digest.digest()


def _absent(values: Pseudonyms, among: Pseudonyms) -> NDArray[np.bool_]:
    return ~is_among(values, np.sort(among))


class Footprints:
    """Most studies of a dataset share one footprint, which is stored once."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def keep(self, study: str, footprint: Footprint) -> None:
        with self._database.transaction():
            if not self._row_of(digest := footprint.digest):
                self._database.insert_integers("footprints", "content", footprint.columns, digest)
            self._database.execute("REPLACE INTO footprint_users VALUES (?, ?)", study, digest)

    def digests(self) -> dict[str, bytes]:
        """By study."""
        rows = self._database.execute("SELECT study, digest FROM footprint_users")
        return {row["study"]: row["digest"] for row in rows}

    def distance(self, footprint: Footprint, digest: bytes) -> int:
        """From a stored one."""
        return 0 if footprint.digest == digest else footprint.distance(self.read(digest))

    def read(self, digest: bytes) -> Footprint:
        whole = self._database.integers("footprints", "content", self._row_of(digest))
        rows, patients, used = whole.reshape(3, -1)
        return Footprint(rows, patients, used.astype(bool))

    def _row_of(self, digest: bytes) -> int:
        """0 if there is none."""
        return self._database.value("SELECT rowid FROM footprints WHERE digest = ?", digest) or 0
