"""Sites that are the whole difference between two cohorts. Owns `set_apart`."""

from wardsum.datasite.store.database import Database
from wardsum.record import Record


class SetApart(Record):
    """`witness` was in both `study` and `earlier`, and so knows that only `site` differs.

    This site is one of the two. As the witness it posts a notice; as `site`, its owner's agreement.
    """

    study: str
    site: str
    witness: str
    earlier: str
    agreed: bool = False
    posted: bool = False


class SitesSetApart:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, case: SetApart) -> None:
        statement = "INSERT OR IGNORE INTO set_apart VALUES (?, ?, ?, ?, ?, ?)"
        self._database.execute(statement, *dict(case).values())

    def of(self, study: str) -> list[SetApart]:
        return self._select("study = ?", study)

    def unposted(self, own: str) -> list[SetApart]:
        return self._select("NOT posted AND (witness = ? OR agreed)", own)

    def mark_posted(self, case: SetApart) -> None:
        statement = "UPDATE set_apart SET posted = 1 WHERE (study, site, witness) = (?, ?, ?)"
        self._database.execute(statement, case.study, case.site, case.witness)

    def post_again(self, study: str) -> None:
        self._database.execute("UPDATE set_apart SET posted = 0 WHERE study = ?", study)

    def agree(self, study: str, site: str) -> None:
        statement = "UPDATE set_apart SET agreed = 1 WHERE study = ? AND site = ?"
        self._database.execute(statement, study, site)

    def drop(self, case: SetApart) -> None:
        statement = "DELETE FROM set_apart WHERE (study, site, witness) = (?, ?, ?)"
        self._database.execute(statement, case.study, case.site, case.witness)

    def _select(self, condition: str, value: str) -> list[SetApart]:
        rows = self._database.execute(f"SELECT * FROM set_apart WHERE {condition}", value)
        return [SetApart.model_validate(dict(row)) for row in rows]
