"""Adding and decrypting ciphertexts."""

import gmpy2
import numpy as np
from phe import PaillierPrivateKey, PaillierPublicKey

from wardsum.crypto.paillier.arithmetic import arithmetic_for
from wardsum.crypto.paillier.blocks import (
    Blocks,
    byte_length,
    check_shape,
    constant,
    to_blocks,
    to_numbers,
)
from wardsum.crypto.paillier.threads import fill
from wardsum.errors import WardsumError

# An addition is so cheap that only a long batch repays loading the kernel.
ADDITIONS_PER_ROW = 32


def add_blocks(public_key: PaillierPublicKey, left: Blocks, right: Blocks) -> Blocks:
    """Ciphertexts of the sums, row by row. Any bytes are taken as numbers modulo n²."""
    check_shape(left, public_key.nsquare, "ciphertexts")
    check_shape(right, public_key.nsquare, "ciphertexts")
    if len(left) != len(right):
        raise WardsumError(
            f"{len(left)} ciphertexts cannot be added to {len(right)}.",
            "Add contributions to the same release.",
        )
    arithmetic = arithmetic_for(public_key.n, len(left) // ADDITIONS_PER_ROW)
    out = np.empty(left.shape, np.uint8)
    fill(out, lambda rows: arithmetic.multiply_add(left[rows], right[rows], constant(0)))
    return out


def decrypt_blocks(private_key: PaillierPrivateKey, ciphertexts: Blocks) -> Blocks:
    """Decrypt by the Chinese remainder theorem.

    c^(p-1) mod p² is 1 + pL. Times p's weight, pL becomes n times p's share of the plaintext. So
    the two halves are joined modulo n², and the only division is by the public n.
    """
    n, p, q = private_key.public_key.n, private_key.p, private_key.q
    check_shape(ciphertexts, n * n, "ciphertexts")
    modulo = {root: arithmetic_for(root, len(ciphertexts)) for root in (n, p, q)}
    # phe's hp is -1/q modulo p, and its hq is -1/p modulo q.
    weights = {p: -((q * private_key.hp) ** 2) % n**2, q: -((p * private_key.hq) ** 2) % n**2}
    offset = constant(-sum(weights.values()) % n**2)

    def decrypt(rows: slice) -> Blocks:
        total = offset
        for prime, weight in weights.items():
            powers = modulo[prime].power(ciphertexts[rows], prime - 1)
            total = modulo[n].multiply_add(powers, constant(weight), total)
        plaintexts, remainders = zip(
            *(gmpy2.f_divmod(x, n) for x in to_numbers(total)), strict=True
        )
        # What a multiple of n would "decrypt" to is enough to factor n.
        if any(remainders):
            raise WardsumError(
                "A block is not a Paillier ciphertext: it shares a factor with n.",
                "Check that it was made with this key and arrived whole.",
            )
        return to_blocks(plaintexts, byte_length(n))

    out = np.empty((len(ciphertexts), byte_length(n)), np.uint8)
    fill(out, decrypt)
    return out
