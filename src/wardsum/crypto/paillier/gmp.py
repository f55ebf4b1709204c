"""Batch arithmetic on gmpy2, for any processor."""

from itertools import cycle

import gmpy2
import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.paillier.blocks import Blocks, byte_length, to_blocks, to_numbers


class GmpArithmetic:
    def __init__(self, root: int) -> None:
        self._modulus = gmpy2.mpz(root) ** 2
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
        return np.fromiter(map(gmpy2.mpz, numbers), object)

    def products(
        self, table: NDArray[np.object_], picks: NDArray[np.uint32]
    ) -> NDArray[np.object_]:
        modulus, products = self._modulus, np.empty(len(picks), object)
        with gmpy2.context(allow_release_gil=True):
            for row, steps in enumerate(table[picks].tolist()):
                product = 1
                for factors in steps:
                    product = product * product % modulus
                    for factor in factors:
                        product = product * factor % modulus
                products[row] = product
        return products

    def blocks(self, table: NDArray[np.object_]) -> Blocks:
        return to_blocks(table, self._width)
