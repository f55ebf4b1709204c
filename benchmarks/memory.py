"""The most memory that any process takes to register a large dataset, train on it and predict.

A process's own memory is RssAnon + RssShmem, read every 10 ms: the pages of a mapped file on disk
do not count, since the kernel takes them back. One hospital has the large dataset and two have
small ones. It needs Linux, and a temporary folder that is on a disk.
"""

import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

import wardsum as ws
from benchmarks._large import IMAGE_SCHEMA, TABLE_SCHEMA, write_images, write_table
from wardsum.demo.consortium import Consortium

ROWS, IMAGES = 10_000_000, 20_000
_SMALL_ROWS, _SMALL_IMAGES = 2_000, 200
_NOISE = {
    "dp-sgd": ws.DPSGD(epsilon=1),
    "update": ws.UpdateNoise(epsilon=1, shards=4, shard_seconds=10),
}
_STEPS = ("register", "train", "predict")


def add_options(parser):
    parser.add_argument("--case", choices=["rows", "images"], help="by default both")
    parser.add_argument("--size", type=float, default=1, help="a share of the full size")
    parser.add_argument("--format", choices=["csv", "csv.gz", "parquet"], default="csv")
    parser.add_argument("--draft", action="store_true", help="also register without a schema")
    parser.add_argument("--until", choices=_STEPS, default="predict", help="the last step")
    parser.add_argument("--noise", choices=_NOISE, help="by default none")
    parser.add_argument("--image-model", choices=["CNN", "PooledLogistic"], default="CNN")
    parser.add_argument("--rounds", type=int, default=1)


def own_megabytes(pid):
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))) * 1024 / 1e6
    return 0


@contextmanager
def watched(processes):
    """Yields a record, which gets the peak of each of these named processes and of its children."""
    peaks, done, record, start = Counter(), threading.Event(), {}, time.monotonic()

    def watch():
        while not done.is_set():
            named = list(processes.items())
            for name, pid in processes.items():
                with suppress(psutil.NoSuchProcess):
                    children = psutil.Process(pid).children(recursive=True)
                    named += [(f"{name}'s children", child.pid) for child in children]
            for _ in range(10):
                for name, pid in named:
                    peaks[name] = max(peaks[name], round(own_megabytes(pid)))
                time.sleep(0.01)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield record
    finally:
        done.set()
        thread.join()
        record |= {"seconds": round(time.monotonic() - start, 1), "megabytes": dict(peaks)}
        print(record)


def command(*arguments, beside=None):
    line = [sys.executable, "-m", "wardsum", *map(str, arguments)]
    with (
        subprocess.Popen(line, stdout=subprocess.DEVNULL) as process,
        watched({"command": process.pid, **(beside or {})}) as record,
    ):
        if process.wait():
            raise SystemExit(f"`wardsum {' '.join(line[3:])}` failed.")
    return record


def measure(folder, case, arguments):
    size = round((ROWS if case == "rows" else IMAGES) * arguments.size)
    schema, options = folder / "schema.toml", []
    if case == "rows":
        sizes, options = (size, _SMALL_ROWS, _SMALL_ROWS), ["--patient-id", "mrn"]
        paths = (folder / f"{n}.{arguments.format}" for n in range(3))
        sources = list(map(write_table, paths, sizes, range(3)))
    else:
        sizes = (size, _SMALL_IMAGES, _SMALL_IMAGES)
        sources = list(map(write_images, (folder / str(n) for n in range(3)), sizes, range(3)))
    schema.write_text((TABLE_SCHEMA if case == "rows" else IMAGE_SCHEMA).to_toml())
    found = {"size": size}
    with Consortium(folder, 3) as consortium:
        large = consortium.sites[0]
        adding = ("site", "add-dataset", "--home", large.home, *options)
        found["register"] = command(*adding, "large", sources[0], "--schema", schema)
        if arguments.draft:
            found["draft"] = command(*adding, "drafted", sources[0])
        if arguments.until == "register":
            return found
        for site, source in zip(consortium.sites[1:], sources[1:], strict=True):
            site.add_dataset("large", source, schema=schema, patient_id="mrn" if options else None)
        found |= trained(consortium, case, arguments, folder / "model")
    if arguments.until == "predict":
        found["predict"] = command("predict", folder / "model", sources[0])
    return found


def trained(consortium, case, arguments, model):
    for site in consortium.sites:
        site.publish("large")
    consortium.start_sites()
    large = consortium.sites[0]
    agent = {"agent": consortium.processes[large.home].pid}
    study = ws.Study(
        name="memory",
        dataset="large",
        label="label",
        model=getattr(ws.models, arguments.image_model if case == "images" else "Logistic"),
        train=None if arguments.noise == "dp-sgd" else partial(ws.fit, epochs=1),
        privacy=_NOISE.get(arguments.noise),
        rounds=arguments.rounds,
        encryption=ws.Masks(),
    )
    submitted = consortium.submit(study)
    consortium.wait_for(lambda: large.inbox.find(submitted))
    found = {"approve": command("site", "approve", submitted, "--home", large.home, beside=agent)}
    consortium.approve(submitted)
    with watched(agent) as found["train and evaluate"]:
        consortium.researcher.run(submitted).model.save(model)
    return found


def run(arguments):
    found = {}
    for case in [arguments.case] if arguments.case else ["rows", "images"]:
        with tempfile.TemporaryDirectory() as folder:
            found[case] = measure(Path(folder), case, arguments)
    return found
