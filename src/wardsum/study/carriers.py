"""How a study's releases travel, with the public keys that this takes."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from wardsum.crypto import ckks, shares
from wardsum.crypto.carriers import Carrier, Integers, PackedPaillier
from wardsum.record import Record

SHARES = 3


class _Carriage(Record):
    # Whether the sites mask one another's releases, so that only their sum can be read.
    hides_sites: ClassVar[bool] = True

    def carrier(self, secret: bytes | None = None) -> Carrier:
        return Integers()

    def steps(self) -> list[str]:
        """What is done to a site's numbers, in order."""
        return ["masked"]

    def addresses(self) -> tuple[str, ...]:
        """Of the auxiliary aggregators."""
        return ()

    def update_bits(self, sites: int) -> int:
        """For each value of an update without noise."""
        return 28 if sites <= 16 else 32

    def check_key(self) -> None:
        """Whatever is too slow to check at every reading."""


class Unmasked(_Carriage):
    hides_sites = False

    kind: Literal["none"] = "none"


class Masked(_Carriage):
    kind: Literal["masks"] = "masks"


class UnderPaillier(_Carriage):
    kind: Literal["paillier"] = "paillier"
    modulus: bytes

    @field_validator("modulus")
    @classmethod
    def _is_a_key(cls, modulus: bytes) -> bytes:
        if len(modulus) not in (256, 384, 512) or not modulus[0] & 1 or modulus[-1] < 128:
            raise ValueError("a Paillier key has 2048, 3072 or 4096 bits")
        return modulus

    def carrier(self, secret: bytes | None = None) -> Carrier:
        return PackedPaillier(self.modulus, secret)

    def steps(self) -> list[str]:
        return ["masked", f"encrypted under a {8 * len(self.modulus)}-bit Paillier key"]


class UnderCkks(_Carriage):
    kind: Literal["ckks"] = "ckks"
    key: bytes = Field(min_length=1, max_length=4 << 20)
    bits: Annotated[int, Field(ge=12, le=32)] | None = None

    def carrier(self, secret: bytes | None = None) -> Carrier:
        return ckks.PackedCkks(self.key, secret)

    def steps(self) -> list[str]:
        return ["masked", "encrypted under CKKS"]

    def update_bits(self, sites: int) -> int:
        return self.bits or super().update_bits(sites)

    def check_key(self) -> None:
        ckks.check_public_key(self.key)


class InShares(_Carriage):
    kind: Literal["shares"] = "shares"
    auxiliaries: tuple[Annotated[str, Field(max_length=300)], ...]
    each: Annotated[Masked | UnderPaillier, Field(discriminator="kind")] = Masked()

    @field_validator("auxiliaries")
    @classmethod
    def _are_distinct(cls, auxiliaries: tuple[str, ...]) -> tuple[str, ...]:
        if not len(set(auxiliaries)) == len(auxiliaries) == SHARES:
            raise ValueError(f"shares go to {SHARES} auxiliary aggregators")
        return auxiliaries

    def carrier(self, secret: bytes | None = None) -> Carrier:
        return shares.Shares(self.each.carrier(secret), SHARES)

    def steps(self) -> list[str]:
        masked, *encrypted = self.each.steps()
        return [masked, f"split into shares for {', '.join(self.auxiliaries)}", *encrypted]

    def addresses(self) -> tuple[str, ...]:
        return self.auxiliaries


Carriage = Annotated[
    Unmasked | Masked | UnderPaillier | UnderCkks | InShares, Field(discriminator="kind")
]
