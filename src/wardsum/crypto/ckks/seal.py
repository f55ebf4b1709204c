"""SEAL's CKKS at fixed parameters, with public keys and ciphertexts as bare coefficients.

SEAL's own format is compressed and names its parameters. Bare coefficients have a fixed size, add
without SEAL, and leave another party no length, parameter or compressed stream to choose.
"""

import struct
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError

DEGREE = 4096
# 109 bits in all, the most that keeps 128-bit security at this degree. Ciphertexts use the first
# prime alone; dividing by the second removes most of the noise of encryption.
PRIMES = (1152921504606830593, 562949953216513)
SCALE_BITS = 21
CIPHERTEXT_WORDS = 2 * DEGREE
PUBLIC_KEY_BYTES = 8 * CIPHERTEXT_WORDS * len(PRIMES)

Coefficients = NDArray[np.uint64]


def generate_keys() -> tuple[bytes, bytes]:
    """The public key, for the manifest, and the secret key, for the researcher to store."""
    context = _new_context()
    public = _coefficients(context.data.public_key().data(), PUBLIC_KEY_BYTES // 8)
    return public.tobytes(), _serialised(context, secret=True)


def check_public_key(key: bytes) -> None:
    bounds = np.array(PRIMES, np.uint64)[:, None]
    if (
        len(key) != PUBLIC_KEY_BYTES
        or (np.frombuffer(key, "<u8").reshape(2, len(PRIMES), DEGREE) >= bounds).any()
    ):
        raise WardsumError(
            "The study's CKKS public key has the wrong size or a coefficient out of range.",
            "Submit the study again, with the version of Wardsum that the sites run.",
        )


class Encryptor:
    """Encrypts DEGREE reals at a time, as the two parts of DEGREE / 2 complex slots."""

    def __init__(self, public_key: bytes) -> None:
        check_public_key(public_key)
        blank = _new_context()
        key = _seal_ciphertext(blank.data.seal_context().key_parms_id(), public_key, scale=1)
        # Protobuf merges what is appended: here, public_context.public_key.
        message = _serialised(blank, secret=False) + _field(2, _field(1, key))
        self._context = _tenseal().context_from(message, n_threads=1).data
        self._encoder = _tenseal().sealapi.CKKSEncoder(self._context.seal_context())

    def encrypt(self, values: NDArray[np.float64]) -> Coefficients:
        plaintext, ciphertext = _tenseal().sealapi.Plaintext(), _tenseal().sealapi.Ciphertext()
        self._encoder.encode(values.view(np.complex128).tolist(), 2.0**SCALE_BITS, plaintext)
        self._context.encryptor().encrypt(plaintext, ciphertext)
        return _coefficients(ciphertext.dyn_array(), CIPHERTEXT_WORDS)


class Decryptor:
    def __init__(self, secret_key: bytes) -> None:
        self._context = _tenseal().context_from(secret_key, n_threads=1)
        self._seal = self._context.data.seal_context()
        self._encoder = _tenseal().sealapi.CKKSEncoder(self._seal)

    def decrypt(self, coefficients: Coefficients) -> NDArray[np.float64]:
        reduced = (coefficients % PRIMES[0]).tobytes()
        framed = _seal_ciphertext(self._seal.first_parms_id(), reduced, scale=2**SCALE_BITS)
        (ciphertext,) = _tenseal().ckks_vector_from(self._context, _field(2, framed)).ciphertext()
        plaintext = _tenseal().sealapi.Plaintext()
        self._context.data.decryptor().decrypt(ciphertext, plaintext)
        return np.array(self._encoder.decode_complex(plaintext)).view(np.float64)


@cache
def _tenseal() -> Any:
    try:
        import tenseal.sealapi
    except ImportError:
        raise WardsumError(
            "CKKS needs TenSEAL, which is not installed.", "Install Wardsum with its ckks extra."
        ) from None
    return tenseal


def _new_context() -> Any:
    sizes = [prime.bit_length() for prime in PRIMES]
    scheme = _tenseal().SCHEME_TYPE.CKKS
    return _tenseal().context(scheme, DEGREE, coeff_mod_bit_sizes=sizes, n_threads=1)


def _serialised(context: Any, secret: bool) -> bytes:
    return bytes(
        context.serialize(
            save_public_key=False,
            save_secret_key=secret,
            save_galois_keys=False,
            save_relin_keys=False,
        )
    )


def _coefficients(array: Any, count: int) -> Coefficients:
    return np.fromiter(map(array.__getitem__, range(count)), "<u8", count)


def _seal_ciphertext(parms_id: list[int], coefficients: bytes, scale: int) -> bytes:
    """As SEAL 4's Ciphertext::save writes two polynomials in NTT form, uncompressed."""
    words = len(coefficients) // 8
    head = struct.pack("<4Q?3QdQ", *parms_id, True, 2, DEGREE, words // CIPHERTEXT_WORDS, scale, 1)
    return _seal_object(head + _seal_object(struct.pack("<Q", words) + coefficients))


def _seal_object(content: bytes) -> bytes:
    header = _tenseal().sealapi.Serialization.SEALHeader()
    fields = header.magic, header.header_size, header.version_major, header.version_minor
    return struct.pack("<H3B3xQ", *fields, header.header_size + len(content)) + content


def _field(number: int, content: bytes) -> bytes:
    """A protobuf field of 2^14 to 2^21 bytes, whose length is a varint of three."""
    size = len(content)
    return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + content
