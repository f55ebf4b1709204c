"""Which datasets share patients, and who opted out. Owns `populations` and `opt_outs`.

Datasets that share a patient share an account. Patients and rows appear only as pseudonyms, which
the tables keep in the columns `marks` and `mark`.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from wardsum.datasite.store.database import Database

Pseudonyms = NDArray[np.int64]

NOBODY: Pseudonyms = np.empty(0, np.int64)


class Populations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def link(self, name: str, pseudonyms: Pseudonyms, same_as: str | None) -> tuple[str, set[str]]:
        """Returns the dataset's account, and those merged into it. Call `Ledger.link`."""
        pseudonyms = np.unique(pseudonyms)
        accounts = {
            row["account"]
            for row in self._database.execute("SELECT * FROM populations")
            if row["name"] in (name, same_as) or np.isin(pseudonyms, _decoded(row["marks"])).any()
        }
        account = min(accounts, default=secrets.token_hex(8))
        merged = accounts - {account}
        for table in ("populations", "opt_outs"):
            for old in merged:
                statement = f"UPDATE {table} SET account = ? WHERE account = ?"
                self._database.execute(statement, account, old)
        earlier = self._database.value("SELECT marks FROM populations WHERE name = ?", name)
        everyone = np.union1d(pseudonyms, _decoded(earlier or b""))
        self._database.execute("DELETE FROM populations WHERE name = ?", name)
        row = account, name, everyone.astype("<i8").tobytes()
        self._database.execute("INSERT INTO populations VALUES (?, ?, ?)", *row)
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
        """Whatever each dataset has ever held."""
        rows = self._database.execute("SELECT name, marks FROM populations")
        return {name: _decoded(stored) for name, stored in rows}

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


def _decoded(stored: bytes) -> Pseudonyms:
    return np.frombuffer(stored, "<i8")
