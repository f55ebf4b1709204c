"""The compiled loops. A group is eight numbers, as a (limbs, 8) array of 52-bit limbs."""

from typing import Any

import numpy as np

from wardsum.crypto.paillier.ifma.compiling import compiled
from wardsum.crypto.paillier.ifma.montgomery import reduce_product
from wardsum.crypto.paillier.ifma.pairs import multiply, square
from wardsum.crypto.paillier.ifma.vectors import (
    CHOICES,
    LANES,
    LIMB_BITS,
    LIMB_MASK,
    array_intrinsic,
    copy,
    prefetch,
    select,
    subtract_if_able,
)

WINDOW_BITS = CHOICES.bit_length() - 1

_ROWS = _GROUP = "u8[:, ::1]"
_GROUPS = "u8[:, :, ::1]"
_reduce_product = array_intrinsic(reduce_product)


@compiled(f"void({_GROUPS}, {_ROWS})")
def split(groups: Any, words: Any) -> None:
    """Cut rows of 64-bit words, with one to spare, into limbs."""
    for row in range(len(words)):
        for j in range(groups.shape[1]):
            word, shift = np.uint64(j * LIMB_BITS >> 6), np.uint64(j * LIMB_BITS & 63)
            above = words[row, word + np.uint64(1)] << 1 << 63 - shift
            groups[row >> 3, j, row & 7] = (words[row, word] >> shift | above) & LIMB_MASK


@compiled(f"void({_ROWS}, {_GROUPS})")
def join(words: Any, groups: Any) -> None:
    """Undo `split`, into words that start at zero."""
    for j in range(groups.shape[1]):
        word, shift = np.uint64(j * LIMB_BITS >> 6), np.uint64(j * LIMB_BITS & 63)
        for row in range(len(words)):
            limb = groups[row >> 3, j, row & 7]
            words[row, word] |= limb << shift
            words[row, word + np.uint64(1)] |= limb >> 1 >> 63 - shift


@compiled(f"void({_GROUPS}, {_GROUPS}, {_GROUPS}, {_GROUP}, {_GROUP}, {_GROUPS})")
def multiply_add(
    left: Any, right: Any, addend: Any, scale: Any, modulus: Any, scratch: Any
) -> None:
    """left = (left * right + addend) * scale / R², fully reduced. A single group is repeated."""
    zero, quotient, total = scratch[0], scratch[1], scratch[2]
    for g in range(len(left)):
        factor = right[g % len(right)]
        _reduce_product(total, quotient, modulus, addend[g % len(addend)], left[g], factor)
        _reduce_product(total, quotient, modulus, zero, total, scale)
        subtract_if_able(left[g], total, modulus)


@compiled(f"void({_GROUPS}, {_GROUPS}, {_GROUPS}, {_GROUPS}, {_GROUP}, {_GROUPS})")
def power(out: Any, bases: Any, masks: Any, constants: Any, modulus: Any, scratch: Any) -> None:
    """Fixed windows. The exponent comes as masks, and is never compared or used as an index.

    `out` starts at zero.
    """
    limbs = len(modulus) - 1
    one, shift, unshift = constants[0], constants[1], constants[2]
    zero, work, chosen, powers = scratch[0], scratch[1], scratch[2], scratch[3:]
    for g in range(len(out)):
        x = out[g]
        # Horner's rule from the low end takes in a base of any length, dividing by R at each step.
        for start in range(0, bases.shape[1], limbs):
            multiply(x, shift, bases[g, start:], modulus, work)
        multiply(x, unshift, zero, modulus, work)
        copy(powers[0], one)
        for i in range(1, CHOICES):
            copy(powers[i], powers[i - 1])
            multiply(powers[i], x, zero, modulus, work)
        select(x, powers, masks[0])
        for window in range(1, len(masks)):
            for _ in range(WINDOW_BITS):
                square(x, zero, modulus, work)
            select(chosen, powers, masks[window])
            multiply(x, chosen, zero, modulus, work)


@compiled(f"void({_GROUPS}, {_ROWS}, u4[:, ::1], intp, {_GROUP}, {_GROUPS})")
def products(out: Any, table: Any, picks: Any, factors: int, modulus: Any, scratch: Any) -> None:
    """Multiply the rows of `table` that each row of `picks` names; square after every `factors`."""
    zero, work, entry = scratch[0], scratch[1], scratch[2]
    last = picks.shape[1] - 1
    for g in range(len(out)):
        x = out[g]
        for i in range(last + 1):
            for lane in range(LANES):
                row = table[picks[g * LANES + lane, i]]
                for j in range(len(row)):
                    entry[j, lane] = row[j]
                prefetch(table[picks[g * LANES + lane, min(i + 1, last)]])
            if i == 0:
                copy(x, entry)
                continue
            if i % factors == 0:
                square(x, zero, modulus, work)
            multiply(x, entry, zero, modulus, work)
