"""What an owner must hear of, kept until they clear it. Owns `alerts`."""

import logging
from typing import Literal

from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.database import Database
from wardsum.record import Record
from wardsum.text import visible

log = logging.getLogger("wardsum.site")


class Alert(Record):
    kind: Literal["breach", "set-apart"]
    study: str
    researcher: str
    text: str


def breach(study: str, researcher: str, why: str) -> Alert:
    text = (
        f"Study {study} was ended: {why.rstrip('.')}. Its ε may not hold, so the ledger counts it "
        "as unbounded. Nothing is approved automatically until this alert is cleared."
    )
    return Alert(kind="breach", study=study, researcher=researcher, text=text)


class Alerts:
    def __init__(self, database: Database, audit: Audit) -> None:
        self._database, self._audit = database, audit

    def add(self, alert: Alert) -> None:
        """Once for each kind and study, even after it was cleared."""
        with self._database.transaction():
            query = "SELECT 1 FROM alerts WHERE kind = ? AND study = ?"
            if not self._database.value(query, alert.kind, alert.study):
                log.warning("%s", visible(alert.text))
                row = alert.kind, alert.study, alert.researcher, alert.text
                self._database.execute("INSERT INTO alerts VALUES (?, ?, ?, ?, 0)", *row)
                self._audit.add("site", "alert", alert.study, kind=alert.kind, text=alert.text)

    def open(self) -> list[Alert]:
        query = "SELECT kind, study, researcher, text FROM alerts WHERE NOT cleared ORDER BY rowid"
        return [Alert.model_validate(dict(row)) for row in self._database.execute(query)]

    def clear(self, study: str | None, actor: str) -> list[Alert]:
        """One study's, or all."""
        with self._database.transaction():
            cleared = [alert for alert in self.open() if study in (None, alert.study)]
            for alert in cleared:
                statement = "UPDATE alerts SET cleared = 1 WHERE kind = ? AND study = ?"
                self._database.execute(statement, alert.kind, alert.study)
                self._audit.add(actor, "alert cleared", alert.study, kind=alert.kind)
        return cleared

    @property
    def suspend_automatic_approval(self) -> bool:
        return any(alert.kind == "breach" for alert in self.open())
