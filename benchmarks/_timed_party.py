"""A demo party that writes down the processor time of its cryptography and its transport."""

import functools
import os
import sys
import time
from pathlib import Path

from wardsum.crypto import adder, carriers, masks
from wardsum.datasite.release import following, gate
from wardsum.demo import party
from wardsum.protocol.board import Board

PARTS = {
    "cryptography": [
        (carriers.PackedPaillier, "prepare load unload"),
        (adder.PaillierAdder, "add"),
        (masks.StudyKey, "mask"),
    ],
    "verification": [(gate, "tag_and_hide"), (following.Follower, "state_for keep")],
    "transport": [(Board, "read post contribute collect open_sum close_sum")],
}


def instrument(log: Path) -> None:
    if os.environ.get("WARDSUM_BENCHMARK_HEU"):
        from benchmarks import _heu

        _heu.install()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def timed(part, method):
        # Paillier's arithmetic has threads of its own. Other threads have no part in verifying.
        clock = time.thread_time if part == "verification" else time.process_time

        @functools.wraps(method)
        def call(*arguments, **options):
            start = clock()
            try:
                return method(*arguments, **options)
            finally:
                line = f"{time.time()} {part} {clock() - start}\n"
                os.write(descriptor, line.encode())

        return call

    for part, owners in PARTS.items():
        for owner, names in owners:
            for name in names.split():
                setattr(owner, name, timed(part, getattr(owner, name)))


if __name__ == "__main__":
    instrument(Path(sys.argv[2], "timings"))
    party.main(*sys.argv[1:])
