"""Held-out figures on the public sets, with default settings. The sets come from WARDSUM_DATA.

Each is the mean over seeds of the study that `submit` would send, so folds share one ε.
"""

import statistics
import tempfile
import time
from pathlib import Path

import pandas as pd
from lifelines.utils import concordance_index
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

import wardsum as ws
from wardsum.bundled import bundled
from wardsum.data.public import public_set
from wardsum.data.schema import Schema
from wardsum.study.definition import load_study

_RDBN = {"sites": 10, "model": "rdbn", "folds": 5}
_NOISED = {"model": "logistic", "folds": 5, "epsilon": 1}
_TREES = {"model": "boosted-trees", "sites": 5}
_PAPER_2 = {"data": "diabetes-130", "sites": 100, "rows": 50_000}
CASES = {
    "dermatology": {"data": "dermatology", **_RDBN},
    "hcv": {"data": "hcv", **_RDBN},
    "early-diabetes": {"data": "early-diabetes", **_RDBN},
    "early-diabetes-unique": {"data": "early-diabetes", "unique": True, **_RDBN},
    "heart": {"data": "heart", "folds": 5},
    "diabetes-130": {"data": "diabetes-130", "sites": 10},
    "adult": {"data": "adult", "sites": 3, "holdout": 0},
    "adult-dp": {"data": "adult", "sites": 3, "holdout": 0, "epsilon": 1},
    "adult-trees": {"data": "adult", "holdout": 0, **_TREES},
    "adult-trees-dp": {"data": "adult", "holdout": 0, "epsilon": 1, **_TREES},
    "diabetes-130-trees": {"data": "diabetes-130", **_TREES},
    "diabetes-130-days": {"data": "diabetes-130", "label": "time_in_hospital", **_TREES},
    "tcga-brca": {"data": "tcga-brca", "model": "linear", "holdout": 0},
    "heart-dp": {"data": "heart", **_NOISED},
    "dermatology-dp": {"data": "dermatology", "sites": 10, **_NOISED},
    "early-diabetes-dp": {"data": "early-diabetes", "sites": 10, **_NOISED},
    "pneumonia-cnn": {"data": "pneumonia", "sites": 5, "file": "pneumonia.py"},
    "pneumonia-probe": {"data": "pneumonia", "sites": 5, "model": "probe"},
    "pneumonia-probe-dp": {"data": "pneumonia", "sites": 5, "model": "probe", "epsilon": 1},
    "paper-2": {"file": "paper_2.py", **_PAPER_2},
    "paper-2-trees": {"file": "paper_2_trees.py", **_PAPER_2},
    "paper-2-trees-all-columns": {"model": "boosted-trees", "epsilon": 1, **_PAPER_2},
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
    "paper-5-probe": {"file": "paper_5_probe.py", "data": "pneumonia", "sites": 10},
}
_SHOWN = ("accuracy", "balanced_accuracy", "auc", "mean_risk", "observed_risk", "seconds_per_round")
_SHOWN += ("r2", "rmse", "concordance")


def add_options(parser):
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; else all")
    parser.add_argument("--encryption", help="for every case; all carriers give the same model")
    parser.add_argument("--repeats", type=int, default=3, help="average over so many seeds")


def on_adults_test_file(model):
    adult = public_set("adult")
    names = Schema.load(adult.schema_file).names
    rows = pd.read_csv(
        adult.test_path(), names=names, comment="|", skipinitialspace=True, na_values="?"
    )
    rich = rows.pop("income") == ">50K."
    risk = model.predict(rows)["P(>50K)"].astype(float)
    return {
        "accuracy": accuracy_score(rich, risk > 0.5),
        "balanced_accuracy": balanced_accuracy_score(rich, risk > 0.5),
        "auc": roc_auc_score(rich, risk),
        "mean_risk": risk.mean(),
        "observed_risk": rich.mean(),
    }


def flamby_split():
    """TCGA-BRCA's training rows by centre, and its pooled test rows."""
    tcga = public_set("tcga-brca")
    records, splits = map(pd.read_csv, tcga.published())
    rows = records.merge(splits)
    centres = [own for _, own in rows[rows.fold == "train"].groupby("fold2")]
    settings = {
        "data": [own[records.columns] for own in centres],
        "label": ws.TimeToEvent(time="T", event="E"),
        "schema": tcga.schema_file,
        "patient_id": tcga.patient_id,
    }
    return settings, rows.loc[rows.fold == "test", records.columns]


def first_rows(public, rows, path):
    path.write_text("\n".join(public.files()[0].read_text().splitlines()[: 1 + rows]))
    described = {"schema": public.schema_file, "mapping": public.mapping_file}
    return {"data": path, "label": public.label, "patient_id": public.patient_id, **described}


def simulated(seed, file=None, unique=False, rows=None, labelled=1, **options):
    study = load_study(bundled(f"researcher/{file}")).changed(labelled=labelled) if file else None
    with tempfile.TemporaryDirectory() as folder:
        if unique:
            public = public_set(options["data"])
            lines = dict.fromkeys(public.files()[0].read_text().splitlines())
            (data := Path(folder, "unique.csv")).write_text("\n".join(lines))
            options |= {"data": data, "label": public.label, "schema": public.schema_file}
        if rows:
            options |= first_rows(public_set(options["data"]), rows, Path(folder, "first.csv"))
        source, test = options["data"], None
        if source == "tcga-brca":
            settings, test = flamby_split()
            options |= settings
        start = time.perf_counter()
        saved = Path(folder, "model")
        summary = ws.simulate(study, seed=seed, quiet=True, save=saved, **options).summary
        if test is not None:
            risk = ws.TrainedModel.load(saved).predict(test)["risk_score"]
            summary["concordance"] = concordance_index(test["T"], -risk, test["E"])
        if source == "adult":
            summary |= on_adults_test_file(ws.TrainedModel.load(saved))
    return summary | {"seconds": time.perf_counter() - start}


def run(options):
    figures = {}
    for name in options.case or CASES:
        runs = [
            simulated(seed, encryption=options.encryption, **CASES[name])
            for seed in range(options.repeats)
        ]
        known = [key for key in (*_SHOWN, "seconds") if runs[0].get(key) is not None]
        figures[name] = {key: statistics.fmean(run[key] for run in runs) for key in known}
        figures[name]["accuracies"] = [run.get("accuracy") for run in runs]
        figures[name]["aucs"] = [run.get("auc") for run in runs]
        print(name, figures[name], flush=True)
    return figures
