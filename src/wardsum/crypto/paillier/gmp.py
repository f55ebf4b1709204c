"""Batch arithmetic on gmpy2, for any processor."""

from itertools import cycle

import gmpy2
import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.paillier.blocks import Blocks, byte_length, to_blocks, to_numbers


class GmpArithmetic:
    entry_cost = 6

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
        return np.array([self._entry(number, 0) for number in numbers], object)

    def products(
        self, table: NDArray[np.object_], picks: NDArray[np.uint32]
    ) -> NDArray[np.object_]:
        modulus, products = self._modulus, np.empty((len(picks), 2), object)
        with gmpy2.context(allow_release_gil=True):
            for row, steps in enumerate(picks):
                product, slope = 1, 0
                for factors in table[steps].tolist():
                    product, slope = product * product % modulus, 2 * slope
                    for digit, other_slope in factors:
                        product = product * digit % modulus
                        slope += other_slope
                products[row, 0], products[row, 1] = self._entry(product, slope)
        return products

    def blocks(self, table: NDArray[np.object_]) -> Blocks:
        root = self._root
        return to_blocks(
            (digit + digit * slope % root * root for digit, slope in table), self._width
        )

    def _entry(self, unit: int, slope: int) -> tuple[int, int]:
        """unit * (1 + slope * root), rewritten with a first factor below the root.

        Slopes add when entries multiply, so a product with an entry has half the usual length.
        """
        high, digit = divmod(unit, self._root)
        return digit, (slope + high * gmpy2.invert(digit, self._root)) % self._root
