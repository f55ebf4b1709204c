"""HEU's ZPaillier behind Wardsum's block interface, for like-for-like comparisons.

HEU works on whole arrays with its own threads, and keeps ciphertexts in its Montgomery form
between parties. Its keys are built from n, p and q through its MessagePack serialisation.
"""

import math
import os
import re
import secrets
import struct
from functools import cache
from typing import Any

import gmpy2
import numpy as np
from phe import PaillierPrivateKey, PaillierPublicKey

from wardsum.crypto import paillier
from wardsum.crypto.paillier.blocks import Blocks, byte_length, to_blocks
from wardsum.crypto.paillier.threads import thread_count

ZPAILLIER = struct.pack("<Q", 4)


def install() -> None:
    """Make this process encrypt, add and decrypt with HEU. Every party must call it."""
    paillier.Encryptor = Encryptor
    paillier.add_blocks = add_blocks
    paillier.decrypt_blocks = decrypt_blocks


class Encryptor:
    """HEU builds its table once for a key, and has no way to make randomisers ahead."""

    ready = 0

    def __init__(self, public_key: PaillierPublicKey) -> None:
        self._n = public_key.n
        self._kit = public_kit(self._n)

    def prepare(self, count: int) -> None:
        pass

    def encrypt(self, plaintexts: Blocks) -> Blocks:
        numbers = [int.from_bytes(row, "little") for row in plaintexts]
        encrypted = self._kit.encryptor().encrypt(plaintext_array(self._n, numbers))
        return _from_array(encrypted, byte_length(self._n**2))


def add_blocks(public_key: PaillierPublicKey, left: Blocks, right: Blocks) -> Blocks:
    total = public_kit(public_key.n).evaluator().add(_to_array(left), _to_array(right))
    return _from_array(total, left.shape[1])


def decrypt_blocks(private_key: PaillierPrivateKey, ciphertexts: Blocks) -> Blocks:
    n = private_key.public_key.n
    decrypted = (
        private_kit(private_key.p, private_key.q).decryptor().decrypt(_to_array(ciphertexts))
    )
    return to_blocks(integers(n, decrypted), byte_length(n))


def plaintext_array(n: int, numbers: list[int]) -> Any:
    """HEU's plaintexts are signed: they run from -n/2 to n/2."""
    heu = _heu()
    signed = [number - n if number > n // 2 else number for number in numbers]
    return heu.numpy.array(signed, heu.phe.BigintEncoder(heu.phe.SchemaType.ZPaillier))


def integers(n: int, plaintexts: Any) -> list[int]:
    heu = _heu()
    return [x % n for x in plaintexts.to_numpy(heu.phe.BigintEncoder(heu.phe.SchemaType.ZPaillier))]


@cache
def public_kit(n: int) -> Any:
    return _heu().numpy.setup(_public_key(n))


@cache
def private_kit(p: int, q: int) -> Any:
    heu, carmichael = _heu(), math.lcm(p - 1, q - 1)
    secret = _record(carmichael, pow(carmichael, -1, p * q), p, q)
    return heu.numpy.HeKit(heu.phe.setup(_public_key(p * q), heu.phe.SecretKey.load_from(secret)))


@cache
def _heu() -> Any:
    os.environ["YACL_NUM_THREADS"] = str(thread_count())
    import heu

    # HEU announces its thread pool on standard output, which --json needs for itself.
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        kit = heu.numpy.setup(heu.phe.SchemaType.Mock, 2048)
        kit.encryptor().encrypt(kit.array(list(range(64))))
    finally:
        os.dup2(output, 1)
        os.close(output)
    return heu


def _public_key(n: int) -> Any:
    base = gmpy2.powmod(-(secrets.randbelow(n) ** 2) % n, n, n * n)
    return _heu().phe.PublicKey.load_from(_record(n, base))


def _string(content: bytes) -> bytes:
    return struct.pack(">BH", 0xDA, len(content)) + content


def _record(*numbers: int) -> bytes:
    """Each number is little-endian, with its sign in the top bit."""
    fields = (number.to_bytes(number.bit_length() // 8 + 1, "little") for number in numbers)
    return bytes([0x90 + len(numbers)]) + b"".join(map(_string, fields)) + ZPAILLIER


def _to_array(blocks: Blocks) -> Any:
    count, width = blocks.shape
    record = np.frombuffer(_string(b"\x91" + _string(bytes(width + 1)) + ZPAILLIER), np.uint8)
    records = np.tile(record, (count, 1))
    records[:, 7 : 7 + width] = blocks
    head = struct.pack(">BBIBBBI", 0x94, 0xCE, count, 1, 1, 0xDD, count)  # rows, columns, rank
    return _heu().numpy.CiphertextArray.load_from(head + records.tobytes())


def _from_array(ciphertexts: Any, width: int) -> Blocks:
    data, blocks = ciphertexts.serialize(), []
    start = re.search(rb"\xda..\x91\xda", data, re.DOTALL).start()  # past the array's shape
    for _ in range(ciphertexts.size):
        size = int.from_bytes(data[start + 5 : start + 7], "big")
        blocks.append(data[start + 7 : start + 7 + min(size, width)].ljust(width, b"\0"))
        start += 7 + size + len(ZPAILLIER)
    return np.frombuffer(b"".join(blocks), np.uint8).reshape(-1, width)
