"""TCGA-LGG over its five institutions and pooled, with default settings. It needs WARDSUM_DATA.

Every fifth patient is kept from the study. Their Dice comes from the files that `predict` writes.
"""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from sklearn.metrics import f1_score

import wardsum as ws

CASES = {"federated": {}, "pooled": {"sites": 1}}


def add_options(parser):
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; else both")
    parser.add_argument("--encryption", help="all carriers give the same model")
    parser.add_argument("--seed", type=int, action="append", help="repeatable; else 0, 1 and 2")


def dealt(source, folder):
    """The training patients' folder for each institution, and that of the rest."""
    for number, image in enumerate(sorted(source.glob("*/images/*.nii.gz"))):
        site = image.parents[1]
        target = folder / ("training" if number % 5 else "test") / (site.name if number % 5 else "")
        for kind in ("images", "masks"):
            (target / kind).mkdir(parents=True, exist_ok=True)
            shutil.copy(site / kind / image.name, target / kind)
    return sorted((folder / "training").iterdir()), folder / "test"


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj).ravel() > 0


def measured(folders, test, **options):
    start = time.perf_counter()
    found = ws.simulate(data=folders, holdout=0, quiet=True, **options)
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        names = found.result.model.predict(test / "images", masks=folder)["mask"]
        each = [f1_score(voxels(test / "masks" / n), voxels(Path(folder, n))) for n in names]
    return {"dice": statistics.fmean(each), "median": statistics.median(each), "seconds": seconds}


def run(options):
    source, figures = Path(os.environ["WARDSUM_DATA"], "tcga-lgg"), {}
    with tempfile.TemporaryDirectory() as folder:
        sites, test = dealt(source, Path(folder))
        for name in options.case or CASES:
            runs, settings = [], CASES[name] | {"encryption": options.encryption}
            for seed in options.seed or range(3):
                runs.append(measured(sites, test, seed=seed, **settings))
                print(name, seed, runs[-1], flush=True)
            figures[name] = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
            figures[name]["each_seed"] = [run["dice"] for run in runs]
    return figures
