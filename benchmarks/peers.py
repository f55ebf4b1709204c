"""One study end to end on real processes: Wardsum with masks, and Flower with SecAgg+.

Both train paper 1's network, without pre-training, with its training function, on the same rows
and from the same weights, with one thread a site. A total runs from nothing to the trained model.

Wardsum's also covers loading the data, enrolment, TLS, approval, the sandbox, scaling and
evaluation. Flower is handed scaled rows and starting weights, and is judged off the clock.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks import _flower
from benchmarks._flower.deployment import Deployment

if TYPE_CHECKING:
    from wardsum.data.table import Table
    from wardsum.demo.scenario import Scenario
    from wardsum.learning.task import Task
    from wardsum.researcher.running.progress import Progress


@dataclass(frozen=True)
class Run:
    seconds: float
    round_ends: list[float]
    accuracy: float

    @property
    def round_seconds(self) -> float:
        """The first round is left out, because start-up runs into it."""
        return statistics.median(end - start for start, end in pairwise(self.round_ends))

    def figures(self) -> dict[str, float]:
        names = "seconds", "round_seconds", "accuracy"
        return {name: round(getattr(self, name), 3) for name in names}


def add_options(parser: argparse.ArgumentParser) -> None:
    _flower.add_option(parser)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--runtimes",
        nargs="+",
        choices=["stock", "forking"],
        default=["stock"],
        help="Flower as it ships, or changed to fork a warm process for each message",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.sites < 3 or arguments.rounds < 2:
        sys.exit("Give at least 3 sites and 2 rounds.")
    installation, start = _flower.installed(arguments.flower), time.time()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the clean-up runs.
    from wardsum.data.public import public_set
    from wardsum.demo.scenario import Scenario

    root = os.environ.get("WARDSUM_DATA")
    at_hand = root and Path(root, public_set("dermatology").folder).is_dir()
    scenario = Scenario.of(1, "dermatology" if at_hand else "breast-cancer", arguments.sites)
    tables = scenario.tables()
    ours, task, weights = wardsum(scenario, tables, arguments.rounds, start)
    print("wardsum:", ours.figures())
    peers, ratios = {}, {}
    for runtime in arguments.runtimes:
        name, forking = f"flower_{runtime}", runtime == "forking"
        theirs = flower(scenario, tables, task, weights, arguments.rounds, installation, forking)
        print(f"{name}:", peers.setdefault(name, theirs.figures()))
        ratios[f"total_vs_{name}"] = round(theirs.seconds / ours.seconds, 2)
        ratios[f"round_vs_{name}"] = round(theirs.round_seconds / ours.round_seconds, 2)
    setting = {"data": scenario.data, "sites": len(tables), "rounds": arguments.rounds}
    return {**setting, "wardsum": ours.figures(), **peers, "ratios": ratios}


def wardsum(
    scenario: "Scenario", tables: list["Table"], rounds: int, start: float
) -> tuple[Run, "Task", dict[str, Any]]:
    """Also the study's task and starting weights."""
    import wardsum as ws
    from wardsum.demo.consortium import Consortium
    from wardsum.researcher.running.watching import Watcher

    ends: dict[int, float] = {}

    class Clock(Watcher):
        def progress(self, progress: "Progress", total: int) -> None:
            if progress.history and (step := progress.history[-1]).kind == "train":
                ends.setdefault(step.round, time.time())

        def waiting(self, why: str) -> None:
            consortium.require_running()

    with tempfile.TemporaryDirectory() as top, Consortium(Path(top), len(tables)) as consortium:
        consortium.start_sites()
        consortium.publish(scenario.data, tables)
        study = scenario.study().changed(
            rounds=rounds, pretraining_rounds=0, evaluations=1, encryption=ws.Masks()
        )
        consortium.wait_for_offers(scenario.data)
        consortium.approve(submitted := consortium.researcher.submit(study))
        result = consortium.researcher.run(submitted, watcher=Clock())
        ours = Run(time.time() - start, list(ends.values()), result.metrics.accuracy)
        return ours, result.manifest.task, consortium.researcher.plan(study).weights


def flower(
    scenario: "Scenario",
    tables: list["Table"],
    task: "Task",
    weights: dict[str, Any],
    rounds: int,
    installation: Path,
    forking: bool,
) -> Run:
    import torch

    from wardsum.bundled import bundled
    from wardsum.learning.encoding import encode_features

    x = np.concatenate([encode_features(task, table) for table in tables])
    y = np.concatenate([task.outcome.encode(table.frame) for table in tables])
    held_out = np.concatenate([table.held_out for table in tables])
    sites = np.repeat(range(len(tables)), [len(table) for table in tables])
    x = np.nan_to_num((x - np.nanmean(x[~held_out], 0)) / np.nanstd(x[~held_out], 0)).clip(-10, 10)
    model = scenario.study().model(x.shape[1], len(task.classes))
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    with tempfile.TemporaryDirectory() as top, Deployment(Path(top), installation) as deployment:
        np.savez(f"{top}/start.npz", *(weights[name] for name in trainable))
        for number in range(len(tables)):
            own = (sites == number) & ~held_out
            np.savez(f"{top}/site-{number}.npz", x=x[own], y=y[own])
        settings = {
            "folder": top,
            "study": str(bundled(f"researcher/{scenario.file}")),
            "sites": len(tables),
            "rounds": rounds,
            "classes": len(task.classes),
            "most-rows": int(np.bincount(sites[~held_out]).max()),
        }
        start = time.time()
        ends = deployment.run(settings, forking)
        trained = map(torch.from_numpy, np.load(f"{top}/trained.npz").values())
        model.load_state_dict(dict(zip(trainable, trained, strict=True)), strict=False)
    predicted = model.eval()(torch.from_numpy(x[held_out])).argmax(1).numpy()
    return Run(ends[-1] - start, ends, float(np.mean(predicted == y[held_out])))
