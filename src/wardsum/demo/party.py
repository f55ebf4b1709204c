"""A demo party's process. It ends when the demo's does, however that ends."""

import os
import signal
import sys
import threading
from pathlib import Path


def main(role: str, *homes: str) -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_parent, daemon=True).start()
    (_aggregate if role == "aggregator" else _serve)(*map(Path, homes))


def _ready() -> None:
    os.write(sys.stdout.fileno(), b"ready\n")


def _aggregate(home: Path) -> None:
    from wardsum.aggregator.home import Aggregator

    Aggregator.open(home).serve(ready=_ready)


def _serve(*homes: Path) -> None:
    """Hospitals beyond ten share a process and its sandbox, to fit in one machine's memory."""
    from wardsum.datasite.confining import own_sandbox

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    with own_sandbox() as sandbox:
        from wardsum.datasite.site import Site

        for home in homes:
            options = {"ready": _ready, "sandbox": sandbox}
            threading.Thread(
                target=Site(home).serve, args=[stop], kwargs=options, daemon=True
            ).start()
        stop.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
