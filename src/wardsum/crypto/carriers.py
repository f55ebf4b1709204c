"""Carriers take vectors of integers below 2^bits to the aggregator, which adds them unread."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from wardsum.crypto.adder import Adder, IntegerAdder, PaillierAdder
from wardsum.crypto.fixed_point import Words, carry_bits, word_type
from wardsum.errors import WardsumError

# Paillier's libraries are imported on use, since most commands need only sizes from here.
if TYPE_CHECKING:
    from phe import PaillierPrivateKey

    from wardsum.crypto.paillier import Encryptor


@dataclass(frozen=True)
class Shape:
    """`length` integers modulo 2^`bits`, from each of at most `sites` sites.

    A sum must fit a word: `bits` + ⌈log₂ `sites`⌉ is at most 64.
    """

    length: int
    bits: int
    sites: int


class Carrier(Protocol):
    def adder(self, shape: Shape) -> Adder: ...

    def size(self, shape: Shape) -> int:
        """The bytes that one site uploads."""

    def prepare(self, shape: Shape, loads: int = 1) -> None:
        """Do ahead of time, for so many loads, whatever does not depend on the data."""

    def load(self, words: Words, shape: Shape) -> bytes: ...

    def unload(self, total: bytes, shape: Shape) -> Words:
        """The sum, correct in its low `bits`."""


def check_total(carrier: Carrier, total: bytes, shape: Shape) -> None:
    if len(total) != carrier.size(shape):
        raise WardsumError(
            f"The sum has {len(total):,} bytes, and this release takes {carrier.size(shape):,}.",
            "Check that every party runs the same version of Wardsum.",
        )


class Integers:
    """Masked words as they are."""

    def adder(self, shape: Shape) -> Adder:
        return IntegerAdder(block_bytes=4 if shape.bits <= 32 else 8)

    def size(self, shape: Shape) -> int:
        return shape.length * word_type(shape.bits).itemsize

    def prepare(self, shape: Shape, loads: int = 1) -> None:
        return

    def load(self, words: Words, shape: Shape) -> bytes:
        return words.tobytes()

    def unload(self, total: bytes, shape: Shape) -> Words:
        check_total(self, total, shape)
        words: Words = np.frombuffer(total, word_type(shape.bits)).copy()  # type: ignore[assignment]
        return words


class PackedPaillier:
    """Many values to a ciphertext, each in a slot of whole bytes that the sum cannot overflow."""

    def __init__(self, modulus: bytes, factor: bytes | None = None) -> None:
        self._modulus = modulus
        self._n = int.from_bytes(modulus, "little")
        self._p = int.from_bytes(factor, "little") if factor else None

    @cached_property
    def _encryptor(self) -> "Encryptor":
        from wardsum.crypto import paillier

        return paillier.Encryptor(paillier.study_public_key(self._n))

    @cached_property
    def _private_key(self) -> "PaillierPrivateKey":
        from wardsum.crypto import paillier

        assert self._p, "Only the researcher holds the private key."
        return paillier.study_private_key(self._p, self._n // self._p)

    def _packing(self, shape: Shape) -> tuple[int, int, int]:
        """Bytes in a slot, slots in a block, and blocks."""
        width = -(-(shape.bits + carry_bits(shape.sites)) // 8)
        slots = (self._n.bit_length() - 1) // (8 * width)
        return width, slots, -(-shape.length // slots)

    def adder(self, shape: Shape) -> Adder:
        return PaillierAdder(modulus=self._modulus)

    def size(self, shape: Shape) -> int:
        return self._packing(shape)[2] * 2 * len(self._modulus)

    def prepare(self, shape: Shape, loads: int = 1) -> None:
        self._encryptor.prepare(loads * self._packing(shape)[2])

    def load(self, words: Words, shape: Shape) -> bytes:
        width, slots, blocks = self._packing(shape)
        values = np.zeros(blocks * slots, "<u8")
        values[: shape.length] = words
        values &= np.uint64(2**shape.bits - 1)
        plain = np.zeros((blocks, len(self._modulus)), np.uint8)
        low_bytes = values.view(np.uint8).reshape(-1, 8)[:, :width]
        plain[:, : slots * width] = low_bytes.reshape(blocks, -1)
        return self._encryptor.encrypt(plain).tobytes()

    def unload(self, total: bytes, shape: Shape) -> Words:
        from wardsum.crypto import paillier

        check_total(self, total, shape)
        width, slots, blocks = self._packing(shape)
        ciphertexts = np.frombuffer(total, np.uint8).reshape(blocks, -1)
        plain = paillier.decrypt_blocks(self._private_key, ciphertexts)
        values = np.zeros((blocks * slots, 8), np.uint8)
        values[:, :width] = plain[:, : slots * width].reshape(-1, width)
        words: Words = values.view("<u8")[: shape.length, 0].astype(word_type(shape.bits))  # type: ignore[assignment]
        return words
