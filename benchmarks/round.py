"""A whole ten-site round of paper 1's model through the real processes.

The parties share the machine's cores, so a round is split by processor time: each part's, over the
number of cores. "waiting" is the time that cores stood idle.
"""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil

import wardsum as ws
from benchmarks._timed_party import instrument
from wardsum.data.public import public_set
from wardsum.data.schema import Schema
from wardsum.data.schema.mock import mock_table
from wardsum.demo.consortium import Consortium
from wardsum.researcher.running.watching import Watcher

SITES, ROWS, WARM_UP = 10, 37, 2
SIZES = (10_000, 100_000, 1_000_000, 5_000_000)


def add_options(parser):
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds in each case")
    parser.add_argument("--heu", action="store_true", help="also time HEU's arithmetic")
    parser.add_argument("--endurance", action="store_true", help="compare round 100 with round 2")
    parser.add_argument("--sizes", action="store_true", help="10 thousand to 5 million parameters")


def train(model, data, round):
    start = time.process_time()
    ws.fit(model, data, round, epochs=5, batch_size=64, learning_rate=1e-3, anneal=False)
    print("trained", time.time(), time.process_time() - start)


def idle(model, data, round):
    pass


class Meter(Watcher):
    """Reads every process's clock and size after each round."""

    def __init__(self, consortium, rounds):
        self.consortium, self.rounds, self.readings = consortium, rounds, []

    def progress(self, progress, total):
        parties = [psutil.Process(p.pid) for p in self.consortium.processes.values()]
        helpers = [child for party in parties for child in party.children(recursive=True)]
        reading = {
            "time": time.time(),
            "aggregator": sum(parties[0].cpu_times()[:2]),
            "parties": sum(sum(p.cpu_times()[:2]) for p in parties) + time.process_time(),
            "sandbox": sum(_seconds(helper) for helper in helpers),
            "site_megabytes": parties[1].memory_info().rss / 1e6,
        }
        if progress.place in (total - self.rounds, total):
            files = (path for path in self.consortium.folder.rglob("*") if path.is_file())
            kept = (f for f in files if f.name != "timings" and f.suffix != ".log")
            reading["disk_megabytes"] = sum(path.stat().st_size for path in kept) / 1e6
        self.readings.append(reading)


def _seconds(process):
    try:
        return sum(process.cpu_times()[:4])
    except psutil.NoSuchProcess:
        return 0


def measure(encryption, rounds, *, heu=False, function=train, model=ws.models.RDBN, sites=SITES):
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    os.environ["WARDSUM_BENCHMARK_HEU"] = "yes" * heu
    schema = Schema.load(public_set("dermatology").schema_file)
    study = ws.Study(
        name="round",
        dataset="skin",
        label="disease",
        model=model,
        train=function,
        rounds=WARM_UP + rounds,
        pretraining_rounds=0,
        scale=False,
        impute="midpoint",
        holdout=0,
        encryption=encryption,
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        instrument(folder / "timings")
        with Consortium(folder, sites, ("-m", "benchmarks._timed_party")) as consortium:
            consortium.start_sites()
            consortium.publish("skin", [mock_table(schema, ROWS, n) for n in range(sites)])
            consortium.wait_for_offers("skin")
            consortium.approve(study_id := consortium.researcher.submit(study))
            result = consortium.researcher.run(
                study_id, watcher=(meter := Meter(consortium, rounds))
            )
            logs = "".join(site.journal(study_id).read() for site in consortium.sites)
        timings = {path: path.read_text() for path in folder.rglob("timings")}
    first, last = meter.readings[-1 - rounds], meter.readings[-1]
    spent = Counter({name: last[name] - first[name] for name in ("sandbox", "parties")})
    spent["transport"] = last["aggregator"] - first["aggregator"]
    timings[folder] = re.sub(r"(?m)^(?!trained ).*\n", "", logs).replace("trained ", "")
    for path, lines in timings.items():
        for line in lines.splitlines():
            when, *part, seconds = line.split()
            if first["time"] < float(when) <= last["time"]:
                spent[part[0] if part else "training"] += float(seconds)
                # The aggregator does nothing but add and carry.
                spent["transport"] -= float(seconds) * (path.parent.name == "aggregator")
    spent["sandbox"] -= spent["training"]
    spent["gate_and_records"] = spent.pop("parties") - sum(
        spent[part] for part in ("cryptography", "verification", "transport")
    )
    parts = {name: seconds / rounds / os.cpu_count() for name, seconds in spent.items()}
    each = [step.seconds for step in result.history if step.kind == "train"]
    seconds = (last["time"] - first["time"]) / rounds
    return {
        "seconds": seconds,
        "parts": parts | {"waiting": seconds - sum(parts.values())},
        "processor_seconds_a_site": sum(parts.values()) * os.cpu_count() / sites,
        "early_rounds": statistics.median(each[1:6]),
        "late_rounds": statistics.median(each[-5:]),
        "growth": {
            name: [first[name], last[name]] for name in ("site_megabytes", "disk_megabytes")
        },
        **{name: result.summary()[name] for name in ("parameters", "upload_bytes_per_site")},
    }


def apart(*arguments, **options):
    """In a fresh process, since HEU's arithmetic cannot be taken out again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments, **options).result()


def run(options):
    if options.endurance:
        return {"paillier": apart(ws.Paillier(), 100 - WARM_UP)}
    if options.sizes:
        cases = [
            apart(
                ws.Paillier(),
                2,
                function=idle,
                model=partial(ws.models.MLP, hidden=(size // 41,)),
                sites=3,
            )
            for size in SIZES
        ]
        return {"seconds_by_parameters": {case["parameters"]: case["seconds"] for case in cases}}
    cases = {
        "paillier": apart(ws.Paillier(), options.rounds),
        "masks": apart(ws.Masks(), options.rounds),
        "platform_alone": apart(ws.Masks(), options.rounds, function=idle),
    }
    if not options.heu:
        return cases
    cases["heu"] = apart(ws.Paillier(), min(options.rounds, 2), heu=True)
    return {**cases, "ratios": {"round": cases["heu"]["seconds"] / cases["paillier"]["seconds"]}}
