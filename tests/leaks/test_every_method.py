"""The registry's contract: no method tells the researcher about a patient who stands alone.

Two cohorts differ only in what sets one patient apart: which empty level that patient has, and
their dose of a drug that nobody else takes. All that the researcher can read must be the same.
"""

from functools import partial

import numpy as np
import pytest
import torch

import wardsum as ws
from tests.ward import SCHEMA, Ward, patients
from wardsum.learning.methods.registry import METHODS

RARE = """[columns.origin]
kind = "category"
levels = ["town", "country", "island", "abroad"]
[columns.dose]
kind = "number"
bounds = [0, 100]
[columns.days]
kind = "integer"
bounds = [0, 400]
"""


class Features(torch.nn.Module):
    forest = {"trees": 5, "depth": 4, "bins": 8}

    def __init__(self, inputs, classes):
        super().__init__()
        self.latent = inputs

    def forward(self, x):
        return x


def analysis(method, **settings):
    return {"model": None, "rounds": None, "analysis": method, **settings}


SMALL_NETWORK = partial(ws.models.RDBN, layers=1, width=4)
EXAMPLES = {
    "network": {"model": SMALL_NETWORK, "scale": True, "class_weights": "balanced", "rounds": 1},
    "means": {"impute": "mean", "rounds": 1},
    "medians": {"impute": "median", "rounds": 1},
    "chained equations": {"impute": "model", "rounds": 1},
    "gradient": {"rounds": 10, "evaluations": 1, "importance": True, "subgroups": ["origin"]},
    "early stopping": {"rounds": 2, "early_stopping": 1, "strategy": ws.Scaffold()},
    "number": {"model": ws.models.Linear, "label": "days", "scale": True, "rounds": 1},
    "linear regression": analysis(ws.LinearRegression(robust=True), label="days"),
    "poisson regression": analysis(ws.PoissonRegression(), label="days"),
    "forest": {"model": Features, "rounds": None},
    "boosted trees": {"model": ws.models.BoostedTrees(trees=3), "rounds": None, "scale": True},
    "table one": analysis(ws.TableOne()),
    "table one by level": analysis(ws.TableOne(by="origin")),
    "logistic regression": analysis(ws.LogisticRegression()),
    "survival": analysis(ws.Survival(time="days", by="origin")),
}
# These run only with noise, where tests/datasite/test_noise.py attacks one patient.
ONLY_WITH_NOISE = {"dp-sgd", "calibration", "private-boosting", "time-scaling"}
# This needs images, and tests/learning/test_probe.py plants its lone patient.
ONLY_ON_IMAGES = {"centring"}
# These release nothing: they only apply or show what an earlier study found.
NEVER_MEASURE = {"saved", "saved-regression", "first-regression"}


@pytest.fixture(scope="module")
def neighbours(tmp_path_factory, site_sandbox):
    folder = tmp_path_factory.mktemp("neighbours")
    ward, schema = Ward(folder, site_sandbox), folder / "schema.toml"
    schema.write_text(SCHEMA + RARE)
    for name, lone in {"one": ("island", 20.0), "other": ("abroad", 70.0)}.items():
        for seed, site in enumerate(ward.sites):
            rows, random = patients(120, 60 + seed), np.random.default_rng(seed)
            rows["origin"], rows["dose"] = random.choice(["town", "country"], len(rows)), 0.0
            rows["days"] = random.integers(1, 400, len(rows))
            rows["marker"] = (rows.marker + random.normal(size=len(rows))).clip(-5, 5).round(3)
            rows.loc[::9, "age"] = None
            if seed == 1:
                rows.loc[17, ["origin", "dose"]] = lone
            rows.to_csv(source := folder / "rows.csv", index=False)
            site.add_dataset(name, source, schema=schema, patient_id="mrn")
            site.publish(name)
    return ward


def test_every_registered_method_has_an_example(neighbours):
    plans = [neighbours.plan(dataset="one", **settings) for settings in EXAMPLES.values()]
    covered = {method.kind for plan in plans for method in plan.manifest.methods}
    assert covered | ONLY_WITH_NOISE | ONLY_ON_IMAGES | NEVER_MEASURE == set(METHODS.places)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_lone_patient_does_not_show(neighbours, example):
    readable = []
    for dataset in ("one", "other"):
        study = neighbours.submit(dataset=dataset, **EXAMPLES[example])
        for site in study.sites:
            site.approve(study.id, override="The examples use nearly the same patients.")
        study.run()
        opened = [sums[: stage.size] for stage, sums in study.seen if not stage.hidden]
        readable.append((len(study.seen), opened))
    np.testing.assert_equal(*readable)
