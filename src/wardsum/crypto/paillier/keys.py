"""Standard Paillier keys whose primes suit short fixed-base randomisers."""

import math
import operator
import secrets
from functools import lru_cache

import gmpy2
from phe import PaillierPrivateKey, PaillierPublicKey

from wardsum.errors import WardsumError

KEY_BITS = range(2048, 4096 + 1, 256)


class StudyPublicKey(PaillierPublicKey):  # type: ignore[misc]
    """A key with p ≡ q ≡ 3 (mod 4) and gcd(p-1, q-1) = 2, which n alone does not show."""


def generate_keypair(bits: int = 2048) -> tuple[PaillierPublicKey, PaillierPrivateKey]:
    _check_size(bits)
    while True:
        p, q = _prime(bits // 2), _prime(bits // 2)
        if _suit_each_other(p, q):
            private_key = study_private_key(p, q)
            return private_key.public_key, private_key


@lru_cache(maxsize=16)
def study_public_key(n: int) -> PaillierPublicKey:
    """Rebuild a public key that `generate_keypair` made, perhaps at another party."""
    n = operator.index(n)
    _check_size(n.bit_length())
    if n < 0 or n % 2 == 0:
        raise WardsumError(
            "The Paillier modulus is even or negative, so it is no product of two odd primes.",
            "Use a key from generate_keypair.",
        )
    return StudyPublicKey(n)


def study_private_key(p: int, q: int) -> PaillierPrivateKey:
    """Rebuild a private key that `generate_keypair` made."""
    p, q = operator.index(p), operator.index(q)
    public_key = study_public_key(p * q)
    if not _suit_each_other(p, q):
        raise WardsumError(
            "These are not the primes of a study's Paillier key.",
            "Use a key from generate_keypair, or phe's own classes for a key made elsewhere.",
        )
    return PaillierPrivateKey(public_key, p, q)


def _check_size(bits: int) -> None:
    if not isinstance(bits, int) or bits not in KEY_BITS:
        raise WardsumError(
            f"A Paillier key of {bits!r} bits is not allowed.",
            f"Use {KEY_BITS[0]} to {KEY_BITS[-1]} bits, in steps of {KEY_BITS.step}.",
        )


def _suit_each_other(p: int, q: int) -> bool:
    return (
        min(p, q) > 0
        and p.bit_length() == q.bit_length()
        and p % 4 == q % 4 == 3
        and math.gcd(p - 1, q - 1) == 2
        and gmpy2.is_strong_prp(p, 2)
        and gmpy2.is_strong_prp(q, 2)
    )


def _prime(bits: int) -> int:
    while True:
        # The two top bits give n its full length; the two low bits make the prime 3 modulo 4.
        candidate = secrets.randbits(bits) | 3 << bits - 2 | 3
        if gmpy2.is_prime(candidate, 40):
            return candidate
