"""Spread a batch over the cores, in pieces small enough to stay in cache."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from wardsum.errors import WardsumError

LANES = 8
PIECE_ROWS = 256


def thread_count() -> int:
    setting = os.environ.get("WARDSUM_THREADS")
    if not setting:
        has_affinity = hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise WardsumError(
            f"WARDSUM_THREADS is {setting!r}.",
            "Set it to a whole number from 1 up, or unset it to use every core.",
        )
    return int(setting)


def fill(out: NDArray[Any], compute: Callable[[slice], NDArray[Any]]) -> None:
    """Set out[rows] = compute(rows), piece by piece."""
    threads = thread_count()
    size = min(PIECE_ROWS, LANES * (math.ceil(len(out) / (LANES * threads)) or 1))
    pieces = [slice(start, min(start + size, len(out))) for start in range(0, len(out), size)]

    def fill_piece(rows: slice) -> None:
        out[rows] = compute(rows)

    if min(threads, len(pieces)) <= 1:
        for rows in pieces:
            fill_piece(rows)
        return
    # A pool for each call survives a fork, and one batch never queues behind another.
    with ThreadPoolExecutor(threads, "paillier") as pool:
        list(pool.map(fill_piece, pieces))
