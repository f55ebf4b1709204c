"""Where a study's payloads are added: at the aggregator, or in shares at the auxiliaries.

With shares, the aggregator still counts who has answered, by a token from each site.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from wardsum.crypto.adder import Adder, IntegerAdder
from wardsum.crypto.shares import split
from wardsum.protocol.board import Board
from wardsum.protocol.identity import Card

_TOKEN = bytes(4)


@dataclass(frozen=True)
class Aggregators:
    board: Board
    auxiliaries: Sequence[Board] = ()

    def open(self, name: str, sites: Sequence[str], adder: Adder, size: int) -> None:
        for auxiliary in self.auxiliaries:
            auxiliary.open_sum(name, sites, adder, size // len(self.auxiliaries))
        if self.auxiliaries:
            adder, size = IntegerAdder(block_bytes=4), len(_TOKEN)
        self.board.open_sum(name, sites, adder, size)

    def contribute(self, researcher: str, name: str, payload: bytes) -> None:
        if self.auxiliaries:
            shares = split(payload, len(self.auxiliaries))
            for auxiliary, share in zip(self.auxiliaries, shares, strict=True):
                auxiliary.contribute(researcher, name, share)
        self.board.contribute(researcher, name, _TOKEN if self.auxiliaries else payload)

    def collect(self, name: str, cohort: Sequence[Card]) -> bytes:
        return b"".join(board.collect(name, cohort) for board in self.auxiliaries or [self.board])

    def close(self, name: str) -> None:
        for board in [*self.auxiliaries, self.board]:
            board.close_sum(name)
