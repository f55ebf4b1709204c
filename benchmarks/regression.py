"""A logistic regression over simulated sites, beside statsmodels on the pooled rows."""

import argparse
import time
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.discrete.discrete_model import Logit

import wardsum as ws


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--terms", type=int, default=30)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--encryption", choices=["paillier", "masks"], default="paillier")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Ours is the time of every round, screening included, but not of reading the rows."""
    random = np.random.default_rng(0)
    x = random.normal(size=(arguments.rows, arguments.terms)).round(3)
    scores = x @ random.normal(0, 0.2, arguments.terms) - 1
    ill = (random.logistic(size=arguments.rows) < scores).astype(int)
    frame = pd.DataFrame(x).add_prefix("marker_").assign(ill=ill)
    study = ws.Study(name="timed", dataset="rows", label="ill", analysis=ws.LogisticRegression())
    options = {"sites": arguments.sites, "encryption": arguments.encryption}
    result = ws.simulate(study, data=frame, quiet=True, **options).result
    ours = sum(step.seconds for step in result.history)

    start = time.perf_counter()
    peer = Logit(ill, np.column_stack([np.ones(len(x)), x])).fit(disp=False)
    expected = np.array([peer.params, peer.bse])
    theirs = time.perf_counter() - start
    found = np.array([(own.coefficient, own.se) for own in result.analysis.estimates]).T
    return {
        "seconds": {"wardsum": round(ours, 2), "statsmodels": round(theirs, 2)},
        "rounds": [round(step.seconds, 2) for step in result.history],
        "largest_difference": float(np.abs(found - expected).max()),
        "ratios": {"vs_statsmodels": round(theirs / ours, 2)},
    }
