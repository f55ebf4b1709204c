"""Seeded faults against real processes, in one study after another until all have struck.

Linux only. It needs iproute2, `cc` and user namespaces, and touches nothing outside its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks._faults.power import watching_syncs

# With a process namespace, no party outlives the run, however that ends.
UNSHARE = "unshare --map-root-user --net --mount --pid --mount-proc --kill-child".split()  # noqa: SIM905
_WITH_ITS_PARENT = ["setpriv", "--pdeathsig", "KILL"]

_RESULT = "result.json"
HARMS = ("other_models", "released_twice", "audit_entries_lost", "wrong_ledgers")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=10, help="of training in each study")
    parser.add_argument("--logs", type=Path, help="keep each party's log in this new folder")


def run(arguments: argparse.Namespace) -> dict[str, object]:
    with tempfile.TemporaryDirectory(prefix="wardsum-faults-") as scratch:
        folder = (arguments.logs or Path(scratch, "run")).absolute()
        folder.mkdir()
        settings = map(str, [folder, arguments.faults, arguments.seed, arguments.rounds])
        inside = [*_WITH_ITS_PARENT, *UNSHARE, sys.executable, "-m", __name__, *settings]
        watched = watching_syncs(Path(scratch, "synced"))
        if status := subprocess.call(inside, stdout=2, cwd=Path(__file__).parents[1], env=watched):
            raise SystemExit(status)
        result: dict[str, object] = json.loads((folder / _RESULT).read_text())
    if any(result[name] for name in HARMS):
        raise SystemExit(f"The faults did harm: {result}")
    return result


def _measure(folder: Path, faults: int, seed: int, rounds: int) -> Iterator[dict[str, object]]:
    """The figures so far, after each study."""
    from benchmarks._faults.rig import Rig
    from benchmarks._faults.saboteur import KINDS, at_submit, plan

    start, rig = time.monotonic(), Rig(folder, rounds)
    saboteur, same = rig.saboteur, list[bool]()
    roles = {"site": [site.name for site in rig.sites]}
    roles |= {role: [role] for role in ("researcher", "aggregator")}
    planned = islice(plan(seed, roles), faults)
    for_submit = at_submit(plan(seed + 1, roles), rig.researcher.address)
    (reference,) = rig.run_study(noised=False, at_submit=None)
    for noised in cycle([True, False]):
        # Even the shortest run leaves half of its faults for the other kind of study.
        share = min(len(KINDS) * max(rounds // 4, 1), -(-faults // 2))
        saboteur.waiting.extend(islice(planned, max(share - len(saboteur.waiting), 0)))
        if not saboteur.waiting:
            return
        models = rig.run_study(noised, next(for_submit))
        same.append(len(models) == 1 if noised else models == {reference})
        entries, lost = rig.audit_entries()
        yield {
            "faults": dict(sorted(saboteur.struck.items())),
            "faults_during_submit": dict(sorted(saboteur.struck_submit.items())),
            "files_reverted": sum(machine.files_reverted for machine in rig.machines),
            "studies": len(same),
            "other_models": same.count(False),
            "releases": len(rig.sent),
            "sent_again": rig.resent,
            "released_twice": sum(len(digests) > 1 for digests in rig.sent.values()),
            "audit_entries": entries,
            "audit_entries_lost": lost,
            "wrong_ledgers": rig.wrong_ledgers(),
            "stopped_by_itself": dict(rig.exits),
            "seconds": round(time.monotonic() - start),
        }


if __name__ == "__main__":
    where = Path(sys.argv[1])
    for figures in _measure(where, *map(int, sys.argv[2:])):
        print(figures, flush=True)
        (where / _RESULT).write_text(json.dumps(figures))
