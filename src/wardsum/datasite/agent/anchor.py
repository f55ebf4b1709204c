"""A note that a site seals to itself at the aggregator, to notice when its folder is rolled back.

An aggregator that withholds the note, or gives an older one, only takes this extra check away; it
cannot forge one.
"""

import threading
import time
from typing import Literal, Self

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.store.alerts import breach
from wardsum.datasite.store.audit import Head
from wardsum.datasite.store.ledger import Charge, Ledger
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Held
from wardsum.protocol.board import Board
from wardsum.protocol.identity import Forged
from wardsum.record import Record, explained

_SLOT, _MAX_BYTES = "anchor", 64 << 20
_RESTORED = "restored"


class Spending(Record):
    """What a ledger must not forget: its charges, and which dataset names share their patients."""

    charges: tuple[Charge, ...] = ()
    accounts: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, ledger: Ledger) -> Self:
        return cls(charges=ledger.all_charges(), accounts=ledger.populations.groups())

    def unknown_to(self, records: Records) -> list[Charge]:
        return [charge for charge in self.charges if not records.ledger.is_charged(charge.study)]


class _Note(Record):
    format: Literal[1] = 1
    time: float = 0
    head: Head = Head()
    spending: Spending = Spending()


def treat_as_restored(
    records: Records, inbox: Inbox, spending: Spending, actor: str, why: str
) -> None:
    """Freeze the ledger, end every open study, and add what a later state had spent."""
    with records.database.transaction():
        # First, because a frozen ledger refunds nothing: what a study released may be forgotten.
        if not records.ledger.frozen:
            records.ledger.freeze(True, actor, why)
        inbox.end_all("the site was restored to an earlier state", actor)
        for names in spending.accounts:
            for name in names:
                records.ledger.link(name, same_as=names[0])
        for charge in spending.unknown_to(records):
            records.ledger.charge(charge)
        for charge in spending.charges:
            if charge.breached:
                records.ledger.mark_breached(charge.study)
                why = "it broke its plan before the site was restored"
                records.alerts.add(breach(charge.study, charge.researcher, why))
        records.database.set(_RESTORED, str(time.time()))


class Anchor:
    def __init__(self, records: Records, inbox: Inbox, board: Board) -> None:
        self._records, self._inbox, self._board = records, inbox, board
        self._lock = threading.Lock()
        self._kept: Head | None = None

    def lost_head(self) -> Head | None:
        """An audit entry that the note knows and the folder lacks, unless it was restored since."""
        note = self._read()
        return note.head if self._is_ahead(note) else None

    def update(self) -> None:
        """Bring the note up to date, after treating a folder that is behind it as restored.

        It is read each time, since a snapshot or a copy of a machine resumes without a restart.
        """
        records = self._records
        with self._lock:
            if records.audit.head() == self._kept:
                return
            note, on_file = self._read(), records.audit.kept_head() or Head()
            lost = note.head if self._is_ahead(note) else None
            if lost or not (records.audit.reaches(on_file) or records.ledger.frozen):
                number = (lost or on_file).number
                why = f"the audit log once reached an entry {number} that it no longer holds"
                treat_as_restored(records, self._inbox, note.spending, "site", why)
            head, spending = records.audit.head(), Spending.of(records.ledger)
            note = _Note(time=time.time(), head=head, spending=spending)
            self._board.post(_SLOT, [records.party.card], note.to_bytes())
            self._kept = note.head

    def forget(self) -> None:
        """Another aggregator may hold another note, or none."""
        self._kept = None

    def keep(self) -> None:
        """Before a recorded release is sent: it may go only if the note covers it."""
        self.update()
        if self._records.ledger.frozen:
            raise Held("The site's ledger is frozen.")

    def _is_ahead(self, note: _Note) -> bool:
        records = self._records
        if records.audit.reaches(note.head):
            return False
        if note.spending.unknown_to(records) or self._inbox.entries("accepted"):
            return True
        # A restore since the note was written has already had its owner check the ledger.
        return note.time >= float(records.database.setting(_RESTORED) or 0)

    def _read(self) -> _Note:
        try:
            body = self._board.read(self._records.party.card, _SLOT, _MAX_BYTES)
        except Forged:  # It was sealed to a key that has since been replaced.
            body = None
        with explained("This site's note at the aggregator", "Upgrade Wardsum."):
            return _Note.model_validate_json(body) if body else _Note()
