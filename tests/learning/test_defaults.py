"""Default training against scikit-learn. `python -m benchmarks defaults` runs the whole matrix."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import wardsum as ws
from benchmarks.defaults import figures, patients, reference_auc, risks
from tests import methods
from tests.ward import Ward
from wardsum.data.schema import Column, Schema
from wardsum.learning.methods.method import Setup
from wardsum.learning.methods.prepare.means import Means
from wardsum.learning.methods.prepare.scaling import Scaling
from wardsum.learning.methods.releases import EXACT_UNIT, Total
from wardsum.learning.methods.train.calibration import Calibration
from wardsum.learning.task import resolve_task

FRESH = patients(10_000, "rare", 2)
COLUMNS = (
    Column(name="age", kind="number", bounds=(0, 100)),
    Column(name="ward", kind="category", levels=tuple("abcdefgh")),
    Column(name="ill", kind="category", levels=("no", "yes")),
    Column(name="grade", kind="category", levels=("1", "2", "3")),
)


def task_of(label="ill"):
    return resolve_task({"site": Schema(columns=COLUMNS)}, label, ["age", "ward"])


def aged(ages):
    frame = pd.DataFrame({"age": ages, "ward": "a", "ill": "no"})
    return frame.astype({"ward": "category", "ill": "category"})


def study(**changes):
    usual = {"name": "risk", "dataset": "rows", "label": "ill", "model": ws.models.Logistic}
    return ws.Study(**usual | changes)


@pytest.mark.slow
def test_sites_of_one_outcome_and_a_filter_give_the_pooled_model():
    """The ill lie apart from the well, and the filter leaves the largest site few rows."""
    rows = patients(2400, "rare", 1)
    rows = rows.assign(site=np.where(rows.ill, rows.index % 2, 2 + rows.index % 3))
    unwanted = patients(6000, "rare", 3).assign(h=-5, site=0)
    fresh, filtered = FRESH[FRESH.h > -5], study(where="h > -5")
    risk = risks(pd.concat([rows, unwanted]), fresh, filtered, site_column="site")
    found = figures(risk, fresh.ill)
    assert found["auc"] == pytest.approx(reference_auc(rows, fresh), abs=0.005)
    assert abs(found["risk_error"]) < 0.015


@pytest.mark.slow
def test_risks_are_calibrated_with_noise():
    found = figures(risks(patients(20_000, "rare", 1), FRESH, sites=3, epsilon=1), FRESH.ill)
    assert abs(found["risk_error"]) < 0.015
    assert 0.8 < found["slope"] < 1.25


def local_steps(model, data, round):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(data.x), data.y).backward()
        optimizer.step()


@pytest.mark.slow
def test_scaffold_keeps_a_training_function_from_drifting():
    rows = patients(600, "rare", 1)
    rows = rows.assign(site=rows.ill)
    wanted = risks(rows.drop(columns="site"), FRESH, study(train=local_steps, rounds=15), sites=1)
    errors = {}
    for strategy in ws.FedAvg(), ws.Scaffold():
        own = study(train=local_steps, strategy=strategy, rounds=15)
        errors[strategy.kind] = np.abs(risks(rows, FRESH, own, site_column="site") - wanted).mean()
    assert errors["scaffold"] < min(0.01, errors["fedavg"] / 2)


class Slower(ws.models.Logistic):
    learning_rate = 0.001


class Longer(ws.models.Logistic):
    rounds = 40


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    return Ward(tmp_path_factory.mktemp("ward"), None, size=500)


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({}, ["cohort-descent"]),
        ({"model": Longer}, ["cohort-descent"]),
        ({"impute": "mean"}, ["means", "cohort-descent"]),
        ({"model": Slower}, ["training"]),
        ({"train": partial(ws.fit, epochs=1)}, ["training"]),
        ({"strategy": ws.FedAvg()}, ["training"]),
        ({"rounds": 3}, ["training"]),
        ({"privacy": ws.DPSGD(epsilon=1)}, ["dp-sgd", "calibration"]),
        ({"privacy": ws.DPSGD(epsilon=0.3)}, ["dp-sgd"]),
        ({"privacy": ws.DPSGD(epsilon=1, learning_rate=1)}, ["dp-sgd"]),
        ({"privacy": ws.DPSGD(epsilon=1), "class_weights": [1, 3]}, ["dp-sgd"]),
    ],
)
def test_a_studys_own_choices_are_kept(ward, changes, kinds):
    manifest = ward.plan(**{"rounds": None, **changes}).manifest
    assert [method.kind for method in manifest.methods] == [*kinds, "evaluation"]


def test_a_learning_curve_runs_through_training_and_ends_after_calibration(ward):
    request = ward.plan(privacy=ws.DPSGD(epsilon=1), rounds=4, evaluations=2).request
    order = [request.stages[place.stage].method.name[0] for place in request.schedule]
    assert "".join(order) == "ttettce"


@pytest.mark.parametrize("privacy", [ws.DPSGD(epsilon=1), ws.UpdateNoise(epsilon=1)])
def test_scaffold_is_refused_with_noise(ward, privacy):
    with pytest.raises(ws.WardsumError, match="which noise forbids"):
        ward.plan(strategy=ws.Scaffold(), privacy=privacy)


def calibrated(label, outputs, y, noise):
    method = Calibration().within(Setup(task_of(label), traced=(), noised=True))
    rows = SimpleNamespace(y=y, weights=np.ones(len(y), np.int64))
    counts = method.measure(rows, {}, SimpleNamespace(outputs=lambda _: outputs))
    assert counts.sum() == len(y) * method.release().sensitivity(1)
    noised = counts + np.random.default_rng(0).normal(0, noise, len(counts))
    fitted = method.absorb(Total(noised, noise, len(y)), {})
    return softmax(method.outputs(outputs, method.start() | fitted), axis=1)


@pytest.mark.parametrize(("slope", "shift"), [(1, 0), (0.3, 1), (1.6, 2), (0.5, -1)])
@pytest.mark.parametrize("noise", [0, 14])
def test_calibration_is_platts_fit(slope, shift, noise):
    random = np.random.default_rng(1)
    truth = random.normal(-2.5, 1.3, 20_000)
    y, scores = (random.random(len(truth)) < expit(truth)).astype(int), (truth - shift) / slope
    wanted = LogisticRegression(C=1e9).fit(scores[:, None], y).predict_proba(scores[:, None])
    found = calibrated("ill", np.column_stack([0 * scores, scores]), y, noise)
    assert np.abs(found - wanted).mean() < (0.01 if noise else 0.004)


def test_calibration_leaves_a_model_alone_when_noise_hides_its_patients():
    outputs = np.random.default_rng(1).normal(size=(700, 2))
    found = calibrated("ill", outputs, outputs.argmax(axis=1), 32)
    np.testing.assert_allclose(found, softmax(outputs, axis=1))


def test_calibration_restores_each_classs_share():
    random = np.random.default_rng(1)
    truth = random.normal([2, 0, -1], 1, (20_000, 3))
    y = (truth + random.gumbel(size=truth.shape)).argmax(axis=1)
    found = calibrated("grade", 2 * truth + [2, 0, 0], y, 14)
    np.testing.assert_allclose(found.mean(axis=0), np.bincount(y) / len(y), atol=0.015)


def test_calibration_counts_a_patient_once_whatever_the_model_says():
    outputs = np.array([[np.nan, np.inf], [-np.inf, -np.inf], [1e38, -1e38]], np.float32)
    assert np.isfinite(calibrated("ill", outputs, np.array([0, 1, 1]), 14)).all()


def test_a_missing_number_becomes_the_mean_without_scaling():
    ages = [*np.linspace(70, 90, 400), np.nan]
    frame = aged(ages)
    run = methods.run(Means(), task_of(), [frame])
    x = methods.rows_of(task_of(), frame).x
    filled = run.method.inputs(x, run.seen)
    assert 50 + 50 * filled[-1, 0] == pytest.approx(80, abs=0.5)
    np.testing.assert_array_equal(filled[:-1], x[:-1])


@pytest.mark.parametrize("variances", [True, False])
@pytest.mark.parametrize("norm", [1, 2])
def test_scalings_bound_holds_when_an_earlier_step_fills_every_level(variances, norm):
    method = methods.bound(Scaling(variances=variances), task_of(), noised=True)
    rows = methods.rows_of(task_of(), aged([100.0]))
    for x in rows.x, np.ones_like(rows.x):
        added = method.measure(replace(rows, x=x), {}, None) / EXACT_UNIT
        assert np.linalg.norm(added, norm) <= method.release().sensitivity(norm)


def test_a_batch_of_large_scans_stays_small():
    assert ws.models.CNN((1, 224, 224), 2, size=64).batch_size == 32
    assert ws.models.CNN((1, 200, 512, 512), 2).batch_size == 1
