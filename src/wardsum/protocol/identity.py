"""Who a party is: its keys, the card that others pin, and what it signs."""

import hashlib
import json
import secrets
from functools import lru_cache
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field, StringConstraints, TypeAdapter

from wardsum.errors import WardsumError
from wardsum.record import Record, explained
from wardsum.text import visible

PROTOCOL = 1

# Narrower than mail allows, because an address also names a folder and a slot.
Email = Annotated[
    str,
    StringConstraints(
        to_lower=True,
        max_length=128,
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]*@[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?$",
    ),
]
Role = Literal["site", "researcher"]
Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]


class Forged(WardsumError):  # noqa: N818
    """A message that its supposed sender did not sign, or that was changed on its way."""

    @classmethod
    def message_from(cls, email: str) -> Self:
        return cls(
            f"A message said to come from {email} does not match the key pinned for it.",
            "If either of you has replaced a key, the other must run `trust` with a new roster. "
            "Otherwise the message was tampered with: tell the aggregator's operator.",
        )


def checked_email(text: str) -> str:
    with explained(f"The address '{visible(text)}'", "Give one like data@hospital.example."):
        return TypeAdapter[str](Email).validate_python(text)


def context(*labels: str) -> bytes:
    """An unambiguous encoding that keeps each use of a key apart from every other."""
    return json.dumps(["wardsum", PROTOCOL, *labels]).encode()


class Card(Record):
    """The public half of an identity."""

    email: Email
    name: str = Field(min_length=1, max_length=100)
    role: Role
    signing_key: Bytes32
    sealing_key: Bytes32

    @property
    @lru_cache(4096)  # noqa: B019 (Cards are small, and a site checks the cohort's each round.)
    def fingerprint(self) -> str:
        """128 bits over every field, as eight groups of four hexadecimal digits."""
        keys = self.signing_key.hex(), self.sealing_key.hex()
        fields = json.dumps(["wardsum card", self.email, self.name, self.role, *keys])
        return hashlib.sha256(fields.encode()).digest()[:16].hex(" ", 2)


class Signed(Record):
    """Bytes with a signature. Until `verified` returns it, the body is only a claim."""

    signer: Email
    body: bytes
    signature: bytes = Field(min_length=64, max_length=64)

    def verified(self, card: Card, purpose: str) -> bytes:
        if self.signer != card.email:
            raise Forged.message_from(card.email)
        try:
            key = Ed25519PublicKey.from_public_bytes(card.signing_key)
            key.verify(self.signature, _statement(card.email, purpose, self.body))
        except InvalidSignature:
            raise Forged.message_from(card.email) from None
        return self.body


class Identity:
    """A party's private keys, all derived from one seed."""

    def __init__(self, email: str, name: str, role: str, seed: bytes) -> None:
        self.seed = seed
        self._signing_key = Ed25519PrivateKey.from_private_bytes(self._derive("signing key"))
        self.sealing_key = X25519PrivateKey.from_private_bytes(self._derive("sealing key"))
        with explained("The identity", "Give a name, and an address like data@hospital.example."):
            self.card = Card.model_validate(
                {
                    "email": email,
                    "name": name,
                    "role": role,
                    "signing_key": self._signing_key.public_key().public_bytes_raw(),
                    "sealing_key": self.sealing_key.public_key().public_bytes_raw(),
                }
            )

    @classmethod
    def generate(cls, email: str, name: str, role: str) -> Self:
        return cls(email, name, role, secrets.token_bytes(32))

    def sign(self, purpose: str, body: bytes) -> Signed:
        signature = self._signing_key.sign(_statement(self.card.email, purpose, body))
        return Signed(signer=self.card.email, body=body, signature=signature)

    def secret(self, label: str) -> bytes:
        """32 bytes that only this identity can derive, the same for the same label."""
        return self._derive("secret", label)

    def _derive(self, *labels: str) -> bytes:
        # No protocol version here: an upgrade must not change a party's keys.
        info = json.dumps(["wardsum identity", *labels]).encode()
        return HKDF(SHA256(), length=32, salt=None, info=info).derive(self.seed)


def _statement(signer: str, purpose: str, body: bytes) -> bytes:
    return context("signature", signer, purpose, hashlib.sha256(body).hexdigest())
