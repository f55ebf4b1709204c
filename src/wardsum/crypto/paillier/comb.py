"""Random powers of one base from a table: the comb method of Lim and Lee.

An exponent's bits are laid out as (tables, teeth, steps). Each table holds every product of its
teeth's powers of the base, so one look-up multiplies in `teeth` bits of the exponent.
"""

import math
import os
import weakref
from dataclasses import dataclass

import gmpy2
import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.paillier.arithmetic import Arithmetic, Table
from wardsum.crypto.paillier.blocks import Blocks
from wardsum.crypto.paillier.threads import fill

SQUARING_COST = 0.7  # of a product
PROCESS_TABLE_BYTES = 256 << 20
SMALL_TABLE_BYTES = 1 << 20

_live_table_bytes: list[int] = []


@dataclass(frozen=True)
class Geometry:
    tables: int
    teeth: int
    steps: int

    @property
    def entries(self) -> int:
        return self.tables << self.teeth

    def cost(self, powers: int) -> float:
        """Products to make so many powers."""
        return powers * self.steps * (self.tables + SQUARING_COST)


def _entry_bytes(key_bits: int) -> int:
    return key_bits // 3  # a number modulo n², with either implementation's overhead


def best_geometry(key_bits: int, powers: int, entry_cost: int = 1) -> Geometry:
    """The cheapest way to make so many powers with exponents of half the key's length or more."""
    # Each table takes a share of what is left, so a simulator's hundred sites fit in one process.
    left = PROCESS_TABLE_BYTES - sum(_live_table_bytes)
    most_entries = max(left // 5, SMALL_TABLE_BYTES) // _entry_bytes(key_bits)
    geometries = (
        Geometry(tables, teeth, math.ceil(key_bits / (2 * tables * teeth)))
        for tables in range(1, 17)
        for teeth in range(2, 17)
    )
    fitting = (geometry for geometry in geometries if geometry.entries <= most_entries)
    return min(fitting, key=lambda geometry: entry_cost * geometry.entries + geometry.cost(powers))


class Comb:
    def __init__(self, arithmetic: Arithmetic, base: int, n: int, geometry: Geometry) -> None:
        self.geometry = geometry
        self.table_bytes = geometry.entries * _entry_bytes(n.bit_length())
        self._arithmetic = arithmetic
        _live_table_bytes.append(self.table_bytes)
        weakref.finalize(self, _live_table_bytes.remove, self.table_bytes)
        powers = [base]
        while len(powers) < geometry.tables * geometry.teeth:
            powers.append(gmpy2.powmod(powers[-1], 1 << geometry.steps, n * n))
        self._table = self._subset_products(powers)

    def random_powers(self, count: int) -> Blocks:
        """The base to fresh exponents, uniform over tables * teeth * steps bits."""
        shape = count, self.geometry.steps, self.geometry.tables
        random = np.frombuffer(os.urandom(2 * math.prod(shape)), np.uint16).reshape(shape)
        return self.powers(random & np.uint16((1 << self.geometry.teeth) - 1))

    def powers(self, digits: NDArray[np.uint16]) -> Blocks:
        """Bit b of digits[row, s, t] is the exponent's bit (t * teeth + b + 1) * steps - 1 - s."""
        starts = np.arange(self.geometry.tables, dtype=np.uint32) << self.geometry.teeth
        return self._arithmetic.blocks(self._arithmetic.products(self._table, digits + starts))

    def _subset_products(self, powers: list[int]) -> Table:
        """Double every table once for each tooth, at one product an entry."""
        arithmetic, tables, teeth = self._arithmetic, self.geometry.tables, self.geometry.teeth
        seeds = arithmetic.table([1, *powers])
        table = np.empty((self.geometry.entries, *seeds.shape[1:]), seeds.dtype)
        starts = np.arange(tables, dtype=np.uint32)[:, None] << teeth
        table[starts] = seeds[0]
        for tooth in range(teeth):
            table[starts[:, 0] + (1 << tooth)] = seeds[1 + tooth :: teeth]
            known = (starts + np.arange(1, 1 << tooth, dtype=np.uint32)).ravel()
            picks = np.stack([known, known >> teeth << teeth | 1 << tooth], axis=1)
            table[known + (1 << tooth)] = self._pair_products(table, picks)
        return table

    def _pair_products(self, table: Table, pairs: NDArray[np.uint32]) -> Table:
        products = np.empty_like(table[: len(pairs)])
        fill(products, lambda rows: self._arithmetic.products(table, pairs[rows, None]))
        return products
