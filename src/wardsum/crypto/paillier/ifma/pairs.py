"""Products modulo m² on pairs of digits, each as long as m.

The pair (x0, x1) stands for (x0 - x1 * m) / R. If x0 * y0 + q * m = z0 * R, the product of two
pairs is (z0, (x0 * y1 + x1 * y0 + q) / R mod m). That takes 5 products of m's length where one
number modulo m² takes 8, and a square takes 3.5.

Size bound: with R ≥ 16m and digits below 2m, a reduction gives at most (8m² + R + Rm) / R, which
is below 2m again. So no step compares or subtracts.
"""

# mypy: allow-untyped-calls
from llvmlite import ir
from numba.core import cgutils

from wardsum.crypto.paillier.ifma import montgomery
from wardsum.crypto.paillier.ifma.vectors import LANES, WORD, array_intrinsic


@array_intrinsic
def multiply(builder: ir.IRBuilder, length: ir.Value, *arrays: ir.Value) -> None:
    """Of (x, y, addend, modulus, scratch): x = x * y + addend / R²."""
    x0, y0, addend, modulus, scratch = arrays
    limbs = builder.lshr(length, WORD(1))
    x1, y1, q = (builder.gep(pair, [limbs]) for pair in (x0, y0, scratch))
    montgomery.reduce_product(builder, limbs, scratch, q, modulus, addend, x0, y0)
    montgomery.reduce_two_products(builder, limbs, x1, q, modulus, q, x0, y1, x1, y0)
    cgutils.raw_memcpy(builder, x0, scratch, limbs, 8 * LANES)


@array_intrinsic
def square(builder: ir.IRBuilder, length: ir.Value, *arrays: ir.Value) -> None:
    """Of (x, zero, modulus, scratch): x = x * x."""
    x0, zero, modulus, scratch = arrays
    limbs = builder.lshr(length, WORD(1))
    x1, q = (builder.gep(pair, [limbs]) for pair in (x0, scratch))
    montgomery.reduce_square(builder, limbs, scratch, q, modulus, zero, x0)
    montgomery.reduce_doubled_product(builder, limbs, x1, q, modulus, q, x0, x1)
    cgutils.raw_memcpy(builder, x0, scratch, limbs, 8 * LANES)
