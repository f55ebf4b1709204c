"""What the aggregator needs in order to add contributions: public numbers only."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from wardsum.record import Record


class IntegerAdder(Record):
    """Little-endian unsigned integers that wrap."""

    kind: Literal["integers"] = "integers"
    block_bytes: Literal[4, 8]

    def add(self, total: bytes, part: bytes) -> bytes:
        word = f"<u{self.block_bytes}"
        return bytes((np.frombuffer(total, word) + np.frombuffer(part, word)).data)


class PaillierAdder(Record):
    """Ciphertexts under the little-endian public modulus n."""

    kind: Literal["paillier"] = "paillier"
    modulus: bytes = Field(min_length=256, max_length=512)

    @property
    def block_bytes(self) -> int:
        return 2 * len(self.modulus)

    def add(self, total: bytes, part: bytes) -> bytes:
        from wardsum.crypto import paillier

        key = paillier.study_public_key(int.from_bytes(self.modulus, "little"))
        left, right = (
            np.frombuffer(blocks, np.uint8).reshape(-1, self.block_bytes)
            for blocks in (total, part)
        )
        return paillier.add_blocks(key, left, right).tobytes()


class CkksAdder(Record):
    """The coefficients of CKKS ciphertexts, which add modulo one public prime."""

    kind: Literal["ckks"] = "ckks"
    prime: int = Field(ge=2, lt=2**63)

    @property
    def block_bytes(self) -> int:
        return 8

    def add(self, total: bytes, part: bytes) -> bytes:
        left, right = (np.frombuffer(words, "<u8") % self.prime for words in (total, part))
        return bytes(((left + right) % self.prime).data)


# Each adds two equal runs of whole blocks, so a long contribution can be added piece by piece.
Adder = Annotated[IntegerAdder | PaillierAdder | CkksAdder, Field(discriminator="kind")]
