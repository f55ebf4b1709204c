"""The one string that lets a party enrol, and what the party keeps of it."""

import base64
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from wardsum.errors import WardsumError
from wardsum.protocol.identity import PROTOCOL, Bytes32, Email, Role
from wardsum.record import Record

_PREFIX = f"wardsum{PROTOCOL}."


def _origin(url: str) -> str:
    parts = urlsplit(url)
    if parts.port == 0:  # Reading the port also checks its range.
        raise ValueError("the port must be from 1 to 65535")
    return f"https://{parts.netloc.lower()}"


Origin = Annotated[
    str,
    Field(max_length=270, pattern=r"^https://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:[0-9]+)?/?$"),
    AfterValidator(_origin),
]


class Invitation(Record):
    url: Origin
    email: Email
    role: Role
    token: Bytes32
    certificate: bytes | None  # DER; none if an authority vouches for the aggregator

    def to_text(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(self.to_bytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        text = "".join(text.split())  # Mail programs wrap long lines.
        if not text.startswith(_PREFIX):
            raise WardsumError(
                f"This is not an invitation of protocol version {PROTOCOL}.",
                f"Paste all of it, from '{_PREFIX}' on. If it starts with another number, "
                "install the Wardsum release that the aggregator runs.",
            )
        try:
            return cls.model_validate_json(base64.urlsafe_b64decode(text.removeprefix(_PREFIX)))
        except ValueError:
            raise WardsumError(
                "The invitation is damaged or cut short.",
                "Paste all of it, or ask the aggregator's operator for a new one.",
            ) from None


class Route(Record):
    """How a party reaches its aggregator, and which certificates it accepts there."""

    format: Literal[1] = 1
    url: Origin
    certificate: bytes | None = None
    ca_bundle: str | None = None  # a path, so that renewing the bundle needs no new invitation
    proxy: str | None = Field(default=None, repr=False)
