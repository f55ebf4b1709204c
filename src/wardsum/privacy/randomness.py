"""Secret random numbers for noise and sampling."""

import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_BLOCK_BYTES, _NONCE_BYTES = 16, 12


class Keystream:
    """AES-256 in counter mode, under a key from the operating system.

    Make one inside the call that needs it and let it go: then no seed reaches it, and there is no
    state for a fork or a checkpoint to repeat.
    """

    def __init__(self) -> None:
        # GCM is counter mode plus a tag, which goes unused. OpenSSL runs it twice as fast as CTR.
        cipher = Cipher(algorithms.AES(os.urandom(32)), modes.GCM(bytes(_NONCE_BYTES)))
        self._encryptor = cipher.encryptor()

    def words(self, count: int) -> NDArray[np.uint64]:
        # The cipher asks for a spare block at the end of its output.
        words = np.empty(count + _BLOCK_BYTES // 8, np.uint64)
        self._encryptor.update_into(bytes(8 * count), words.data.cast("B"))
        return words[:count]

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Multiples of 2^-53 in [0, 1), all equally likely."""
        words = self.words(count)
        words >>= np.uint64(11)
        uniform = words.view(np.int64).astype(np.float64)
        uniform *= 2.0**-53
        return uniform

    def below(self, bound: int, count: int) -> NDArray[np.int64]:
        """Integers in [0, bound), exactly uniform."""
        words = self.words(count)
        values = (words % np.uint64(bound)).view(np.int64)
        biased = np.flatnonzero(words < np.uint64(2**64 % bound))
        if biased.size:
            values[biased] = self.below(bound, biased.size)
        return values
