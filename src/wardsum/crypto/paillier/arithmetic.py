"""The batch arithmetic that Paillier needs, and the choice of who does it."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.paillier.blocks import Blocks
from wardsum.crypto.paillier.gmp import GmpArithmetic

# Residues in an implementation's own form, one along the first axis.
Table = NDArray[Any]


class Arithmetic(Protocol):
    """Arithmetic modulo the square of an odd root. Blocks come back fully reduced."""

    def multiply_add(self, left: Blocks, right: Blocks, addend: Blocks) -> Blocks:
        """left * right + addend. None is wider than the modulus; the last two may be one row."""

    def power(self, bases: Blocks, exponent: int) -> Blocks:
        """Bases of any width to one positive exponent, which may be secret, as may the root."""

    def table(self, numbers: list[int]) -> Table: ...

    def products(self, table: Table, picks: NDArray[np.uint32]) -> Table:
        """For each row of picks (count, steps, factors): start from 1, and at each step square,
        then multiply by the entries picked."""

    def blocks(self, table: Table) -> Blocks: ...


def arithmetic_for(root: int, rows: int) -> Arithmetic:
    return GmpArithmetic(root)
