"""The AES-256-CTR stream of a key, counted from zero."""

from typing import Any

from Crypto.Cipher import AES
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

# So much of a stream fits in the processor's cache beside as much of a vector.
PIECE_BYTES = 1 << 18
_ZEROS = memoryview(bytes(PIECE_BYTES))
_BLOCK_BYTES, _NONCE_BYTES = 16, 12
_FIRST_COUNTERS = (0).to_bytes(_BLOCK_BYTES) + (1).to_bytes(_BLOCK_BYTES)


class Stream:
    """GCM is the same stream from its third block on, and OpenSSL runs it over twice as fast."""

    def __init__(self, key: bytes) -> None:
        self._first = AES.new(key, AES.MODE_ECB).encrypt(_FIRST_COUNTERS)
        self._rest = Cipher(algorithms.AES(key), modes.GCM(bytes(_NONCE_BYTES))).encryptor()

    def fill(self, piece: NDArray[Any]) -> None:
        """With the next bytes, at most `PIECE_BYTES` of them."""
        space = piece.data.cast("B")
        first, self._first = self._first[: len(space)], self._first[len(space) :]
        space[: len(first)] = first
        self._rest.update_into(_ZEROS[: len(space) - len(first)], space[len(first) :])
