"""Who may use the board: invitations, enrolment and removal."""

import hashlib
import secrets
import time
from http import HTTPStatus

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from wardsum.aggregator.errors import ApiError
from wardsum.aggregator.tables import deliveries, invitations, members
from wardsum.protocol.identity import Card

_SEEN_PRECISION = 3600  # spares a write on each request
_MEMBER = select(members).where(members.c.email == bindparam("email"))


def invite(db: Connection, email: str, role: str, token: bytes, expires: float) -> None:
    """An invitation cancels any earlier one to the same address."""
    db.execute(delete(invitations).where(invitations.c.email == email))
    db.execute(
        insert(invitations),
        {"email": email, "role": role, "token_digest": _digest(token), "expires": expires},
    )


def enrol(db: Connection, card: Card, token: bytes) -> None:
    mine = invitations.c.email == card.email
    invited = db.execute(select(invitations).where(mine).with_for_update()).first()
    if not (invited and secrets.compare_digest(invited.token_digest, _digest(token))):
        raise _not_admitted("is unknown here, or a newer one has replaced it")
    if invited.used_by == card.fingerprint:
        return
    if invited.used_by:
        raise _not_admitted(f"has been used, by the key with fingerprint {invited.used_by}")
    if invited.expires < time.time():
        raise _not_admitted("has expired")
    if invited.role != card.role:
        raise _not_admitted(f"is for a {invited.role}")
    enrolled = {other.email: other for other in cards(db)}
    earlier = enrolled.pop(card.email, None)
    if any(_keys(card) & _keys(other) for other in enrolled.values()):
        raise _not_admitted("cannot enrol a key that another party holds")
    if earlier != card:
        if earlier:
            _forget(db, card.email)
        db.execute(
            insert(members), {"email": card.email, "card": card.to_bytes(), "seen": time.time()}
        )
    db.execute(update(invitations).where(mine).values(used_by=card.fingerprint))


def remove(db: Connection, email: str) -> bool:
    """Whether there was a member or an invitation to remove."""
    invited = db.execute(delete(invitations).where(invitations.c.email == email)).rowcount
    return _forget(db, email) or bool(invited)


def cards(db: Connection) -> list[Card]:
    enrolled = map(Card.model_validate_json, db.scalars(select(members.c.card)))
    return sorted(enrolled, key=lambda card: card.email)


def find(db: Connection, email: str) -> tuple[Card, bool] | None:
    """A member's card, and whether it is time to note that the member is still about."""
    member = db.execute(_MEMBER, {"email": email}).first()
    if member is None:
        return None
    return Card.model_validate_json(member.card), member.seen < time.time() - _SEEN_PRECISION


def note_seen(db: Connection, email: str) -> None:
    db.execute(update(members).where(members.c.email == email).values(seen=time.time()))


def _forget(db: Connection, email: str) -> bool:
    """The member's slots and sums go with it, and so does what was sealed to its key."""
    db.execute(delete(deliveries).where(deliveries.c.recipient == email))
    return bool(db.execute(delete(members).where(members.c.email == email)).rowcount)


def _keys(card: Card) -> set[bytes]:
    return {card.signing_key, card.sealing_key}


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def _not_admitted(why: str) -> ApiError:
    return ApiError(
        HTTPStatus.FORBIDDEN,
        f"The invitation {why}.",
        "Ask the aggregator's operator for a new invitation.",
    )
