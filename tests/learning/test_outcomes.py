import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

import wardsum as ws
from wardsum.data.schema import Column, Schema
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.methods.wide_sums import from_digits, to_digits
from wardsum.learning.outcomes.number import Number
from wardsum.learning.task import resolve_task

COST = Column(name="cost", kind="number", bounds=(0, 1000))


def summed(scorer, outputs, y, sites=3):
    parts = zip(np.array_split(outputs, sites), np.array_split(y, sites), strict=True)
    return sum(scorer.count(o, own, np.full(len(own), EXACT_UNIT)) for o, own in parts) / EXACT_UNIT


def reference(y, predicted):
    return {
        "r2": r2_score(y, predicted),
        "rmse": root_mean_squared_error(y, predicted),
        "mae": mean_absolute_error(y, predicted),
    }


def test_totals_of_any_size_add_up_as_digits():
    random = np.random.default_rng(0)
    totals = random.normal(size=(4, 60)) * np.logspace(-50, 60, 60)
    digits = np.array([to_digits(own) for own in totals])
    assert np.abs(digits).max() < EXACT_UNIT
    assert from_digits(digits.sum(axis=0) / EXACT_UNIT) == pytest.approx(
        totals.sum(axis=0), 1e-9, 0
    )


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (COST, "number"),
        (Column(name="cost", kind="integer", bounds=(0, 4)), "classes"),
        (Column(name="cost", kind="integer", bounds=(1, 14), unit="days"), "number"),
        (Column(name="cost", kind="integer", bounds=(0, 120)), "number"),
    ],
)
def test_a_quantity_is_a_number(column, kind):
    schema = Schema(columns=(COST.changed(name="x"), column))
    assert resolve_task({"site": schema}, "cost").outcome.kind == kind
    assert resolve_task({"site": schema}, "cost > 1").outcome.kind == "classes"


@pytest.mark.parametrize(("centre", "spread"), [(500, 100), (1e-4, 1e-5), (-1e6, 1e5)])
def test_errors_are_scikit_learns_within_the_bounds_and_beyond(centre, spread):
    random = np.random.default_rng(0)
    y = random.normal(centre, spread, 300)
    predicted = y + random.normal(0, spread / 2, 300)
    scorer = Number(column=COST).scorer(128)
    sums = summed(scorer, predicted[:, None], y)
    assert scorer.metrics(sums).figures() == pytest.approx(reference(y, predicted), 1e-9)
    shown = scorer.disclose(sums, sums, 5)
    assert shown.figures() == pytest.approx(reference(y, predicted), 5e-3)
    assert not shown.sums
    assert not shown.rough


def test_a_figure_that_one_patient_makes_up_does_not_give_that_patients_value():
    y = np.random.default_rng(0).normal(100, 10, 200)
    predicted, scorer = np.append(3000.0, y[1:])[:, None], Number(column=COST).scorer(128)
    shown = []
    for y[0] in (80, 120):
        sums = summed(scorer, predicted, y)
        shown.append(scorer.disclose(sums, sums, 5))
    assert (shown[0].rmse, shown[0].mae) == (shown[1].rmse, shown[1].mae)
    assert shown[0].rough == ("r2", "rmse", "mae")


@pytest.mark.parametrize(("centre", "spread"), [(500, 100), (60, 15)])
def test_errors_under_noise_are_near_the_truth_even_with_wide_bounds(centre, spread):
    random = np.random.default_rng(0)
    predicted = random.normal(centre, spread, 2000)
    y = predicted + random.normal(0, spread, 2000)
    scorer = Number(column=COST).noised_scorer(8)
    draws = summed(scorer, predicted[:, None], y) + random.normal(0, 6, (50, scorer.size))
    found = pd.DataFrame(scorer.estimate(noised, 6).figures() for noised in draws)
    assert dict(found.mean()) == pytest.approx(reference(y, predicted), 0.08)
    assert found.r2.std() < 0.06


def test_one_patient_moves_noised_errors_by_no_more_than_declared():
    scorer = Number(column=COST).noised_scorer(8)
    for predicted in (np.nan, np.inf, -1e30, 0, 333.3):
        for y in (-5, 0, 17.2, 1e12):
            added = summed(scorer, np.array([[predicted]]), np.array([y]), 1)
            for norm in (1, 2):
                assert np.linalg.norm(added, norm) <= scorer.sensitivity(norm)


def costs(rows=900):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)).round(2), columns=["a", "b", "c"])
    cost = 20_000 + 3000 * frame.a - 2000 * frame.b + random.normal(0, 1500, rows)
    return frame.assign(cost=cost.round(2))


def simulated(folder, frame, **settings):
    frame.to_csv(folder / "rows.csv", index=False)
    usual = {"model": ws.models.Linear, "encryption": ws.Masks(), "evaluations": 1}
    study = ws.Study(name="test", dataset="data", **usual | settings)
    ws.simulate(study, data=folder / "rows.csv", sites=3, quiet=True, save=folder / "model")
    return ws.TrainedModel.load(folder / "model").predict(folder / "rows.csv")


def squared_error(model, data, round):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in data.batches(32):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x).squeeze(1), y).backward()
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        ({}, 0.01),
        ({"train": squared_error, "rounds": 3}, 0.01),
        ({"privacy": ws.DPSGD(epsilon=4)}, 0.05),
    ],
)
def test_a_number_is_learned_and_predicted_in_its_own_units(tmp_path, settings, loss):
    frame = costs()
    answers = simulated(tmp_path, frame, label="cost", **settings)
    x = frame.drop(columns="cost")
    pooled = LinearRegression().fit(x, frame.cost).score(x, frame.cost)
    assert r2_score(frame.cost, answers.prediction) > pooled - loss


@pytest.mark.slow
def test_a_number_that_sets_few_patients_apart_stops_the_study(tmp_path):
    frame = costs(200).assign(cost=np.append([31.5, 77.25], np.zeros(198)))
    with pytest.raises(ws.WardsumError, match="fewer than 5 training patients have another"):
        simulated(tmp_path, frame, label="cost")
