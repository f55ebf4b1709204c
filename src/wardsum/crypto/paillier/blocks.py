"""Batches of integers as rows of little-endian bytes."""

from collections.abc import Iterable

import numpy as np
from gmpy2 import mpz
from numpy.typing import NDArray

from wardsum.errors import WardsumError

Blocks = NDArray[np.uint8]


def byte_length(number: int) -> int:
    return (number.bit_length() + 7) // 8


def to_blocks(numbers: Iterable[int], width: int) -> Blocks:
    joined = bytearray().join(number.to_bytes(width, "little") for number in numbers)
    return np.frombuffer(joined, np.uint8).reshape(-1, width)


def to_numbers(blocks: Blocks) -> list[mpz]:
    joined, width = blocks.tobytes(), blocks.shape[1]
    return [mpz.from_bytes(joined[i : i + width], "little") for i in range(0, len(joined), width)]


def constant(number: int) -> Blocks:
    """One row, which the arithmetic repeats for every row of a batch."""
    return to_blocks([number], byte_length(number) or 1)


def check_shape(blocks: Blocks, modulus: int, name: str) -> None:
    width = byte_length(modulus)
    if not isinstance(blocks, np.ndarray) or blocks.dtype != "u1" or blocks.shape[1:] != (width,):
        raise WardsumError(
            f"The {name} are not rows of {width} bytes, as this Paillier key needs.",
            f"Pass a uint8 array of shape (count, {width}), made for this key.",
        )


def all_below(blocks: Blocks, bound: int) -> bool:
    # Big-endian strings of one length sort as their numbers do.
    width = blocks.shape[1]
    strings = np.ascontiguousarray(blocks[:, ::-1]).view(f"S{width}")
    return bool((strings < np.array(bound.to_bytes(width, "big"))).all())
