"""A note that a site seals to itself at the aggregator, to notice when its folder is rolled back.

An aggregator that withholds the note only takes this extra check away; it cannot forge one.
"""

import threading
from typing import Literal

from wardsum.datasite.audit import Head
from wardsum.datasite.ledger import Charge
from wardsum.datasite.records import Records
from wardsum.datasite.requests import Requests
from wardsum.protocol.board import Board
from wardsum.protocol.identity import Forged
from wardsum.record import Record

_SLOT, _MAX_BYTES = "anchor", 64 << 20


class _Note(Record):
    format: Literal[1] = 1
    head: Head
    charges: tuple[Charge, ...]


class Anchor:
    def __init__(self, records: Records, requests: Requests, board: Board) -> None:
        self._records, self._requests, self._board = records, requests, board
        self._lock, self._kept = threading.Lock(), Head()

    def check(self) -> None:
        """If the site was once further on than it is now, treat it as restored from a backup."""
        records = self._records
        try:
            body = self._board.read(records.party.card, _SLOT, _MAX_BYTES)
        except Forged:  # It was sealed to a key that has since been replaced.
            body = None
        note = _Note.model_validate_json(body) if body else _Note(head=Head(), charges=())
        heads = [note.head, records.audit.kept_head() or Head()]
        if lost := [head for head in heads if not records.audit.reaches(head)]:
            why = f"the audit log once reached entry {lost[0].number}, and no longer does"
            with records.database.transaction():
                if not records.ledger.frozen:
                    records.ledger.freeze(True, "site", why)
                self._requests.end_all("the site was restored to an earlier state", "site")
                for charge in note.charges:
                    if not records.ledger.is_charged(charge.study):
                        records.ledger.charge(charge)

    def keep(self) -> None:
        with self._lock:
            if (head := self._records.audit.head()) != self._kept:
                note = _Note(head=head, charges=self._records.ledger.all_charges())
                self._board.post(_SLOT, [self._records.party.card], note.to_bytes())
                self._kept = head
