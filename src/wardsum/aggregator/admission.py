"""Who is calling, and whether the caller is within its limits."""

import base64
import errno
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus

from sqlalchemy.exc import DBAPIError

from wardsum.aggregator import members
from wardsum.aggregator.errors import ApiError, over_quota
from wardsum.aggregator.settings import Settings
from wardsum.aggregator.store import Store, held_bytes
from wardsum.protocol import wire
from wardsum.protocol.identity import Card, Forged, Signed

_BURST_SECONDS = 2
_BETWEEN_POLLS_SECONDS = 5


class Rate:
    """The generic cell rate algorithm: for each caller, the time until which it has spent."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._spent: dict[str, float] = {}

    def charge(self, caller: str) -> None:
        now = time.monotonic()
        until = max(self._spent.get(caller, now), now) + 1 / self._per_second
        if until > now + _BURST_SECONDS:
            raise _too_many(f"{self._per_second:,} requests a second")
        self._spent[caller] = until

    def forget_idle(self) -> None:
        now = time.monotonic()
        self._spent = {caller: until for caller, until in self._spent.items() if until > now}


class Admission:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._audience = settings.url
        self._limits = settings.limits
        self._store = store
        self._rate = Rate(self._limits.requests_per_second)
        self.anonymous = Rate(self._limits.anonymous_requests_per_second)
        self._requests = Counter[str]()
        self._reserved = Counter[str]()
        self._last_served: dict[str, float] = {}

    async def authenticated(self, bearer: str, address: str) -> Card:
        """A failure counts against the address and never against the party that it names."""
        try:
            card = await self._bearer_of(bearer)
        except ApiError:
            self.anonymous.charge(address)
            raise
        self._rate.charge(card.email)
        return card

    @contextmanager
    def serving(self, email: str) -> Iterator[None]:
        if self._requests[email] >= self._limits.requests_at_once:
            raise _too_many(f"{self._limits.requests_at_once:,} requests at once")
        self._requests[email] += 1
        try:
            yield
        finally:
            self._requests[email] -= 1
            self._last_served[email] = time.monotonic()

    def is_online(self, email: str) -> bool:
        """An agent always has a long poll open, or is about to open the next."""
        served = self._last_served.get(email)
        lately = served is not None and time.monotonic() - served < _BETWEEN_POLLS_SECONDS
        return lately or self._requests[email] > 0

    @asynccontextmanager
    async def room(self, email: str, size: int) -> AsyncIterator[None]:
        """Count `size` bytes against the party's quota, and against the disk, while they arrive."""
        self._reserved[email] += size
        try:
            wanted, arriving = self._reserved[email], self._reserved.total()
            if wanted + await self._store.run(held_bytes, email) > self._limits.stored_bytes:
                raise over_quota(self._limits.stored_bytes, "bytes")
            # The spare room lets the database go on writing, so that parties can still delete.
            if arriving + self._limits.spare_disk_bytes > self._store.blobs.free_bytes():
                raise OSError(errno.ENOSPC, f"no room on the disk for {size:,} more bytes")
            yield
        finally:
            self._reserved[email] -= size

    def check_audience(self, audience: str) -> None:
        if audience != self._audience:
            raise _unknown(
                f"The request was signed for another aggregator than {self._audience}.",
                "Ask this aggregator's operator for an invitation.",
            )

    async def _bearer_of(self, bearer: str) -> Card:
        not_enrolled = _unknown(
            "The aggregator does not know this key: it was removed, replaced or never enrolled.",
            "Ask the aggregator's operator for an invitation, and join with it.",
        )
        try:
            signed = Signed.model_validate_json(base64.urlsafe_b64decode(bearer))
            member = await self._store.run(members.find, signed.signer)
            if member is None:
                raise not_enrolled
            card, long_unseen = member
            token = wire.Token.model_validate_json(signed.verified(card, wire.TOKEN))
        except (ValueError, Forged):
            raise not_enrolled from None
        self.check_audience(token.audience)
        skew = token.expiry - wire.CLOCK_SKEW - time.time()
        if abs(skew) > wire.CLOCK_SKEW:
            raise _unknown(
                f"This party's clock is {abs(skew):,.0f} s "
                f"{'ahead of' if skew > 0 else 'behind'} the aggregator's.",
                f"Set both clocks by NTP; they may differ by {wire.CLOCK_SKEW} s.",
            )
        if long_unseen:
            with suppress(DBAPIError):  # A full disk must not keep a party from reading.
                await self._store.run(members.note_seen, card.email)
        return card


def _unknown(cause: str, remedy: str) -> ApiError:
    return ApiError(HTTPStatus.UNAUTHORIZED, cause, remedy)


def _too_many(limit: str) -> ApiError:
    return ApiError(
        HTTPStatus.TOO_MANY_REQUESTS,
        f"The aggregator takes at most {limit} from one caller.",
        "Wait a moment, and try again.",
    )
