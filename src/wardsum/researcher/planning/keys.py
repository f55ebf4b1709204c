"""The researcher's secrets for one study."""

from collections.abc import Collection
from typing import Literal, Self

from wardsum.crypto import ckks
from wardsum.crypto.masks import StudyKey
from wardsum.errors import WardsumError
from wardsum.record import Record
from wardsum.study.carriers import (
    SHARES,
    Carriage,
    InShares,
    Masked,
    UnderCkks,
    UnderPaillier,
    Unmasked,
)
from wardsum.study.settings import CKKS, Encryption, Paillier, Shares


class Keys(Record):
    format: Literal[1] = 1
    mask_secret: bytes
    # A factor of the Paillier modulus, or the CKKS secret key.
    carrier_secret: bytes = b""

    @classmethod
    def generate(
        cls, encryption: Encryption, auxiliaries: Collection[str]
    ) -> tuple[Self, Carriage]:
        """The secrets, and what the manifest says about them."""
        carriage, secret = _carriage(encryption, auxiliaries)
        return cls(mask_secret=StudyKey().secret, carrier_secret=secret), carriage


def _carriage(encryption: Encryption, auxiliaries: Collection[str]) -> tuple[Carriage, bytes]:
    match encryption:
        case Paillier():
            return _paillier(encryption)
        case CKKS():
            key, secret = ckks.generate_keys()
            return UnderCkks(key=key, bits=encryption.bits), secret
        case Shares():
            if len(auxiliaries) < SHARES:
                raise WardsumError(
                    f"Shares need {SHARES} auxiliary aggregators; you have joined "
                    f"{len(auxiliaries)}.",
                    "Run `wardsum researcher join INVITE --auxiliary` for each. Sites must too.",
                )
            inner = encryption.encryption
            each, secret = _paillier(inner) if inner else (Masked(), b"")
            return InShares(auxiliaries=tuple(sorted(auxiliaries)[:SHARES]), each=each), secret
    return Masked() if encryption else Unmasked(), b""


def _paillier(asked: Paillier) -> tuple[UnderPaillier, bytes]:
    from wardsum.crypto import paillier

    public, private = paillier.generate_keypair(asked.bits)
    modulus, factor = (n.to_bytes(asked.bits // 8, "little") for n in (public.n, private.p))
    return UnderPaillier(modulus=modulus), factor
