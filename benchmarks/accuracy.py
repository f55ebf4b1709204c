"""Held-out figures on the public sets, with default settings. The sets come from WARDSUM_DATA."""

import statistics
import tempfile
import time
from pathlib import Path

import wardsum as ws
from wardsum.bundled import bundled
from wardsum.data.public import public_set
from wardsum.study.definition import load_study

_RDBN = {"sites": 10, "model": "rdbn", "folds": 5}
_NOISED = {"model": "logistic", "folds": 5, "epsilon": 1}
CASES = {
    "dermatology": {"data": "dermatology", **_RDBN},
    "hcv": {"data": "hcv", **_RDBN},
    "early-diabetes": {"data": "early-diabetes", **_RDBN},
    "early-diabetes-unique": {"data": "early-diabetes", "unique": True, **_RDBN},
    "heart": {"data": "heart", "folds": 5},
    "diabetes-130": {"data": "diabetes-130", "sites": 10},
    "heart-dp": {"data": "heart", **_NOISED},
    "dermatology-dp": {"data": "dermatology", "sites": 10, **_NOISED},
    "early-diabetes-dp": {"data": "early-diabetes", "sites": 10, **_NOISED},
    "pneumonia-cnn": {"data": "pneumonia", "sites": 5, "file": "pneumonia.py"},
    "paper-3": {"file": "paper_3.py", "data": "retina", "sites": 3},
    "paper-4": {"file": "paper_4.py", "data": "pneumonia", "sites": 5, "holdout": 0.2},
    "paper-4-tenth": {
        "file": "paper_4.py",
        "data": "pneumonia",
        "sites": 5,
        "holdout": 0.2,
        "labelled": 0.1,
    },
    "paper-5": {"file": "paper_5.py", "data": "pneumonia", "sites": 10},
}
_SHOWN = ("accuracy", "balanced_accuracy", "auc", "seconds_per_round")


def add_options(parser):
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; else all")
    parser.add_argument("--encryption", help="for every case; all carriers give the same model")
    parser.add_argument("--repeats", type=int, default=1, help="average over so many seeds")


def simulated(seed, file=None, unique=False, labelled=1, **options):
    study = load_study(bundled(f"researcher/{file}")).changed(labelled=labelled) if file else None
    with tempfile.TemporaryDirectory() as folder:
        if unique:
            public = public_set(options["data"])
            lines = dict.fromkeys(public.files()[0].read_text().splitlines())
            (data := Path(folder, "unique.csv")).write_text("\n".join(lines))
            options |= {"data": data, "label": public.label, "schema": public.schema_file}
        start = time.perf_counter()
        summary = ws.simulate(study, seed=seed, quiet=True, **options).summary
    return summary | {"seconds": time.perf_counter() - start}


def run(options):
    figures = {}
    for name in options.case or CASES:
        runs = [
            simulated(seed, encryption=options.encryption, **CASES[name])
            for seed in range(options.repeats)
        ]
        figures[name] = {
            key: statistics.fmean(run[key] for run in runs) for key in (*_SHOWN, "seconds")
        }
        figures[name]["accuracies"] = [run["accuracy"] for run in runs]
        print(name, figures[name], flush=True)
    return figures
