"""Which datasets share patients, and who opted out. Owns `populations` and `opt_outs`.

Datasets that share a patient share an account. Patients and rows appear only as pseudonyms, which
the tables keep in the columns `marks` and `mark`.
"""

import secrets
import sqlite3
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from wardsum.data.distinct import distinct, is_among
from wardsum.datasite.store.database import Database

Pseudonyms = NDArray[np.int64]

NOBODY: Pseudonyms = np.empty(0, np.int64)


class Populations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def link(self, name: str, pseudonyms: Pseudonyms, same_as: str | None) -> tuple[str, set[str]]:
        """Returns the dataset's account, and those merged into it. Call `Ledger.link`."""
        pseudonyms, stored = distinct(pseudonyms), self._stored()
        accounts = {
            row["account"]
            for row in stored
            if row["name"] in (name, same_as) or is_among(pseudonyms, self._marks(row)).any()
        }
        account = min(accounts, default=secrets.token_hex(8))
        merged = accounts - {account}
        for table in ("populations", "opt_outs"):
            for old in merged:
                statement = f"UPDATE {table} SET account = ? WHERE account = ?"
                self._database.execute(statement, account, old)
        if earlier := [self._marks(row) for row in stored if row["name"] == name]:
            pseudonyms = distinct(pseudonyms, *earlier)
        self._database.execute("DELETE FROM populations WHERE name = ?", name)
        self._database.insert_integers("populations", "marks", [pseudonyms], account, name)
        return account, merged

    def account(self, dataset: str) -> str | None:
        query = "SELECT account FROM populations WHERE name = ?"
        account: str | None = self._database.value(query, dataset)
        return account

    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The dataset names of each account."""
        names = defaultdict[str, list[str]](list)
        for account, name in self._database.execute("SELECT account, name FROM populations"):
            names[account].append(name)
        return tuple(map(tuple, names.values()))

    def all(self) -> dict[str, Pseudonyms]:
        """Whatever each dataset has ever held, in rising order."""
        return {row["name"]: self._marks(row) for row in self._stored()}

    def opt_out(self, dataset: str, patients: Collection[int]) -> int:
        """Returns how many of them had not opted out before."""
        with self._database.transaction():
            account, fresh = self.account(dataset), set(patients) - self.opted_out(dataset)
            for patient in fresh:
                self._database.execute("INSERT INTO opt_outs VALUES (?, ?)", account, patient)
        return len(fresh)

    def opted_out(self, dataset: str) -> set[int]:
        query = "SELECT mark FROM opt_outs WHERE account = ?"
        return {row[0] for row in self._database.execute(query, self.account(dataset))}

    def count_opt_outs(self, dataset: str) -> int:
        query = "SELECT count(*) FROM opt_outs WHERE account = ?"
        return int(self._database.value(query, self.account(dataset)))

    def _stored(self) -> list[sqlite3.Row]:
        return self._database.execute("SELECT rowid, account, name FROM populations")

    def _marks(self, row: sqlite3.Row) -> Pseudonyms:
        return self._database.integers("populations", "marks", row["rowid"])
