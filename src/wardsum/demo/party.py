"""A demo party's process. It ends when the demo's does, however that ends."""

import gc
import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wardsum.sandbox.launcher import Loan

_SITES_AT_ONCE = 5


def main(role: str, *homes: str, loan: "Loan | None" = None) -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_parent, daemon=True).start()
    gc.set_threshold(50_000)  # As the command does, for the sake of its imports.
    if role == "site":
        _serve(*map(Path, homes), loan=loan)
    else:
        _aggregate(Path(*homes), auxiliary=role == "auxiliary")


def _ready() -> None:
    os.write(sys.stdout.fileno(), b"ready\n")


def _aggregate(home: Path, auxiliary: bool) -> None:
    from wardsum.aggregator.home import Aggregator

    Aggregator.open(home).serve(ready=_ready, auxiliary=auxiliary)


def _serve(*homes: Path, loan: "Loan | None") -> None:
    """Many hospitals share a process and its sandbox, to fit in one machine's memory.

    If the first has a login, it gets a console, whose address is the first line of output.
    """
    from wardsum.sandbox import Sandbox
    from wardsum.sandbox.choosing import own_sandbox
    from wardsum.web.logins import Logins

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    sandbox = Sandbox.borrowing(loan) if loan else own_sandbox()
    with sandbox, ExitStack() as stack:
        from wardsum.datasite.site import Site

        sites = list(map(Site, homes))
        if Logins(homes[0]).all():
            from wardsum.datasite.console import console
            from wardsum.web.server import Listening, served

            address = stack.enter_context(served(console(sites[0]), sites[0].party, Listening()))
            print(address, flush=True)
        turn = threading.Semaphore(_SITES_AT_ONCE)
        for site in sites:
            site.turn = turn
            options = {"ready": _ready, "sandbox": sandbox}
            threading.Thread(target=site.serve, args=[stop], kwargs=options, daemon=True).start()
        stop.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
