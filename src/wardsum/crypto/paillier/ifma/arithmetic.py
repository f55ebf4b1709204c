"""The kernel behind the batch arithmetic's interface: constants, buffers and conversions."""

import math

import gmpy2
import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.paillier.blocks import Blocks, byte_length, constant, to_blocks
from wardsum.crypto.paillier.ifma import kernel
from wardsum.crypto.paillier.ifma.montgomery import TILE
from wardsum.crypto.paillier.ifma.vectors import CHOICES, LANES, LIMB_BITS

Limbs = NDArray[np.uint64]

SPARE_BITS = 4  # R ≥ 16m
CACHE_LINE = 64


class Modulus:
    """An odd modulus as the kernel takes it, with an R that holds any row of its width."""

    def __init__(self, value: int) -> None:
        self.value = gmpy2.mpz(value)
        self.limbs = TILE * math.ceil((8 * byte_length(value) + SPARE_BITS) / (LIMB_BITS * TILE))
        self.r = gmpy2.mpz(1) << LIMB_BITS * self.limbs
        inverse = gmpy2.invert(-self.value, 1 << LIMB_BITS)
        self.group = _split(constant(value + inverse * self.r), self.limbs + 1)[0]


class IfmaArithmetic:
    entry_cost = 1

    def __init__(self, root: int) -> None:
        self._root, self._square = Modulus(root), Modulus(root * root)
        self._width = byte_length(root * root)
        self._pair_limbs = 2 * self._root.limbs
        square, r = self._square.value, self._square.r
        self._plain_scale = self._wide(constant(r * r % square))[0]
        self._pair_scale = self._wide(constant(gmpy2.divm(r * r, self._root.r, square)))[0]
        self._minus_root = self._wide(constant(square - root))

    def multiply_add(self, left: Blocks, right: Blocks, addend: Blocks) -> Blocks:
        operands = self._wide(left), self._wide(right), self._wide(addend)
        return self._multiply_add(*operands, self._plain_scale)[: len(left)]

    def power(self, bases: Blocks, exponent: int) -> Blocks:
        limbs, r = self._root.limbs, self._root.r
        pieces = math.ceil(8 * bases.shape[1] / (LIMB_BITS * limbs))
        constants = _split(self._pairs([r, 1, r ** (pieces + 2)]).repeat(LANES, 0), 2 * limbs)
        groups = _split(bases, pieces * limbs)
        out = _zeros(len(groups), self._pair_limbs)
        scratch = _zeros(3 + CHOICES, self._pair_limbs)
        kernel.power(out, groups, _masks(exponent), constants, self._root.group, scratch)
        return self._from_pairs(out)[: len(bases)]

    def table(self, numbers: list[int]) -> Limbs:
        pairs = self._pairs([number * self._root.r for number in numbers])
        return _rows(_split(pairs, self._pair_limbs))[: len(numbers)]

    def products(self, table: Limbs, picks: NDArray[np.uint32]) -> Limbs:
        count, steps, factors = picks.shape
        out, scratch = _zeros(_groups(count), self._pair_limbs), _zeros(3, self._pair_limbs)
        padded = np.zeros((len(out) * LANES, steps * factors), np.uint32)
        padded[:count] = picks.reshape(count, steps * factors)
        if padded.max(initial=0) >= len(table):
            raise IndexError("a pick is outside the table")
        kernel.products(out, table, padded, factors, self._root.group, scratch)
        return _rows(out)[:count]

    def blocks(self, table: Limbs) -> Blocks:
        rows = np.resize(table, (_groups(len(table)), LANES, self._pair_limbs))
        return self._from_pairs(rows.swapaxes(1, 2))[: len(table)]

    def _pairs(self, numbers: list[int]) -> Blocks:
        """Each number as the digits of x0 - x1 * root, side by side."""
        root, r = self._root.value, self._root.r
        digits = (divmod(number, root) for number in numbers)
        width = self._pair_limbs * LIMB_BITS // 8
        return to_blocks((low + -high % root * r for high, low in digits), width)

    def _from_pairs(self, pairs: Limbs) -> Blocks:
        limbs = self._root.limbs
        low, high = _zeros(len(pairs), self._square.limbs), _zeros(len(pairs), self._square.limbs)
        low[:, :limbs], high[:, :limbs] = pairs[:, :limbs], pairs[:, limbs:]
        return self._multiply_add(high, self._minus_root, low, self._pair_scale)

    def _multiply_add(self, left: Limbs, right: Limbs, addend: Limbs, scale: Limbs) -> Blocks:
        limbs = self._square.limbs
        kernel.multiply_add(left, right, addend, scale, self._square.group, _zeros(3, limbs))
        words = _words(len(left) * LANES, limbs)
        kernel.join(words, left)
        return words.view(np.uint8)[:, : self._width]

    def _wide(self, blocks: Blocks) -> Limbs:
        return _split(blocks, self._square.limbs)


def _groups(rows: int) -> int:
    return math.ceil(rows / LANES)


def _zeros(groups: int, limbs: int) -> Limbs:
    """Aligned, since a vector that straddles two cache lines loads at half the speed."""
    raw = np.zeros((groups * limbs + 1) * LANES, np.uint64)
    start = -raw.ctypes.data % CACHE_LINE // raw.itemsize
    return raw[start : start - LANES].reshape(groups, limbs, LANES)


def _words(rows: int, limbs: int) -> Limbs:
    return np.zeros((rows, limbs * LIMB_BITS // 64 + 2), np.uint64)


def _split(blocks: Blocks, limbs: int) -> Limbs:
    """Rows as groups of limbs. A single row fills all eight lanes."""
    words = _words(LANES if len(blocks) == 1 else len(blocks), limbs)
    words.view(np.uint8)[:, : blocks.shape[1]] = blocks
    groups = _zeros(_groups(len(words)), limbs)
    kernel.split(groups, words)
    return groups


def _rows(groups: Limbs) -> Limbs:
    return np.ascontiguousarray(groups.swapaxes(1, 2)).reshape(-1, groups.shape[1])


def _masks(exponent: int) -> Limbs:
    """For each four bits from the top, CHOICES masks, of which the one they name is all ones."""
    octets = constant(exponent)[0, ::-1]
    windows = np.stack([octets >> 4, octets & 15], axis=1).ravel()
    masks = _zeros(len(windows), CHOICES)
    masks -= (windows[:, None] == np.arange(CHOICES))[:, :, None]
    return masks
