"""The parts of one site. Its owner works on them through `Site`, and its agent directly."""

import getpass
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.approval.outputs import Scripts
from wardsum.datasite.approval.withdrawals import end_affected
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.store.journal import Journal
from wardsum.datasite.store.records import Records
from wardsum.protocol.party import Party


class Datasite:
    def __init__(self, home: Path | str, actor: str | None = None) -> None:
        self.party = Party.open(Path(home).expanduser(), "site")
        self.actor = actor or _account()
        self.records = records = Records(self.party)
        self.audit, self.email, self.home = records.audit, records.email, records.home
        self.datasets = Datasets(records, lambda change: end_affected(records, self.inbox, change))
        self.inbox: Inbox = Inbox(records, self.datasets)
        self.scripts = Scripts(records, self.datasets, self.inbox)
        # Held while a release is made. Sites that share a process, as in the demo, take turns.
        self.turn: AbstractContextManager[object] = nullcontext()

    def journal(self, study: str) -> Journal:
        """What a study's code printed, and this site's own figures. Neither leaves the site.

        Args:
            study: The request's id, or enough of its start.
        """
        return Journal(self.records, self.inbox.entry(study).id)

    def audit_roster(self) -> None:
        """Record who was trusted or dropped since this was last called."""
        now = {f"{card.email} {card.fingerprint}" for card in self.party.roster.cards().values()}
        with self.records.database.transaction():
            before = set(self.records.database.setting("roster").splitlines())
            for action, cards in [("trusted", now - before), ("untrusted", before - now)]:
                if cards:
                    self.audit.add(self.actor, action, parties=[*sorted(cards)])
            if now != before:
                self.records.database.set("roster", "\n".join(sorted(now)))


def _account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "owner"
