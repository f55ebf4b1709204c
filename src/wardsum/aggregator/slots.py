"""The rows of slots: the latest value of each, and whom it is for."""

from http import HTTPStatus

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from wardsum.aggregator.change import Change
from wardsum.aggregator.errors import ApiError, over_quota
from wardsum.aggregator.tables import deliveries, members, slots
from wardsum.protocol.wire import Heading, Notice

_THIS = (slots.c.sender == bindparam("sender")) & (slots.c.slot == bindparam("slot"))
_ADDRESSED = select(slots).join(deliveries).where(deliveries.c.recipient == bindparam("recipient"))
_READABLE = _ADDRESSED.where(_THIS)
_RECIPIENTS = select(deliveries.c.recipient).join(slots).where(_THIS)


def put(
    db: Connection, sender: str, heading: Heading, sequence: int, blob: str, stored: int, most: int
) -> Change:
    """Replace the slot's value, unless it holds a later post."""
    if held_sequence(db, sender, heading.slot) > sequence:
        return Change(freed=[blob])
    change = withdraw(db, sender, heading.slot)
    if db.execute(select(func.count()).where(slots.c.sender == sender)).scalar_one() >= most:
        raise over_quota(most, "slots")
    key = {"sender": sender, "slot": heading.slot}
    db.execute(
        insert(slots),
        {**key, "sequence": sequence, "size": heading.size, "stored": stored, "blob": blob},
    )
    if heading.keys:
        db.execute(insert(deliveries), [{**key, "recipient": email} for email in heading.keys])
    change.concerned.update(heading.keys)
    return change


def held_sequence(db: Connection, sender: str, slot: str) -> int:
    held = db.scalar(select(slots.c.sequence).where(_THIS), {"sender": sender, "slot": slot})
    return int(held or 0)


def withdraw(db: Connection, sender: str, slot: str) -> Change:
    key = {"sender": sender, "slot": slot}
    recipients = set(db.scalars(_RECIPIENTS, key))
    blob = db.scalar(select(slots.c.blob).where(_THIS), key)
    db.execute(delete(slots).where(_THIS), key)
    return Change(recipients, [blob])


def notices(db: Connection, recipient: str) -> tuple[Notice, ...]:
    return tuple(
        Notice(sender=row.sender, slot=row.slot, version=row.blob, size=row.size)
        for row in sorted(db.execute(_ADDRESSED, {"recipient": recipient}))
    )


def blob_for(db: Connection, recipient: str, sender: str, slot: str) -> str:
    key = {"recipient": recipient, "sender": sender, "slot": slot}
    row = db.execute(_READABLE, key).first()
    if row is None:  # The same answer whether the slot is empty or someone else's.
        raise ApiError(HTTPStatus.GONE, f"{sender} has no {slot} for you.", "Read the listing.")
    return str(row.blob)


def expire(db: Connection, unseen_since: float) -> Change:
    """A slot is abandoned when its sender has stayed away, however old the value is."""
    abandoned = slots.c.sender.in_(select(members.c.email).where(members.c.seen < unseen_since))
    recipients = set(db.scalars(select(deliveries.c.recipient).join(slots).where(abandoned)))
    blobs = list(db.scalars(select(slots.c.blob).where(abandoned)))
    db.execute(delete(slots).where(abandoned))
    return Change(recipients, blobs)
