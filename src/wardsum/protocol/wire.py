"""What passes between a party and the aggregator, and the limits that both sides know."""

import base64
import hashlib
import time
from typing import Annotated, Self

from pydantic import Field, model_validator

from wardsum.crypto.adder import Adder
from wardsum.errors import WardsumError
from wardsum.protocol.identity import Bytes32, Card, Email, Identity, Signed
from wardsum.record import Record

VERSION_HEADER = "wardsum-protocol"

PAYLOAD_BYTES = 2**30
COHORT = 1000
HEADING_BYTES = 2**19  # holds a wrapped key for each of COHORT recipients
RECEIPT_BYTES = 2**10
LONGEST_WAIT = 50  # below the 60 s after which most proxies drop a silent connection
CLOCK_SKEW = 300
PIECE_BYTES = 2**20

# The purposes of the signatures that the board itself makes.
ENROLMENT, TOKEN, POST, CONTRIBUTION = "board/enrol", "board/token", "board/post", "board/add"

Name = Annotated[str, Field(max_length=200, pattern=r"^[A-Za-z0-9][A-Za-z0-9@._+/-]*$")]
Size = Annotated[int, Field(ge=0, le=PAYLOAD_BYTES)]
Sequenced = Annotated[int, Field(ge=0, lt=2**63)]


class Unreachable(WardsumError):  # noqa: N818
    """The aggregator cannot serve now. Every call is safe to repeat."""


class NotAdmitted(WardsumError):  # noqa: N818
    """The aggregator does not accept this party's key, or its clock. The call was not looked at."""


class Gone(WardsumError):  # noqa: N818
    """The aggregator holds no such thing, or none that this party may see."""


class Problem(Record):
    cause: str
    remedy: str


class Health(Record):
    protocol: int
    time: float


class Enrolment(Record):
    audience: str
    token: Bytes32
    card: Card


class Token(Record):
    audience: str
    expiry: int = Field(ge=0, lt=2**63)

    @classmethod
    def issue(cls, identity: Identity, audience: str) -> str:
        token = cls(audience=audience, expiry=int(time.time()) + CLOCK_SKEW)
        return base64.urlsafe_b64encode(identity.sign(TOKEN, token.to_bytes()).to_bytes()).decode()


class Heading(Record):
    """The signed part of a post. The digest is the ciphertext's, so it confirms no guess."""

    slot: Name
    keys: dict[Email, Annotated[bytes, Field(min_length=80, max_length=80)]] = Field(
        max_length=COHORT
    )
    size: Size
    digest: Bytes32


class Posted(Record):
    """The sequence number of the post that the slot now holds."""

    sequence: Sequenced


class Terms(Record):
    name: Name
    cohort: tuple[Email, ...] = Field(min_length=1, max_length=COHORT)
    adder: Adder
    size: Size

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.cohort)) < len(self.cohort):
            raise ValueError("the cohort names a site twice")
        if not self.size or self.size % self.adder.block_bytes:
            raise ValueError(f"the size must be a positive multiple of {self.adder.block_bytes}")
        return self


class Receipt(Record):
    """What a site signs to say which bytes it gave to which sum."""

    owner: Email
    name: Name
    size: Size
    digest: Bytes32


class Receipts(Record):
    receipts: tuple[Signed, ...] = Field(max_length=COHORT)


class Notice(Record):
    sender: Email
    slot: Name
    version: str = Field(pattern=r"^[0-9a-f]{32}$")
    size: Size


class SumState(Record):
    name: Name
    missing: tuple[Email, ...] = Field(fail_fast=True)


class Listing(Record):
    """The slots addressed to a party and the sums it opened, on the aggregator's word."""

    notices: tuple[Notice, ...] = Field(default=(), fail_fast=True)
    sums: tuple[SumState, ...] = Field(default=(), fail_fast=True)

    @property
    def tag(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()


class Presence(Record):
    """Which senders of a party's slots are connected now, on the aggregator's word."""

    online: tuple[Email, ...] = Field(fail_fast=True)
    offline: tuple[Email, ...] = Field(fail_fast=True)


def framed(heading: Record) -> bytes:
    """The start of a long message: the heading's length, then the heading. The payload follows."""
    content = heading.to_bytes()
    return len(content).to_bytes(4) + content


def mismatch(aggregator: object, party: object) -> Problem:
    return Problem(
        cause=f"The aggregator speaks version {aggregator} of Wardsum's protocol, "
        f"and this party speaks version {party}.",
        remedy="Install the Wardsum release that the aggregator runs, or ask its operator to "
        "upgrade.",
    )
