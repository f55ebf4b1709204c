"""Eight Montgomery reductions at once, as LLVM instructions.

With R = 2^(52 * limbs), each sets out = (products + addend + quotient * modulus) / R, for the one
quotient below R that makes the division exact. The modulus array ends in -1/modulus mod 2^52.

The sum is built in tiles of ten limbs by ten, so that the twenty columns being added to stay in
registers. Loops and addresses depend on the number of limbs alone.

Carry bound: carries wait until a column is complete. By then it has taken a low and a high half
from each limb of two products and of quotient * modulus, one limb of the addend, and a carry. That
is at most 6 * limbs + 2 terms below 2^52, which fit in 64 bits up to MOST_LIMBS.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

from llvmlite import ir
from numba.core import cgutils

from wardsum.crypto.paillier.ifma.vectors import (
    LIMB_BITS,
    MASK,
    SHIFT,
    WORD,
    ZERO,
    Emitter,
    Vectors,
    outlined,
)

TILE = 10
MOST_LIMBS = (2 ** (64 - LIMB_BITS) - 2) // 6 // TILE * TILE


class Reduction(Vectors):
    """Emits one reduction. Pass `place` completes the ten columns from limb `place` on."""

    def __init__(self, builder: ir.IRBuilder, limbs: ir.Value) -> None:
        super().__init__(builder)
        self.limbs = limbs
        self.columns = [self.variable() for _ in range(2 * TILE)]

    def emit(self, add_products: Callable[..., None], *arrays: ir.Value) -> None:
        builder, limbs = self.builder, self.limbs
        out, quotient, modulus, addend, *factors = arrays
        with self._tiles(WORD(0), builder.add(limbs, limbs)) as place:
            carried = [builder.load(column) for column in self.columns[TILE:]]
            for column in self.columns:
                builder.store(ZERO, column)
            add_products(self, place, *factors)
            for j, value in enumerate(carried):
                self._add(j, value)
            self._add_tiles(place, quotient, modulus, stop=place)
            with builder.if_else(builder.icmp_signed("<", place, limbs)) as (lower, upper):
                with lower:
                    for j in range(TILE):
                        self._add(j, self.load(self.at(addend, place), j))
                    self._cancel(self.at(quotient, place), modulus)
                with upper:
                    self._write(self.at(out, builder.sub(place, limbs)))

    def product(self, place: ir.Value, a: ir.Value, b: ir.Value) -> None:
        self._add_tiles(place, a, b, stop=self.builder.add(place, WORD(TILE)))

    def two_products(self, place: ir.Value, *factors: ir.Value) -> None:
        self.product(place, *factors[:2])
        self.product(place, *factors[2:])

    def doubled_product(self, place: ir.Value, a: ir.Value, b: ir.Value) -> None:
        self.product(place, a, b)
        self._double()

    def square(self, place: ir.Value, a: ir.Value) -> None:
        """Multiply each pair of different limbs once, double, and add the limbs' own squares."""
        builder = self.builder
        half = builder.lshr(place, WORD(1))
        self._add_tiles(place, a, a, stop=half)
        on_diagonal = builder.icmp_signed("==", builder.urem(half, WORD(TILE)), WORD(0))
        with builder.if_else(on_diagonal) as (diagonal, elsewhere):
            with diagonal:
                tile = self._load_tile(a, half)
                for i in range(TILE):
                    self._add_row(i + i + 1, tile[i], tile[i + 1 :])
                self._double()
                for i in range(TILE):
                    self._add_row(i + i, tile[i], [tile[i]])
            with elsewhere:
                self._double()

    def _add_tiles(self, place: ir.Value, a: ir.Value, b: ir.Value, stop: ir.Value) -> None:
        """Add a[i:] * b[place - i:], a tile of each, for every i below `stop` that has both."""
        builder, limbs = self.builder, self.limbs
        start = builder.sub(builder.add(place, WORD(TILE)), limbs)
        start = builder.select(builder.icmp_signed(">", start, WORD(0)), start, WORD(0))
        stop = builder.select(builder.icmp_signed("<", stop, limbs), stop, limbs)
        with self._tiles(start, stop) as i:
            tile, rows = self._load_tile(a, i), self.at(b, builder.sub(place, i))
            for j in range(TILE):
                self._add_row(j, self.load(rows, j), tile)

    def _cancel(self, quotient: ir.Value, modulus: ir.Value) -> None:
        """Choose ten limbs of the quotient, each to make its column a multiple of 2^52."""
        for j in range(TILE):
            column = self.builder.load(self.columns[j])
            limb = self.low(ZERO, column, self.load(modulus, self.limbs))
            self.store(limb, quotient, j)
            self._add_row(j, limb, self._load_tile(modulus, 0))
            self._carry(j)

    def _write(self, out: ir.Value) -> None:
        for j in range(TILE):
            self.store(self.builder.and_(self.builder.load(self.columns[j]), MASK), out, j)
            self._carry(j)

    def _add_row(self, first: int, limb: ir.Value, tile: list[ir.Value]) -> None:
        for j, other in enumerate(tile, first):
            for column, half in (self.columns[j], self.low), (self.columns[j + 1], self.high):
                self.builder.store(half(self.builder.load(column), limb, other), column)

    def _add(self, j: int, value: ir.Value) -> None:
        column = self.columns[j]
        self.builder.store(self.builder.add(self.builder.load(column), value), column)

    def _carry(self, j: int) -> None:
        self._add(j + 1, self.builder.lshr(self.builder.load(self.columns[j]), SHIFT))

    def _double(self) -> None:
        for j, column in enumerate(self.columns):
            self._add(j, self.builder.load(column))

    def _load_tile(self, pointer: ir.Value, start: ir.Value | int) -> list[ir.Value]:
        return [self.load(self.at(pointer, start), j) for j in range(TILE)]

    @contextmanager
    def _tiles(self, start: ir.Value, stop: ir.Value) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, start, stop, WORD(TILE)) as (index, _):
            yield index


def _reduction(add_products: Callable[..., None]) -> Emitter:
    """An emitter of (builder, limbs, out, quotient, modulus, addend, *factors)."""

    @wraps(add_products)
    def emit(builder: ir.IRBuilder, limbs: ir.Value, *arrays: ir.Value) -> None:
        Reduction(builder, limbs).emit(add_products, *arrays)

    return outlined(emit)


reduce_product = _reduction(Reduction.product)
reduce_two_products = _reduction(Reduction.two_products)
reduce_doubled_product = _reduction(Reduction.doubled_product)
reduce_square = _reduction(Reduction.square)
