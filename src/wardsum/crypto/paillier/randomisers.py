"""Fresh n-th powers modulo n², which hide a plaintext."""

import secrets
from collections import Counter
from collections.abc import Callable

import gmpy2
from phe import PaillierPublicKey

from wardsum.crypto.paillier.arithmetic import arithmetic_for
from wardsum.crypto.paillier.blocks import Blocks, byte_length, to_blocks
from wardsum.crypto.paillier.comb import Comb, best_geometry
from wardsum.crypto.paillier.keys import StudyPublicKey

Draw = Callable[[int], Blocks]

# A study has many rounds, so a table is sized for this many times the demand so far.
FORESIGHT = 4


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
        # A table is in one implementation's form, so each has its own.
        self._combs: dict[type, Comb] = {}
        self._planned: Counter[type] = Counter()
        self._looks_again: Counter[type] = Counter()

    def plan(self, count: int) -> Draw:
        """Get ready to draw `count` more, with a larger table once that pays twice over."""
        n, arithmetic = self._n, arithmetic_for(self._n, count)
        if self._base is None:
            x = 1 + secrets.randbelow(n - 1)
            self._base = gmpy2.powmod(-x * x % n, n, n * n)
        kind = type(arithmetic)
        self._planned[kind] += count
        expected, comb = FORESIGHT * self._planned[kind], self._combs.get(kind)
        if comb and expected < self._looks_again[kind]:
            return comb.random_powers
        # For short batches, the search would take longer than the powers.
        self._looks_again[kind] = expected + expected // 2
        geometry = best_geometry(n.bit_length(), expected, arithmetic.entry_cost)
        building = arithmetic.entry_cost * geometry.entries
        if comb is None or 2 * building + geometry.cost(expected) < comb.geometry.cost(expected):
            comb = self._combs[kind] = Comb(arithmetic, self._base, n, geometry)
        return comb.random_powers


def randomisers_for(public_key: PaillierPublicKey) -> FixedBaseRandomisers | FullRandomisers:
    kind = FixedBaseRandomisers if isinstance(public_key, StudyPublicKey) else FullRandomisers
    return kind(public_key.n)
