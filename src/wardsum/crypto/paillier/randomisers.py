"""Fresh n-th powers modulo n², which hide a plaintext."""

import secrets
from collections.abc import Callable

import gmpy2
from phe import PaillierPublicKey

from wardsum.crypto.paillier.arithmetic import arithmetic_for
from wardsum.crypto.paillier.blocks import Blocks, byte_length, to_blocks
from wardsum.crypto.paillier.comb import Comb, best_layout
from wardsum.crypto.paillier.keys import StudyPublicKey

Draw = Callable[[int], Blocks]


class FullRandomisers:
    """r^n for a uniform r, as Paillier defined them. They suit any key."""

    def __init__(self, n: int) -> None:
        self._n = n

    def plan(self, count: int) -> Draw:
        n, arithmetic = self._n, arithmetic_for(self._n, count)

        def draw(rows: int) -> Blocks:
            bases = (1 + secrets.randbelow(n - 1) for _ in range(rows))
            return arithmetic.power(to_blocks(bases, byte_length(n)), n)

        return draw


class FixedBaseRandomisers:
    """(h^n)^r with h = -x² and r of half the key's length (Damgård, Jurik and Nielsen)."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._base: int | None = None
        self._comb: Comb | None = None
        self._kind: type | None = None
        self._planned = 0

    def plan(self, count: int) -> Draw:
        """Get ready to draw `count` more, with a larger table once that has paid for itself."""
        n = self._n
        if self._base is None:
            x = 1 + secrets.randbelow(n - 1)
            self._base = gmpy2.powmod(-x * x % n, n, n * n)
        self._planned += count
        arithmetic = arithmetic_for(n, count)
        entry_bytes = byte_length(n * n) * 5 // 4  # with either implementation's overhead
        layout = best_layout((n.bit_length() + 1) // 2, self._planned, entry_bytes)
        comb = self._comb
        if comb is None or layout.cost(self._planned) < (
            comb.layout.cost(self._planned) - comb.layout.entries
        ):
            comb = self._comb = Comb(arithmetic, self._base, n * n, layout, entry_bytes)
        return comb.random_powers


def randomisers_for(public_key: PaillierPublicKey) -> FixedBaseRandomisers | FullRandomisers:
    kind = FixedBaseRandomisers if isinstance(public_key, StudyPublicKey) else FullRandomisers
    return kind(public_key.n)
