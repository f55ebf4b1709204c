"""Boosted trees on Adult: Wardsum's simulation with masks, Flower's, and XGBoost on pooled rows.

All three grow as many trees of the same depth, and are judged off the clock on Adult's test file.
Wardsum and Flower are timed from a new interpreter to the saved model. Flower bags one tree from
each site in a round, with no protection. Against pooled XGBoost, only the rounds count.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import roc_auc_score

from benchmarks._peers import FLOWER, run_isolated
from wardsum.data.public import public_set
from wardsum.data.schema import Schema
from wardsum.study.trained import TrainedModel

_OURS = """
import json, sys
import wardsum as ws

folder, sites, trees, depth = sys.argv[1], *map(int, sys.argv[2:])
model = ws.models.BoostedTrees(trees=trees, depth=depth)
study = ws.Study(name="trees", dataset="adult", label="income", model=model, encryption=ws.Masks())
run = ws.simulate(study, data="adult", sites=sites, holdout=0, save=folder, quiet=True)
print(json.dumps(sum(step.seconds for step in run.result.history)))
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    FLOWER.add_option(parser)
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--trees", type=int, default=50)
    parser.add_argument("--depth", type=int, default=6)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    installation, adult = FLOWER.installed(arguments), public_set("adult")
    training, test = (_read(path) for path in (adult.files()[0], adult.test_path()))
    settings = {"objective": "binary:logistic", "max_depth": arguments.depth}
    with tempfile.TemporaryDirectory() as top:
        ours = _wardsum(Path(top), arguments, test)
        flower = _bagging(Path(top), installation, arguments, settings, training, test)
    start = time.perf_counter()
    booster = xgboost.train(settings, _matrix(training), arguments.trees)
    pooled = {"seconds": time.perf_counter() - start, "auc": _auc(booster, test)}
    return {
        **{name: getattr(arguments, name) for name in ("sites", "trees", "depth")},
        **{"wardsum": ours, "flower": flower, "pooled_xgboost": pooled},
        "ratios": {
            "vs_flower": flower["seconds"] / ours["seconds"],
            "vs_pooled_xgboost": pooled["seconds"] / ours["seconds_in_rounds"],
        },
    }


def _wardsum(top: Path, arguments: argparse.Namespace, test: pd.DataFrame) -> dict[str, float]:
    sizes = arguments.sites, arguments.trees, arguments.depth
    seconds, printed = _timed([sys.executable, "-c", _OURS, top / "model", *sizes])
    risk = TrainedModel.load(top / "model").predict(test.drop(columns="income"))["P(>50K)"]
    auc = roc_auc_score(test.income, risk.astype(float))
    return {"seconds": seconds, "seconds_in_rounds": json.loads(printed), "auc": auc}


def _bagging(
    top: Path,
    installation: Path,
    arguments: argparse.Namespace,
    settings: dict[str, Any],
    training: pd.DataFrame,
    test: pd.DataFrame,
) -> dict[str, float]:
    sites = arguments.sites
    for number, rows in enumerate(np.array_split(np.arange(len(training)), sites)):
        _matrix(training.iloc[rows]).save_binary(top / f"site-{number}.buffer")
    # The sites' trees are added up, so together they take one whole step.
    own = json.dumps(settings | {"eta": 1 / sites, "nthread": 1})
    start, rounds = time.perf_counter(), -(-arguments.trees // sites)
    run_isolated("flower_bagging.py", [top, sites, rounds, own], top, installation, {})
    seconds = time.perf_counter() - start
    booster = xgboost.Booster(model_file=top / "bagged.json")
    return {"seconds": seconds, "trees": len(booster.get_dump()), "auc": _auc(booster, test)}


def _timed(command: list[Any]) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - start, done.stdout


def _read(path: Path) -> pd.DataFrame:
    schema = Schema.load(public_set("adult").schema_file)
    rows = pd.read_csv(path, names=schema.names, comment="|", skipinitialspace=True, na_values="?")
    levels = {c.name: pd.CategoricalDtype(c.levels) for c in schema.columns[:-1] if c.levels}
    return rows.astype(levels).assign(income=rows.income.str.startswith(">"))


def _matrix(rows: pd.DataFrame) -> xgboost.DMatrix:
    """By their codes, since XGBoost's file of rows does not keep a category's levels."""
    x = rows.drop(columns="income")
    kinds = ["c" if own == "category" else "q" for own in x.dtypes]
    codes = {name: x[name].cat.codes.replace(-1, np.nan) for name in x.select_dtypes("category")}
    values = x.assign(**codes).to_numpy(np.float32)
    return xgboost.DMatrix(values, rows.income, feature_types=kinds, enable_categorical=True)


def _auc(booster: xgboost.Booster, test: pd.DataFrame) -> float:
    return float(roc_auc_score(test.income, booster.predict(_matrix(test))))
