"""Pairwise masks that cancel in the cohort's sum (Bonawitz et al., 2017, without recovery)."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from wardsum.crypto.fixed_point import Words
from wardsum.crypto.streams import PIECE_BYTES, Stream
from wardsum.errors import WardsumError


def add_streams(words: Words, streams: Iterable[tuple[np.ufunc, bytes]]) -> None:
    """Add or subtract, in place, the stream of each AES key."""
    ciphers = [(apply, Stream(key)) for apply, key in streams]
    buffer = np.empty(PIECE_BYTES // words.itemsize, words.dtype)
    for start in range(0, len(words), len(buffer)):
        piece = words[start : start + len(buffer)]
        stream = buffer[: len(piece)]
        for apply, cipher in ciphers:
            cipher.fill(stream)
            apply(piece, stream, out=piece)


class StudyKey:
    """One party's X25519 key for one study."""

    def __init__(self, secret: bytes | None = None) -> None:
        self._key = (
            X25519PrivateKey.generate()
            if secret is None
            else X25519PrivateKey.from_private_bytes(secret)
        )
        self._shared: dict[bytes, bytes] = {}
        self.public = self._key.public_key().public_bytes_raw()

    @property
    def secret(self) -> bytes:
        return self._key.private_bytes_raw()

    @property
    def contribution(self) -> bytes:
        """This party's part of the cohort secret. It says nothing of the key."""
        return HKDF(SHA256(), 32, salt=None, info=b"wardsum contribution 1").derive(self.secret)

    def mask(self, words: Words, peers: Iterable[bytes], context: bytes) -> None:
        """Add, in place, one stream for each peer, which that peer's own `mask` takes away.

        A context must never be used for two different vectors.
        """
        streams = [
            (np.add if self.public < peer else np.subtract, self._stream_key(peer, context))
            for peer in peers
        ]
        add_streams(words, streams)

    def _stream_key(self, peer: bytes, context: bytes) -> bytes:
        try:
            if peer not in self._shared:
                self._shared[peer] = self._key.exchange(X25519PublicKey.from_public_bytes(peer))
        except ValueError:
            raise WardsumError(
                "A party's study key is not a usable X25519 key.", "Submit the study again."
            ) from None
        pair = b"".join(sorted([self.public, peer]))
        info = b"wardsum mask 1" + pair + context
        return HKDF(SHA256(), 32, salt=None, info=info).derive(self._shared[peer])
