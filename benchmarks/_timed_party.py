"""A demo party that writes down the processor time of its cryptography and its transport."""

import functools
import os
import sys
import time
from pathlib import Path

from wardsum.crypto import adder, carriers, masks
from wardsum.demo import party
from wardsum.protocol.board import Board

PARTS = {
    "cryptography": [
        (carriers.PackedPaillier, "prepare load unload"),
        (adder.PaillierAdder, "add"),
        (masks.StudyKey, "mask"),
    ],
    "transport": [(Board, "read post contribute collect open_sum close_sum")],
}


def instrument(log: Path) -> None:
    if os.environ.get("WARDSUM_BENCHMARK_HEU"):
        from benchmarks import _heu

        _heu.install()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def timed(part, method):
        @functools.wraps(method)
        def call(*arguments, **options):
            start = time.process_time()
            try:
                return method(*arguments, **options)
            finally:
                line = f"{time.time()} {part} {time.process_time() - start}\n"
                os.write(descriptor, line.encode())

        return call

    for part, owners in PARTS.items():
        for owner, names in owners:
            for name in names.split():
                setattr(owner, name, timed(part, getattr(owner, name)))


if __name__ == "__main__":
    instrument(Path(sys.argv[2], "timings"))
    party.main(*sys.argv[1:])
