"""Seeded faults against real processes, in one study after another until all have struck.

Linux only. It needs iproute2 and user namespaces, and touches nothing outside its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# With a process namespace, no party outlives the run, however that ends.
UNSHARE = "unshare --map-root-user --net --mount --pid --mount-proc --kill-child".split()  # noqa: SIM905

_RESULT = "result.json"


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
        inside = [*UNSHARE, sys.executable, "-m", __name__, *settings]
        if status := subprocess.call(inside, stdout=2, cwd=Path(__file__).parents[1]):
            raise SystemExit(status)
        result: dict[str, object] = json.loads((folder / _RESULT).read_text())
    if any(result[name] for name in ("other_models", "released_twice", "audit_entries_lost")):
        raise SystemExit(f"The faults did harm: {result}")
    return result


def _measure(folder: Path, faults: int, seed: int, rounds: int) -> dict[str, object]:
    from benchmarks._faults.rig import Rig
    from benchmarks._faults.saboteur import plan

    start, rig = time.monotonic(), Rig(folder, rounds)
    (reference,) = rig.run_study(faults=False)
    roles = {"site": [site.name for site in rig.sites]}
    rig.saboteur.waiting.extend(
        plan(faults, seed, roles | {role: [role] for role in ("researcher", "aggregator")})
    )
    same = []
    while rig.saboteur.waiting:
        same.append(rig.run_study(faults=True) == {reference})
        print(f"Study {len(same)}: {'the same' if same[-1] else 'ANOTHER'} model", flush=True)
    entries, lost = rig.audit_entries()
    return {
        "faults": dict(sorted(rig.saboteur.struck.items())),
        "studies": len(same),
        "other_models": same.count(False),
        "releases": len(rig.sent),
        "sent_again": rig.resent,
        "released_twice": sum(len(digests) > 1 for digests in rig.sent.values()),
        "audit_entries": entries,
        "audit_entries_lost": lost,
        "stopped_by_itself": dict(rig.exits),
        "seconds": round(time.monotonic() - start),
    }


if __name__ == "__main__":
    where = Path(sys.argv[1])
    (where / _RESULT).write_text(json.dumps(_measure(where, *map(int, sys.argv[2:]))))
