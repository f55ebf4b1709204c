"""The researcher's secrets for one study."""

from typing import Any, Literal, Self

from wardsum.crypto import ckks
from wardsum.crypto.masks import StudyKey
from wardsum.record import Record
from wardsum.study.settings import CKKS, Encryption, Paillier, Shares


class Keys(Record):
    format: Literal[1] = 1
    mask_secret: bytes
    # A factor of the Paillier modulus, or the CKKS secret key.
    carrier_secret: bytes = b""

    @classmethod
    def generate(cls, encryption: Encryption) -> tuple[Self, dict[str, Any]]:
        """The secrets, and what the manifest says about them."""
        key, secret = StudyKey(), b""
        public: dict[str, Any] = {
            "encryption": type(encryption).__name__.lower() if encryption else "none",
            "researcher_key": key.public,
        }
        inner = encryption.encryption if isinstance(encryption, Shares) else encryption
        if isinstance(inner, Paillier):
            from wardsum.crypto import paillier

            public_key, private_key = paillier.generate_keypair(inner.bits)
            public["modulus"], secret = (
                number.to_bytes(inner.bits // 8, "little")
                for number in (public_key.n, private_key.p)
            )
        elif isinstance(inner, CKKS):
            public["ckks_key"], secret = ckks.generate_keys()
            public["update_bits"] = inner.bits
        return cls(mask_secret=key.secret, carrier_secret=secret), public
