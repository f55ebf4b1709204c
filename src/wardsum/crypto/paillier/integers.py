"""The block operations on sequences of raw integers, for users of phe."""

import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import SupportsIndex

from phe import PaillierPrivateKey, PaillierPublicKey

from wardsum.crypto.paillier.blocks import Blocks, byte_length, to_blocks
from wardsum.crypto.paillier.encryptor import Encryptor
from wardsum.crypto.paillier.operations import decrypt_blocks
from wardsum.errors import WardsumError

# Keeps a key's table between calls. Keys with one n are equal, so the type must tell them apart.
_encryptor = lru_cache(maxsize=2, typed=True)(Encryptor)


def encrypt_many(public_key: PaillierPublicKey, plaintexts: Iterable[SupportsIndex]) -> list[int]:
    """Encrypt integers from 0 to n - 1, as `public_key.raw_encrypt` does one."""
    blocks = _checked(plaintexts, public_key.n, "Plaintext", "n")
    return _integers(_encryptor(public_key).encrypt(blocks))


def decrypt_many(
    private_key: PaillierPrivateKey, ciphertexts: Iterable[SupportsIndex]
) -> list[int]:
    """Decrypt raw ciphertexts, as `private_key.raw_decrypt` does one."""
    blocks = _checked(ciphertexts, private_key.public_key.nsquare, "Ciphertext", "n²")
    return _integers(decrypt_blocks(private_key, blocks))


def _checked(values: Iterable[SupportsIndex], bound: int, name: str, bound_name: str) -> Blocks:
    numbers = []
    for position, value in enumerate(values):
        try:
            numbers.append(operator.index(value))
        except TypeError:
            raise WardsumError(
                f"{name} {position} is of type {type(value).__name__}, not an integer.",
                "Pass raw integers: scale and round a float, and call an EncryptedNumber's "
                "ciphertext().",
            ) from None
        if not 0 <= numbers[-1] < bound:
            raise WardsumError(
                f"{name} {position} is outside the range 0 to {bound_name} - 1.",
                f"Check the key, and write a negative number x as x % {bound_name}.",
            )
    return to_blocks(numbers, byte_length(bound))


def _integers(blocks: Blocks) -> list[int]:
    return [int.from_bytes(row, "little") for row in blocks]
