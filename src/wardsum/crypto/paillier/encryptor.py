"""Encryption, with a stock of randomisers that can be made ahead of the data."""

import os
import threading
from collections import deque
from weakref import WeakSet

import numpy as np
from phe import PaillierPublicKey

from wardsum.crypto.paillier.arithmetic import arithmetic_for
from wardsum.crypto.paillier.blocks import Blocks, all_below, byte_length, check_shape, constant
from wardsum.crypto.paillier.randomisers import Draw, randomisers_for
from wardsum.crypto.paillier.threads import PIECE_ROWS, fill
from wardsum.errors import WardsumError

STOCK_BYTES = 64 << 20

_encryptors: WeakSet["Encryptor"] = WeakSet()


class Encryptor:
    """Encrypts under one public key, from any number of threads."""

    def __init__(self, public_key: PaillierPublicKey) -> None:
        self._n: int = public_key.n
        self._width = byte_length(public_key.nsquare)
        self._randomisers = randomisers_for(public_key)
        self._start_empty()
        _encryptors.add(self)

    @property
    def ready(self) -> int:
        """How many randomisers are in stock."""
        return self._ready

    def prepare(self, count: int) -> None:
        """Top the stock up to `count`, or to STOCK_BYTES, on the calling thread."""
        count = min(count, STOCK_BYTES // self._width)
        with self._preparing:
            if self._ready >= count:
                return
            draw = self._plan(count - self._ready)
            while (missing := count - self._ready) > 0:
                piece = draw(min(missing, PIECE_ROWS))
                with self._stocking:
                    self._stock.append(piece)
                    self._ready += len(piece)

    def encrypt(self, plaintexts: Blocks) -> Blocks:
        check_shape(plaintexts, self._n, "plaintexts")
        if not all_below(plaintexts, self._n):
            raise WardsumError(
                "A plaintext is not below the Paillier modulus n.",
                "Leave the top bit of each block clear, or use a longer key.",
            )
        out = np.empty((len(plaintexts), self._width), np.uint8)
        fresh = out[self._take_stock(out) :]
        if len(fresh):
            draw = self._plan(len(fresh))
            fill(fresh, lambda rows: draw(rows.stop - rows.start))
        arithmetic = arithmetic_for(self._n, len(out))
        n, one, zero = constant(self._n), constant(1), constant(0)

        def hide(rows: slice) -> Blocks:
            # With g = n + 1, g^m is 1 + mn.
            bare = arithmetic.multiply_add(plaintexts[rows], n, one)
            return arithmetic.multiply_add(bare, out[rows], zero)

        fill(out, hide)
        return out

    def _plan(self, count: int) -> Draw:
        with self._planning:
            return self._randomisers.plan(count)

    def _take_stock(self, out: Blocks) -> int:
        """Move randomisers from the stock to the first rows of `out`, and say how many."""
        taken = 0
        with self._stocking:
            while self._stock and taken < len(out):
                used, rest = np.split(self._stock.popleft(), [len(out) - taken])
                if len(rest):
                    self._stock.appendleft(rest)
                self._ready -= len(used)
                out[taken : taken + len(used)] = used
                taken += len(used)
        return taken

    def _start_empty(self) -> None:
        self._stock: deque[Blocks] = deque()
        self._ready = 0
        self._stocking = threading.Lock()
        self._planning = threading.Lock()
        self._preparing = threading.Lock()


def _forget_stocks() -> None:
    # Two ciphertexts with one randomiser give away the difference of their plaintexts.
    for encryptor in _encryptors:
        encryptor._start_empty()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_stocks)
