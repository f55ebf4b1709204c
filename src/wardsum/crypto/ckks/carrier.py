"""Exact integer sums through CKKS, whose own arithmetic is approximate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wardsum.crypto.adder import Adder, CkksAdder
from wardsum.crypto.carriers import Shape, check_total
from wardsum.crypto.ckks import seal
from wardsum.crypto.fixed_point import Words, carry_bits, word_type
from wardsum.errors import WardsumError

LIMB_BITS = 32
# A sum times the scale must stay below half the prime. The sign costs one bit, and a coefficient
# can be √2 times a slot's real or imaginary part.
SUM_BITS = seal.PRIMES[0].bit_length() - 2 - seal.SCALE_BITS
# Noise grows with the root of the cohort. Here a misrounded sum is 47 standard deviations away.
MOST_SITES = 1024


@dataclass(frozen=True)
class _Packing:
    """A wide value is cut into limbs; narrow ones share a real, with room for their sums."""

    limbs: int
    limb_bits: int
    width: int
    per_real: int
    ciphertexts: int


def _packing(shape: Shape) -> _Packing:
    if shape.sites > MOST_SITES:
        raise WardsumError(
            f"CKKS adds exactly for at most {MOST_SITES} sites, not {shape.sites}.",
            "Use Paillier or masks.",
        )
    carry = carry_bits(shape.sites)
    limbs = -(-shape.bits // min(LIMB_BITS, SUM_BITS - carry))
    limb_bits = -(-shape.bits // limbs)
    per_real = SUM_BITS // (limb_bits + carry)
    ciphertexts = -(-shape.length * limbs // (per_real * seal.DEGREE))
    return _Packing(limbs, limb_bits, limb_bits + carry, per_real, ciphertexts)


class PackedCkks:
    """A long vector goes in segments, one ciphertext each."""

    def __init__(self, public_key: bytes, secret_key: bytes | None = None) -> None:
        self._public_key, self._secret_key = public_key, secret_key

    @cached_property
    def _encryptor(self) -> seal.Encryptor:
        return seal.Encryptor(self._public_key)

    @cached_property
    def _decryptor(self) -> seal.Decryptor:
        assert self._secret_key, "Only the researcher holds the secret key."
        return seal.Decryptor(self._secret_key)

    def adder(self, shape: Shape) -> Adder:
        return CkksAdder(prime=seal.PRIMES[0])

    def size(self, shape: Shape) -> int:
        return _packing(shape).ciphertexts * seal.CIPHERTEXT_WORDS * 8

    def prepare(self, shape: Shape, loads: int = 1) -> None:
        return

    def load(self, words: Words, shape: Shape) -> bytes:
        packing = _packing(shape)
        low_bits = words.astype(np.uint64) & np.uint64(2**shape.bits - 1)
        limbs = np.zeros(packing.ciphertexts * seal.DEGREE * packing.per_real, np.uint64)
        limbs[: shape.length * packing.limbs] = _cut(low_bits, packing.limbs, packing.limb_bits)
        reals = _join(limbs, packing.per_real, packing.width).astype(np.float64)
        return b"".join(self._encryptor.encrypt(row).data for row in reals.reshape(-1, seal.DEGREE))

    def unload(self, total: bytes, shape: Shape) -> Words:
        check_total(self, total, shape)
        packing = _packing(shape)
        ciphertexts = np.frombuffer(total, "<u8").reshape(-1, seal.CIPHERTEXT_WORDS)
        reals = np.concatenate([self._decryptor.decrypt(row) for row in ciphertexts])
        sums = np.rint(reals, out=reals).astype(np.int64).view(np.uint64)
        limbs = _cut(sums, packing.per_real, packing.width)[: shape.length * packing.limbs]
        words: Words = _join(limbs, packing.limbs, packing.limb_bits).astype(word_type(shape.bits))  # type: ignore[assignment]
        return words


def _cut(numbers: seal.Coefficients, count: int, bits: int) -> seal.Coefficients:
    shifts = np.arange(count, dtype=np.uint64) * np.uint64(bits)
    return (numbers[:, None] >> shifts & np.uint64(2**bits - 1)).ravel()


def _join(digits: seal.Coefficients, count: int, bits: int) -> seal.Coefficients:
    """Undo `_cut`. A digit that has outgrown its bits carries into the next."""
    weights = np.uint64(1) << np.arange(count, dtype=np.uint64) * np.uint64(bits)
    return digits.reshape(-1, count) @ weights
