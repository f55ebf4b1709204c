"""A round of one study in Wardsum, Flower and NVFlare, each set up as its own users would.

All run the same torch code: ten sites of 29 rows take five Adam steps on 273,670 parameters.
A round's time is the mean from the first round's end to the last one's. Start-up is the rest of the
time from a new interpreter to the last round's end. For Wardsum it includes reading the files,
screening and scaling, and with real processes enrolment and approval; peers are handed scaled rows.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._peers import FLOWER, NVFLARE, Peer, run_isolated

_ROWS = 29
# A peer's sites share the cores, so each gets one thread, which is its fastest setting here.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


@dataclass(frozen=True)
class System:
    command: str
    peer: Peer | None = None
    variables: dict[str, str] = field(default_factory=dict)
    slow: bool = False  # Its rounds take ten seconds or more, so it gets `--slow-rounds`.


SIMULATED = {
    "masks": System("ours.py simulated masks"),
    "paillier": System("ours.py simulated paillier"),
    "flower_plain": System("flower_simulation.py app.plain", FLOWER),
    "flower_secagg": System("flower_simulation.py flower_secagg", FLOWER),
    "nvflare": System("nvflare_job.py simulated", NVFLARE),
}
WITHOUT_IFMA = {
    "paillier_without_ifma": System(
        "ours.py simulated paillier", variables={"WARDSUM_ARITHMETIC": "gmpy2"}, slow=True
    )
}
DEPLOYED = {
    "masks": System("ours.py deployed masks"),
    "paillier": System("ours.py deployed paillier"),
    "nvflare_poc": System("nvflare_job.py deployed", NVFLARE),
    "flower_stock": System("flower_deployment.py stock", FLOWER, slow=True),
    "flower_forking": System("flower_deployment.py forking", FLOWER),
}
_COMPARED = {
    "masks": [
        "flower_plain",
        "flower_secagg",
        "nvflare",
        "flower_stock",
        "flower_forking",
        "nvflare_poc",
    ],
    "paillier": ["nvflare", "nvflare_poc"],
    "paillier_without_ifma": ["nvflare"],
}


def add_options(parser: argparse.ArgumentParser) -> None:
    FLOWER.add_option(parser)
    NVFLARE.add_option(parser)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--rounds", type=int, help="timed rounds: 30, or 5 with --deployed")
    parser.add_argument("--slow-rounds", type=int, default=2, help="where one takes over 10 s")
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument("--without-ifma", action="store_true", help="also Paillier on gmpy2")
    variant.add_argument(
        "--deployed",
        action="store_true",
        help="real processes instead, beside NVFlare's POC mode and Flower's deployment runtime",
    )
    parser.add_argument("--only", nargs="+", choices=[*SIMULATED | WITHOUT_IFMA | DEPLOYED])


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    rounds = (5 if arguments.deployed else 30) if arguments.rounds is None else arguments.rounds
    if arguments.sites < 3 or min(rounds, arguments.slow_rounds) < 1:
        sys.exit("Give at least 3 sites and 1 round.")
    systems = DEPLOYED if arguments.deployed else SIMULATED
    systems = systems | WITHOUT_IFMA if arguments.without_ifma else systems
    if absent := set(arguments.only or ()) - systems.keys():
        sys.exit(f"{min(absent)} is not in this run. Choose from: {', '.join(systems)}.")
    figures = {}
    with tempfile.TemporaryDirectory() as top:
        _write_rows(Path(top), arguments.sites)
        for place, name in enumerate(arguments.only or systems):
            timed = arguments.slow_rounds if systems[name].slow else rounds
            # Ray puts sockets in it, whose paths must be short.
            figures[name] = _measure(systems[name], Path(top, str(place)), timed, arguments)
            print(f"{name}:", figures[name])
    ratios = {
        f"{ours}_vs_{peer}": figures[peer]["round_seconds"] / figures[ours]["round_seconds"]
        for ours, peers in _COMPARED.items()
        for peer in peers
        if ours in figures and peer in figures
    }
    return {"sites": arguments.sites, **figures, "ratios": ratios}


def _write_rows(folder: Path, sites: int) -> None:
    from wardsum.data.public import public_set, table_to_csv
    from wardsum.data.schema import Schema
    from wardsum.data.schema.mock import mock_table
    from wardsum.learning.encoding import encode_features
    from wardsum.learning.task import resolve_task

    schema = Schema.load(public_set("dermatology").schema_file)
    task = resolve_task({"skin": schema}, "disease")
    for site in range(sites):
        table_to_csv(table := mock_table(schema, _ROWS, site), folder / f"site-{site}.csv")
        x, y = np.nan_to_num(encode_features(task, table)), task.outcome.encode(table.frame)
        np.savez(folder / f"site-{site}.npz", x=x, y=y)


def _measure(
    system: System, folder: Path, rounds: int, arguments: argparse.Namespace
) -> dict[str, float]:
    """One more round comes first, since start-up runs into it."""
    folder.mkdir()
    installation = system.peer.installed(arguments) if system.peer else None
    trial = {"FOLDER": folder, "SITES": arguments.sites, "ROUNDS": 1 + rounds}
    variables = {f"TRIAL_{name}": str(value) for name, value in trial.items()} | system.variables
    script, *words = system.command.split()
    start = time.time()
    run_isolated(
        script, [*words], folder, installation, variables | (_ONE_THREAD if system.peer else {})
    )
    ends = np.full((1 + rounds, arguments.sites), np.nan)
    (noted := folder / "ends").touch()
    for round, site, when in map(str.split, noted.read_text().splitlines()):
        ends[int(round) - 1, int(site)] = float(when)
    if np.isnan(ends).any():
        log = (folder / "log").read_text(errors="replace")[-3000:]
        sys.exit(f"{script} left out a site or a round:\n{log}")
    first, last = ends[0].max(), ends[-1].max()
    each = float(last - first) / rounds
    return {"rounds": rounds, "round_seconds": each, "start_seconds": float(first) - start - each}
