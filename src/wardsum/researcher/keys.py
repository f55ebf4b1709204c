"""The researcher's secrets for one study."""

from typing import Any, Literal, Self

from wardsum.crypto import paillier
from wardsum.crypto.masks import StudyKey
from wardsum.record import Record
from wardsum.study.settings import Masks, Paillier


class Keys(Record):
    format: Literal[1] = 1
    mask_secret: bytes
    modulus: bytes = b""
    factor: bytes = b""

    @classmethod
    def generate(cls, encryption: Paillier | Masks | None) -> Self:
        if not isinstance(encryption, Paillier):
            return cls(mask_secret=StudyKey().secret)
        public, private = paillier.generate_keypair(encryption.bits)
        modulus, factor = (
            n.to_bytes(encryption.bits // 8, "little") for n in (public.n, private.p)
        )
        return cls(mask_secret=StudyKey().secret, modulus=modulus, factor=factor)

    def public_fields(self, encryption: Paillier | Masks | None) -> dict[str, Any]:
        """What the manifest says about them."""
        return {
            "encryption": type(encryption).__name__.lower() if encryption else "none",
            "researcher_key": StudyKey(self.mask_secret).public,
            "modulus": self.modulus,
        }
