"""A post is encrypted once, and its key is wrapped for each recipient by HPKE (RFC 9180)."""

import hashlib
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from wardsum.errors import WardsumError
from wardsum.protocol.identity import Card, Forged, Identity, Signed, context
from wardsum.protocol.wire import POST, Heading

TAG_BYTES = 16

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE = bytes(12)  # Each content key encrypts one message.


def seal(
    sender: Identity, slot: str, recipients: Sequence[Card], body: bytes
) -> tuple[Signed, bytes]:
    key = AESGCM.generate_key(256)
    ciphertext = AESGCM(key).encrypt(_NONCE, body, None)
    heading = Heading(
        slot=slot,
        keys={card.email: _wrap(key, card, _binding(sender.card, slot)) for card in recipients},
        size=len(body),
        digest=hashlib.sha256(ciphertext).digest(),
    )
    return sender.sign(POST, heading.to_bytes()), ciphertext


def verified_heading(signed: Signed, sender: Card, slot: str) -> Heading:
    heading = Heading.model_validate_json(signed.verified(sender, POST))
    if heading.slot != slot:
        raise Forged.message_from(sender.email)
    return heading


def unseal(recipient: Identity, sender: Card, heading: Heading, ciphertext: bytes) -> bytes:
    # Every recipient knows the content key, so only the signed digest tells who wrote this.
    if hashlib.sha256(ciphertext).digest() != heading.digest:
        raise Forged.message_from(sender.email)
    try:
        wrapped = heading.keys[recipient.card.email]
        key = _SUITE.decrypt(wrapped, recipient.sealing_key, _binding(sender, heading.slot))
        return AESGCM(key).decrypt(_NONCE, ciphertext, None)
    except (KeyError, InvalidTag, ValueError):
        raise Forged.message_from(sender.email) from None


def wrap_secret(secret: bytes, recipient: Card, sender: str, *purpose: str) -> bytes:
    """For a short secret inside a signed message, which says who sent it."""
    return _wrap(secret, recipient, context("secret", sender, *purpose))


def unwrap_secret(wrapped: bytes, recipient: Identity, sender: str, *purpose: str) -> bytes:
    try:
        return _SUITE.decrypt(wrapped, recipient.sealing_key, context("secret", sender, *purpose))
    except (InvalidTag, ValueError):
        raise Forged.message_from(sender) from None


def _wrap(key: bytes, recipient: Card, binding: bytes) -> bytes:
    try:
        return _SUITE.encrypt(
            key, X25519PublicKey.from_public_bytes(recipient.sealing_key), binding
        )
    except ValueError:
        raise WardsumError(
            f"Nothing can be sealed to the key pinned for {recipient.email}.",
            "Untrust it, and ask its owner to run `replace-key`.",
        ) from None


def _binding(sender: Card, slot: str) -> bytes:
    """Keeps a party from signing another's ciphertext as its own."""
    return context("content key", sender.fingerprint, slot)
