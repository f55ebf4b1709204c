"""The cards that a party has pinned. The aggregator's word adds nobody."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import Field

from wardsum.errors import WardsumError, refuse_all
from wardsum.files import locked, write_durably
from wardsum.protocol.identity import Card, checked_email
from wardsum.record import Record, explained

ROSTER_BYTES = 4 * 2**20
_REMEDY = "Ask the aggregator's operator for the file that `wardsum aggregator roster` writes."


class RosterFile(Record):
    format: Literal[1] = 1
    cards: tuple[Card, ...] = Field(fail_fast=True)

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def read_roster_file(path: Path) -> list[Card]:
    try:
        with path.open("rb") as file:
            content = file.read(ROSTER_BYTES + 1)
    except OSError as error:
        raise WardsumError(f"Cannot read the roster {path}: {error.strerror}.", _REMEDY) from None
    if len(content) > ROSTER_BYTES:
        raise WardsumError(f"The roster {path} is over {ROSTER_BYTES:,} bytes.", _REMEDY)
    return _parsed(content, path)


def _parsed(content: bytes, path: Path) -> list[Card]:
    with explained(f"The roster {path}", _REMEDY):
        return list(RosterFile.model_validate_json(content).cards)


class Roster:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen: tuple[bytes | None, dict[str, Card]] = None, {}

    def cards(self) -> dict[str, Card]:
        """Read afresh, because the owner edits the roster while the agent runs."""
        if not self.path.exists():
            return {}
        if (content := self.path.read_bytes()) != self._seen[0]:
            self._seen = content, {card.email: card for card in _parsed(content, self.path)}
        return dict(self._seen[1])

    def pin(self, cards: Iterable[Card], *, replacing: Iterable[Card] = ()) -> None:
        """Add cards. A pinned card gives way only if `replacing` names it: show the user first."""
        cards, replacing = list(cards), list(replacing)
        with locked(self.path.with_suffix(".lock")):
            pinned = {email: card for email, card in self.cards().items() if card not in replacing}
            refuse_all(
                "Nothing was pinned:",
                _conflicts([*pinned.values(), *cards]),
                "Check the fingerprints with their owners. `trust` shows a changed key and asks "
                "before it replaces the old one; `untrust EMAIL` drops a card.",
            )
            self._write(pinned | {card.email: card for card in cards})

    def unpin(self, email: str) -> None:
        email = checked_email(email)
        with locked(self.path.with_suffix(".lock")):
            pinned = self.cards()
            if pinned.pop(email, None) is None:
                raise WardsumError(f"{email} is not pinned.", "`fingerprint` lists who is.")
            self._write(pinned)

    def _write(self, cards: dict[str, Card]) -> None:
        ordered = tuple(cards[email] for email in sorted(cards))
        write_durably(self.path, RosterFile(cards=ordered).to_bytes())


def _conflicts(cards: list[Card]) -> list[str]:
    """One key under two addresses would let one party count as two members of a cohort."""
    by_email: dict[str, Card] = {}
    holders: dict[bytes, str] = {}
    problems = []
    for card in cards:
        if (earlier := by_email.setdefault(card.email, card)) != card:
            problems.append(
                f"the card of {card.email} changes from {earlier.fingerprint} to {card.fingerprint}"
            )
        for key in (card.signing_key, card.sealing_key):
            if (holder := holders.setdefault(key, card.email)) != card.email:
                problems.append(f"{card.email} has the same key as {holder}")
    return list(dict.fromkeys(problems))
