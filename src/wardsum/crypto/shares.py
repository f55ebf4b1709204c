"""Additive shares: a vector as random vectors that add up to it, one for each aggregator."""

import secrets
from dataclasses import dataclass, field

import numpy as np

from wardsum.crypto.adder import Adder
from wardsum.crypto.carriers import Carrier, Integers, Shape, check_total
from wardsum.crypto.fixed_point import Words, word_type


def split(payload: bytes, count: int) -> list[bytes]:
    """A payload's shares, or those of a total."""
    size = len(payload) // count
    return [payload[start : start + size] for start in range(0, len(payload), size)]


@dataclass(frozen=True)
class Shares:
    """A payload is `count` shares end to end, each loaded by `inner`.

    `split` cuts it up for the aggregators. Their totals, joined, are what `unload` takes.
    """

    inner: Carrier = field(default_factory=Integers)
    count: int = 3

    def adder(self, shape: Shape) -> Adder:
        return self.inner.adder(shape)

    def size(self, shape: Shape) -> int:
        return self.count * self.inner.size(shape)

    def prepare(self, shape: Shape, loads: int = 1) -> None:
        self.inner.prepare(shape, self.count * loads)

    def load(self, words: Words, shape: Shape) -> bytes:
        rest, payloads = words, []
        for _ in range(self.count - 1):
            share: Words = np.frombuffer(secrets.token_bytes(words.nbytes), words.dtype)  # type: ignore[assignment]
            payloads.append(self.inner.load(share, shape))
            rest = rest - share
        return b"".join([*payloads, self.inner.load(rest, shape)])

    def unload(self, total: bytes, shape: Shape) -> Words:
        check_total(self, total, shape)
        words: Words = np.zeros(shape.length, word_type(shape.bits))  # type: ignore[assignment]
        for part in split(total, self.count):
            np.add(words, self.inner.unload(part, shape), out=words)
        return words
