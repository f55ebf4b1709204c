"""Batch arithmetic on gmpy2, for any processor."""

from itertools import cycle

import gmpy2
import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.paillier.blocks import Blocks, byte_length, to_blocks, to_numbers


class GmpArithmetic:
    def __init__(self, root: int) -> None:
        self._root = gmpy2.mpz(root)
        self._modulus = self._root**2
        self._width = byte_length(self._modulus)

    def multiply_add(self, left: Blocks, right: Blocks, addend: Blocks) -> Blocks:
        rows = zip(to_numbers(left), cycle(to_numbers(right)), cycle(to_numbers(addend)))
        return to_blocks(((a * b + c) % self._modulus for a, b, c in rows), self._width)

    def power(self, bases: Blocks, exponent: int) -> Blocks:
        # powmod is a quarter faster, but its branches and look-ups follow the exponent.
        with gmpy2.context(allow_release_gil=True):
            powers = [gmpy2.powmod_sec(base, exponent, self._modulus) for base in to_numbers(bases)]
        return to_blocks(powers, self._width)

    def table(self, numbers: list[int]) -> NDArray[np.object_]:
        """Two digits in base root. Their product needs no high * high, which saves a fifth."""
        return np.array([divmod(number, self._root) for number in numbers], object)

    def products(
        self, table: NDArray[np.object_], picks: NDArray[np.uint32]
    ) -> NDArray[np.object_]:
        root, products = self._root, np.empty((len(picks), 2), object)
        for row, steps in enumerate(table[picks].tolist()):
            high, low = 0, 1
            for factors in steps:
                carry, digit = divmod(low * low, root)
                high, low = (2 * high * low + carry) % root, digit
                for other_high, other_low in factors:
                    carry, digit = divmod(low * other_low, root)
                    high, low = (high * other_low + low * other_high + carry) % root, digit
            products[row] = high, low
        return products

    def blocks(self, table: NDArray[np.object_]) -> Blocks:
        return to_blocks((high * self._root + low for high, low in table), self._width)
