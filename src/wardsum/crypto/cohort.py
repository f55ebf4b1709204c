"""What a cohort's sites can do with a secret that the researcher lacks: hide a sum, and check one.

A tag is Carter and Wegman's inner product under a one-time pad, as in SPDZ. Tags add up with the
vectors, and whoever lacks the secret alters a sum unnoticed with a chance of at most 2^-64.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from numpy.typing import NDArray

from wardsum.crypto.fixed_point import Words
from wardsum.crypto.masks import add_streams
from wardsum.crypto.streams import Stream

Integers = NDArray[np.int64]

TAG_BITS = 127
_PRIME = (1 << TAG_BITS) - 1
# Products of 16-bit limbs add up exactly in float64 over a piece, which also fits the cache.
_PIECE, _LIMB_BITS, _LIMBS = 1 << 13, 16, 4


class CohortSecret:
    def __init__(self, parts: Iterable[bytes]) -> None:
        digests = b"".join(hashlib.sha256(part).digest() for part in parts)
        self._secret = hashlib.sha256(b"wardsum cohort secret 1" + digests).digest()
        self.commitment = self._key(b"", "commitment")

    def hide(self, words: Words, site: str, context: bytes) -> None:
        """Add, in place, one site's pad."""
        add_streams(words, [(np.add, self._key(context, "pad", site))])

    def reveal(self, words: Words, sites: Iterable[str], context: bytes) -> None:
        """Take, in place, these sites' pads from their sum."""
        add_streams(words, [(np.subtract, self._key(context, "pad", site)) for site in sites])

    def tag(
        self, values: Integers, label: str, sites: Iterable[str], context: bytes, bits: int = 64
    ) -> int:
        """Of one site's values, or of the sum of several sites'. All fit in so many signed bits."""
        pads = (int.from_bytes(self._key(context, "tag pad", label, site)) for site in sites)
        product = _inner_product(values, bits, self._key(context, "tag key", label))
        return (product + sum(pads)) % _PRIME

    def _key(self, context: bytes, *labels: str) -> bytes:
        info = json.dumps([context.hex(), *labels]).encode()
        return HKDFExpand(SHA256(), 32, info).derive(self._secret)


def tag_to_limbs(tag: int, bits: int) -> list[int]:
    return [(tag >> shift) % (1 << bits) for shift in range(0, TAG_BITS, bits)]


def tag_from_limbs(limbs: Sequence[int], bits: int) -> int:
    """The limbs may be sums, which hold their carries."""
    return sum(limb << place * bits for place, limb in enumerate(limbs)) % _PRIME


def _inner_product(values: Integers, bits: int, key: bytes) -> int:
    """Exactly, with one 64-bit number of the key's stream for each value."""
    limbs, stream = _limbs(values, bits), Stream(key)
    numbers = np.empty((_PIECE, _LIMBS), "<u2")
    # A piece adds less than 2^45 to each, so these hold 2^31 values.
    sums = np.zeros((len(limbs), _LIMBS), np.int64)
    for start in range(0, len(values), _PIECE):
        factors = numbers[: len(values) - start]
        stream.fill(factors)
        piece = np.array([limb[start : start + _PIECE] for limb in limbs], np.float64)
        sums += (piece @ factors.astype(np.float64)).astype(np.int64)
    return sum(int(sums[i, j]) << _LIMB_BITS * (i + j) for i, j in np.ndindex(sums.shape))


def _limbs(values: Integers, bits: int) -> list[NDArray[np.integer]]:
    """The last has the sign. Their number is public, so the work tells nothing of the values."""
    *low, top = range(math.ceil(bits / _LIMB_BITS))
    unsigned = np.ascontiguousarray(values, "<i8").view("<u2").reshape(-1, _LIMBS)
    return [*(unsigned[:, place] for place in low), unsigned[:, top].view("<i2")]
