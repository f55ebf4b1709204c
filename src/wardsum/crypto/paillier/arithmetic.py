"""The batch arithmetic that Paillier needs, and the choice of who does it."""

import os
import platform
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from wardsum.crypto.paillier.blocks import Blocks
from wardsum.crypto.paillier.gmp import GmpArithmetic
from wardsum.crypto.paillier.threads import LANES
from wardsum.errors import WardsumError

KERNEL_ROOT_BITS = range(64, 8192 + 1)
# Loading the kernel takes half a second, and compiling it a few. A process does so at its first
# long batch, or once short ones have cost gmpy2 about as much.
LONG_BATCH_ROWS = 64
PATIENCE_ROWS = 2048

_rows_seen = 0

# Residues in an implementation's own form, one along the first axis.
Table = NDArray[Any]


class Arithmetic(Protocol):
    """Arithmetic modulo the square of an odd root. Blocks come back fully reduced."""

    entry_cost: int  # of adding one entry to a table, in products

    def multiply_add(self, left: Blocks, right: Blocks, addend: Blocks) -> Blocks:
        """left * right + addend. None is wider than the modulus; the last two may be one row."""

    def power(self, bases: Blocks, exponent: int) -> Blocks:
        """Bases of any width to one positive exponent, which may be secret, as may the root."""

    def table(self, numbers: list[int]) -> Table: ...

    def products(self, table: Table, picks: NDArray[np.uint32]) -> Table:
        """For each row of picks (count, steps, factors): start from 1, and at each step square,
        then multiply by the entries picked."""

    def blocks(self, table: Table) -> Blocks: ...


def arithmetic_for(root: int, rows: int) -> Arithmetic:
    """The kernel where it runs and there is enough work to repay loading it."""
    setting = os.environ.get("WARDSUM_ARITHMETIC", "")
    if setting not in ("", "gmpy2", "ifma"):
        raise WardsumError(
            f"WARDSUM_ARITHMETIC is {setting!r}.", "Set it to gmpy2 or ifma, or unset it."
        )
    if setting == "ifma" and not kernel_runs_here():
        raise WardsumError(
            "WARDSUM_ARITHMETIC is ifma, but numba cannot use AVX-512 IFMA on this processor.",
            "Unset it to use gmpy2.",
        )
    wanted = setting == "ifma" or (not setting and _repays_loading(rows) and kernel_runs_here())
    if wanted and root % 2 == 1 and root.bit_length() in KERNEL_ROOT_BITS:
        from wardsum.crypto.paillier.ifma.arithmetic import IfmaArithmetic

        return IfmaArithmetic(root)
    return GmpArithmetic(root)


def _repays_loading(rows: int) -> bool:
    global _rows_seen
    if rows < LANES:
        return False
    _rows_seen += PATIENCE_ROWS if rows >= LONG_BATCH_ROWS else rows
    return _rows_seen >= PATIENCE_ROWS


@cache
def kernel_runs_here() -> bool:
    from llvmlite.binding import get_host_cpu_features

    if platform.machine() != "x86_64" or not get_host_cpu_features().get("avx512ifma"):
        return False
    import numba

    config: Any = numba.config
    # Told to compile for another processor, LLVM would end the process at the first instruction.
    overridden = config.CPU_NAME is not None or config.CPU_FEATURES is not None
    return bool(config.ENABLE_AVX and not config.DISABLE_JIT and not overridden)
