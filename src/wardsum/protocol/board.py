"""A party's view of the aggregator: a board of latest-value slots and of sums.

There are no queues and no acknowledgements. Every call may be repeated, so a party that has
crashed reads the board and carries on. One board may be used from several threads.
"""

import hashlib
import time
from collections.abc import Sequence
from typing import Self

from wardsum.crypto.adder import Adder
from wardsum.errors import WardsumError
from wardsum.protocol import sealing, wire
from wardsum.protocol.channel import Channel
from wardsum.protocol.identity import Card, Forged, Identity, Signed
from wardsum.protocol.invitation import Route
from wardsum.protocol.wire import Gone, Listing, Notice, SumState, Unreachable
from wardsum.record import Record, explained

__all__ = ["Board", "Check", "Gone", "Listing", "Notice", "SumState", "Unreachable"]

_LISTING_BYTES = 2**26
_LIMITS = "See the limits in docs/aggregator.md."


class Check(Record):
    url: str
    protocol: int
    round_trip: float  # seconds
    clock_skew: float  # seconds by which this machine is ahead of the aggregator

    @property
    def clock_agrees(self) -> bool:
        return abs(self.clock_skew) < wire.CLOCK_SKEW


class Board:
    def __init__(self, identity: Identity, route: Route) -> None:
        self._identity = identity
        self._channel = Channel(identity, route)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def redial(self, identity: Identity, route: Route) -> None:
        """Calls under way on the old route may fail as `Unreachable`."""
        old, self._channel, self._identity = self._channel, Channel(identity, route), identity
        old.close()

    def enrol(self, token: bytes) -> None:
        request = wire.Enrolment(audience=self._channel.url, token=token, card=self._identity.card)
        signed = self._identity.sign(wire.ENROLMENT, request.to_bytes())
        self._channel.send("PUT", "/member", signed.to_bytes())

    def check(self) -> Check:
        """Needs no enrolment and no right clock. Raises if out of reach or of another version."""
        sent = time.time()
        with self._channel.call("GET", "/health") as reply:
            health = reply.record(wire.Health)
        received = time.time()
        return Check(
            url=self._channel.url,
            protocol=health.protocol,
            round_trip=received - sent,
            clock_skew=(sent + received) / 2 - health.time,
        )

    def post(self, slot: str, recipients: Sequence[Card], body: bytes) -> None:
        """Replace this party's value in `slot` with one that only `recipients` can read."""
        if len(body) > wire.PAYLOAD_BYTES:
            raise WardsumError(f"A message may have {wire.PAYLOAD_BYTES:,} bytes at most.", _LIMITS)
        with explained("The message", _LIMITS):
            heading, ciphertext = sealing.seal(self._identity, slot, recipients, body)

        def put(sequence: int) -> int:
            with self._channel.call(
                "PUT", "/slot", wire.framed(heading), ciphertext, query={"sequence": sequence}
            ) as reply:
                return reply.record(wire.Posted).sequence

        # The number keeps a delayed post from undoing a later one. If the slot holds a higher
        # one although this post is the latest, our clock has been set back.
        sequence = time.time_ns()
        if (held := put(sequence)) > sequence:
            put(held + 1)

    def withdraw(self, slot: str) -> None:
        self._channel.send("DELETE", "/slot", slot=slot)

    def listing(self, after: Listing | None = None, wait: float = 0) -> Listing:
        """The listing, as soon as it differs from `after`, or after `wait` seconds (50 at most)."""
        query: dict[str, str | float] = {}
        if after is not None:
            query = {"after": after.tag, "wait": min(max(wait, 0), wire.LONGEST_WAIT)}
        with self._channel.call("GET", "/listing", query=query) as reply:
            return reply.record(Listing, _LISTING_BYTES)

    def online(self) -> dict[str, bool]:
        """Whether each of those who have posted something to this party is connected now."""
        with self._channel.call("GET", "/presence") as reply:
            told = reply.record(wire.Presence, _LISTING_BYTES)
        return dict.fromkeys(told.online, True) | dict.fromkeys(told.offline, False)

    def read(self, sender: Card, slot: str, limit: int) -> bytes | None:
        """What the holder of the pinned card `sender` posted to this party; None if it is gone."""
        query = {"sender": sender.email, "slot": slot}
        try:
            with self._channel.call("GET", "/slot", query=query) as reply:
                signed = reply.heading(Signed, wire.HEADING_BYTES)
                heading = sealing.verified_heading(signed, sender, slot)
                if heading.size > limit:
                    raise WardsumError(
                        f"{slot} from {sender.email} has {heading.size:,} bytes, "
                        f"and {limit:,} are allowed.",
                        "Ask its sender for a smaller one.",
                    )
                ciphertext = reply.rest(heading.size + sealing.TAG_BYTES)
        except Gone:
            return None
        return sealing.unseal(self._identity, sender, heading, ciphertext)

    def open_sum(self, name: str, cohort: Sequence[str], adder: Adder, size: int) -> None:
        """Await `size` bytes from each of `cohort`. Opening it again keeps what has been added."""
        with explained("The sum", _LIMITS):
            terms = wire.Terms(name=name, cohort=tuple(sorted(cohort)), adder=adder, size=size)
        self._channel.send("PUT", "/sum", terms.to_bytes())

    def contribute(self, owner: str, name: str, payload: bytes) -> None:
        """On return the payload is in the total, exactly once, and on the aggregator's disk."""
        with explained("The contribution", _LIMITS):
            digest = hashlib.sha256(payload).digest()
            receipt = wire.Receipt(owner=owner, name=name, size=len(payload), digest=digest)
        signed = self._identity.sign(wire.CONTRIBUTION, receipt.to_bytes())
        self._channel.send("PUT", "/contribution", wire.framed(signed), payload)

    def collect(self, name: str, cohort: Sequence[Card]) -> bytes:
        """The total of a complete sum, if each of `cohort`, and nobody else, signed for a part."""
        with self._channel.call("GET", "/sum", query={"name": name}) as reply:
            receipts = reply.heading(wire.Receipts, wire.COHORT * wire.RECEIPT_BYTES).receipts
            sizes = {receipt.size for receipt in self._verified(receipts, name, cohort)}
            total = reply.rest(min(sizes, default=0))
        if sizes != {len(total)}:
            raise _wrong_sum(name, "its size is not the one that the sites signed")
        return total

    def close_sum(self, name: str) -> None:
        self._channel.send("DELETE", "/sum", name=name)

    def _verified(
        self, receipts: Sequence[Signed], name: str, cohort: Sequence[Card]
    ) -> list[wire.Receipt]:
        cards = {card.email: card for card in cohort}
        if sorted(signed.signer for signed in receipts) != sorted(cards):
            raise _wrong_sum(name, "its receipts are not one from each site of the cohort")
        verified = [
            wire.Receipt.model_validate_json(
                signed.verified(cards[signed.signer], wire.CONTRIBUTION)
            )
            for signed in receipts
        ]
        if any((each.owner, each.name) != (self._identity.card.email, name) for each in verified):
            raise _wrong_sum(name, "a receipt belongs to another sum")
        return verified


def _wrong_sum(name: str, why: str) -> Forged:
    return Forged(f"The sum {name} was refused: {why}.", "Tell the aggregator's operator.")
