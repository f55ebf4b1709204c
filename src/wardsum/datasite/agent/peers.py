"""What sites tell each other directly: that a study sets one apart, and that its owner agrees."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from wardsum.datasite.store.alerts import Alert
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.set_apart import SetApart
from wardsum.protocol.board import Board
from wardsum.protocol.identity import Card, Email
from wardsum.record import Record, explained

SLOT = "set-apart"

_MAX_BYTES = 4096
_Id = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class _Word(Record):
    format: Literal[1] = 1
    says: Literal["you-joined", "you-left", "agreed"]
    to: Email
    study: _Id
    earlier: _Id
    researcher: Email


class Peers:
    def __init__(self, records: Records, board: Board) -> None:
        self._records, self._cases, self._board = records, records.set_apart, board

    def post(self, cards: Mapping[str, Card]) -> None:
        own, requests = self._records.email, self._records.requests
        for case in self._cases.unposted(own):
            to = case.witness if case.site == own else case.site
            if to in cards:
                terms = requests.request(case.study).terms
                word = _Word(
                    says=_what_to_say(case, own, is_in_cohort=to in terms.members),
                    to=to,
                    study=case.study,
                    earlier=case.earlier,
                    researcher=terms.researcher.email,
                )
                self._board.post(f"{SLOT}/{case.study}/{to}", [cards[to]], word.to_bytes())
                self._cases.mark_posted(case)

    def take(self, sender: Card, name: str) -> None:
        body = self._board.read(sender, f"{SLOT}/{name}", _MAX_BYTES)
        if not body or sender.role != "site":
            return
        with explained("The notice", "Both sites need the same version of Wardsum."):
            word = _Word.model_validate_json(body)
        if word.to != self._records.email:
            return
        with self._records.database.transaction():
            if word.says == "agreed":
                self._cases.agree(word.study, sender.email)
            elif word.says == "you-left":
                self._alert(word, sender, "That site's owner has approved the later one.")
            else:
                self._note_joining(word, sender)

    def _note_joining(self, word: _Word, sender: Card) -> None:
        own = self._records.email
        agreed = any(case.agreed for case in self._cases.of(word.study) if case.site == own)
        self._cases.add(
            SetApart(
                study=word.study,
                site=own,
                witness=sender.email,
                earlier=word.earlier,
                agreed=agreed,
            )
        )
        entry = self._records.requests.find(word.study)
        if entry and entry.state == "accepted" and not agreed:
            self._alert(word, sender, "It waits until you approve it again with an override.")

    def _alert(self, word: _Word, sender: Card, then: str) -> None:
        text = (
            f"By {sender.email}'s account, the studies {word.study} and {word.earlier} have the "
            f"same sites but for this one, so comparing them can reveal this site's totals. {then}"
        )
        self._records.alerts.add(
            Alert(kind="set-apart", study=word.study, researcher=word.researcher, text=text)
        )


def _what_to_say(
    case: SetApart, own: str, *, is_in_cohort: bool
) -> Literal["you-joined", "you-left", "agreed"]:
    if case.site == own:
        return "agreed"
    return "you-joined" if is_in_cohort else "you-left"
