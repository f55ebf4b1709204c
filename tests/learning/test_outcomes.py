from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score, root_mean_squared_error

import wardsum as ws
from tests.ward import Ward, add_patients, patients
from wardsum.data.schema import Column, Schema
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.methods.wide_sums import from_digits, to_digits
from wardsum.learning.outcomes.number import Number
from wardsum.learning.task import resolve_task
from wardsum.researcher.reporting.report import render
from wardsum.study.messages import ReleaseId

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


@pytest.mark.parametrize("bounds", [COST.bounds, (0, 1e29)])
def test_a_figure_that_one_patient_makes_up_does_not_give_that_patients_value(bounds):
    y = np.random.default_rng(0).normal(100, 10, 200)
    predicted = np.append(3000.0, y[1:])[:, None]
    scorer = Number(column=COST.changed(bounds=bounds)).scorer(128)
    shown = []
    for y[0] in (80, 120):
        sums = summed(scorer, predicted, y)
        shown.append(scorer.disclose(sums, sums, 5))
    assert {figure for own in shown for figure in own.figures().values()} == {None}


def test_a_figure_that_a_few_patients_make_up_has_one_digit():
    y = np.random.default_rng(0).normal(100, 10, 200)
    scorer = Number(column=COST).scorer(128)
    sums = summed(scorer, np.append([3000.0] * 3, y[3:])[:, None], y)
    shown = scorer.disclose(sums, sums, 5)
    assert (shown.rmse, shown.mae, shown.rough) == (400, 40, ("r2", "rmse", "mae"))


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


SCHEMA = Schema(
    columns=(
        COST,
        Column(name="days", kind="number", bounds=(0, 4000)),
        Column(name="died", kind="integer", bounds=(0, 1)),
        Column(name="stroke", kind="category", levels=("Yes", "No")),
        Column(name="status", kind="category", levels=("alive", "dead")),
    )
)
SURVIVAL = ws.TimeToEvent(time="days", event="died")


def outcome_of(label):
    return resolve_task({"site": SCHEMA}, label).outcome


def test_a_label_says_which_value_is_yes_or_is_refused():
    task = resolve_task({"site": SCHEMA}, ["stroke", "died", "cost > 5", "cost > 9"])
    assert task.outcome.names == ("stroke == 'Yes'", "died == 1", "cost > 5", "cost > 9")
    assert [column.name for column in task.features] == ["days", "status"]
    assert outcome_of(ws.Quantity(column="died")).kind == "number"
    for label, complaint in [
        (["status", "died"], "not clear which values of 'status'"),
        (["died", "died == 1"], "a label twice"),
        (ws.TimeToEvent(time="days", event="status"), "not clear which"),
        (ws.TimeToEvent(time="status", event="died"), "not a number"),
        (ws.TimeToEvent(time="days", event="days > 3"), "another column"),
    ]:
        with pytest.raises(ws.WardsumError, match=complaint):
            outcome_of(label)


def test_several_labels_have_scikit_learns_figures():
    random = np.random.default_rng(0)
    outputs = random.normal(size=(2000, 2))
    y = (outputs * [1, 3] + random.logistic(size=outputs.shape) > 0).astype(float)
    scorer = outcome_of(["stroke", "died"]).scorer(128)
    sums = summed(scorer, outputs, y)
    shown = scorer.disclose(sums, sums, 5)
    assert [own.auc for own in shown.each()] == pytest.approx(
        roc_auc_score(y, outputs, average=None), abs=2e-3
    )
    assert shown.auc == pytest.approx(roc_auc_score(y, outputs), abs=2e-3)
    assert shown.accuracy == pytest.approx(((outputs > 0) == y).mean())
    y[3:, 1] = 0
    sums = summed(scorer, outputs, y)
    rare = scorer.disclose(sums, sums, 5)
    assert (rare.auc, rare.each()[1].auc, rare.each()[0].auc) == (None, None, shown.each()[0].auc)


def followed(rows, seed=0, mean_days=1500):
    random = np.random.default_rng(seed)
    scores = random.normal(size=rows)
    event, end = random.exponential(mean_days / np.exp(scores)), random.uniform(0, mean_days, rows)
    return scores[:, None], np.column_stack([np.minimum(event, end).round(), event < end])


@pytest.mark.parametrize(
    ("sites", "mean_days", "shift", "error"),
    [(1, 30, 0, 1e-12), (5, 3000, 0, 0.003), (5, 200, 4, 0.005), (60, 3000, 0, 0.005)],
)
def test_concordance_is_that_of_lifelines_on_the_pooled_rows(sites, mean_days, shift, error):
    scores, y = followed(900, mean_days=mean_days)
    scores, scorer = scores.round(1) + shift, outcome_of(SURVIVAL).scorer(128)
    found = scorer.metrics(summed(scorer, scores, y, sites)).concordance
    assert found == pytest.approx(concordance_index(y[:, 0], -scores, y[:, 1]), abs=error)


def test_concordance_counts_the_pairs_between_sites():
    scores, y = followed(900)
    order, scorer = scores[:, 0].argsort(), outcome_of(SURVIVAL).scorer(128)
    found = scorer.metrics(summed(scorer, scores[order], y[order], 3)).concordance
    assert found == pytest.approx(concordance_index(y[:, 0], -scores, y[:, 1]), abs=0.006)


def test_a_concordance_of_few_events_or_of_one_patients_score_is_withheld():
    (scores, y), scorer = followed(200), outcome_of(SURVIVAL).scorer(128)

    def shown(scores, y):
        sums = summed(scorer, scores, y)
        return scorer.disclose(sums, sums, 5).concordance

    assert shown(scores, y) > 0.6
    assert shown(scores * (np.arange(200) < 4)[:, None], y) is None
    y[np.flatnonzero(y[:, 1])[4:], 1] = 0
    assert shown(scores, y) is None


def test_concordance_under_noise_is_near_the_truth():
    (scores, y), scorer = followed(3000, mean_days=3000), outcome_of(SURVIVAL).noised_scorer(8)
    draws = summed(scorer, scores, y) + np.random.default_rng(0).normal(0, 4, (50, scorer.size))
    found = [scorer.estimate(noised, 4).concordance for noised in draws]
    assert np.mean(found) == pytest.approx(concordance_index(y[:, 0], -scores, y[:, 1]), abs=0.015)
    assert np.std(found) < 0.02


def test_the_survival_loss_is_least_at_coxs_estimate():
    x, y = followed(300, mean_days=1e6)
    frame = pd.DataFrame({"x": x[:, 0], "days": y[:, 0], "died": y[:, 1]})
    slope = torch.tensor(CoxPHFitter().fit(frame, "days", "died").params_.x, requires_grad=True)
    outcome_of(SURVIVAL).loss(slope * torch.tensor(x - x.mean()), torch.tensor(y), None).backward()
    assert abs(slope.grad) < 1e-4


def squared_error(model, data, round):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in data.batches(16):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x).squeeze(1), y).backward()
        optimizer.step()


def broadcasting(model, data, round):
    torch.nn.functional.mse_loss(model(data.x), data.y).backward()


def clinic(rows, seed):
    """The ward's columns, with an age that falls as the marker rises."""
    frame = patients(rows, seed)
    noise = np.random.default_rng(seed).normal(0, 4, rows)[::-1]
    return frame.assign(age=(55 - 12 * frame.marker + noise).round().astype(int))


@pytest.fixture(scope="module")
def large_ward(tmp_path_factory, site_sandbox):
    ward = Ward(tmp_path_factory.mktemp("outcomes"), site_sandbox, size=20)
    for seed, site in enumerate(ward.sites):
        add_patients(site, clinic(500, 10 + seed), "large")
    return ward


def explained_share(answers, new):
    return r2_score(new.age, answers.prediction)


def mean_auc(answers, new):
    risks = answers[["P(ill == 'yes')", "P(age > 60)"]]
    return roc_auc_score(np.column_stack([new.ill == "yes", new.age > 60]), risks)


def concordance(answers, new):
    return concordance_index(new.age, -answers.risk_score, new.ill == "yes")


OUTCOMES = {
    "r2": ("age", explained_share),
    "auc": (["ill", "age > 60"], mean_auc),
    "concordance": (ws.TimeToEvent(time="age", event="ill"), concordance),
}
WAYS = {
    "ready": {"rounds": 10},
    "noised": {"privacy": ws.DPSGD(epsilon=3), "rounds": 8},
    "trees": {"model": ws.models.BoostedTrees(depth=2), "rounds": 12},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("figure", "settings"),
    [
        *(pytest.param(f, own, id=f"{f}-{way}") for f in OUTCOMES for way, own in WAYS.items()),
        ("r2", {"train": squared_error}),
    ],
)
def test_each_outcome_is_learned_judged_reported_and_predicted(large_ward, figure, settings):
    label, judge = OUTCOMES[figure]
    usual = {"dataset": "large", "model": ws.models.Linear, "evaluations": 1, "scale": True}
    study = large_ward.approved(label=label, features=["marker", "ward"], **usual | settings)
    result, new = study.run(), clinic(1000, 0)
    found = judge(result.model.predict(new), new)
    assert found > 0.83
    assert result.summary()[figure] == pytest.approx(found, abs=0.1 if result.epsilon else 0.04)
    assert result.titles[figure] in render(result)


def test_a_value_that_scaling_pulls_in_is_noted(ward):
    for seed, site in enumerate(ward.sites):
        rows = patients(200, seed)
        add_patients(site, rows.assign(marker=rows.marker / 20), "narrow")
    model = ward.approved(dataset="narrow", scale=True, rounds=1).run().model
    notes = model.predict(patients(2, 9).assign(marker=[0.1, 4.9]))["note"].tolist()
    assert notes == ["", "marker is read as only 10 standard deviations from its mean"]


def test_a_censored_time_is_no_number_for_a_regression(ward):
    label = ws.TimeToEvent(time="age", event="ill")
    with pytest.raises(ws.WardsumError, match="a number for its label"):
        ward.plan(label=label, analysis=ws.LinearRegression())


def test_with_noise_a_number_is_clipped_as_the_review_says(ward):
    for seed, site in enumerate(ward.sites):
        add_patients(site, patients(30, 10 + seed).assign(marker=[40.0] + [1.0] * 29), "far")
    for privacy, largest in [(None, 40), (ws.DPSGD(epsilon=1), 5)]:
        study = ward.submit(dataset="far", label="marker", privacy=privacy, holdout=0)
        for site in study.sites:
            site.approve(study.id, override="A test")
        stage, start = study.request.main_stage, study.loop.checkpoint.course
        rows = study.gate().measurer.rows_for(
            ReleaseId(fit=0, stage=0, round=1, attempt=1), stage, start.state
        )
        assert rows.y.max() == largest


def test_a_loss_that_broadcasts_is_refused(ward):
    with pytest.raises(ws.WardsumError, match="target size"):
        ward.plan(lambda: nullcontext(ward.sandbox), label="age", train=broadcasting)


@pytest.mark.parametrize(
    ("label", "complaint"),
    [
        ("age", "have another outcome"),
        (["ill", "age > 50"], "have 'age > 50'"),
        (ws.TimeToEvent(time="marker", event="age > 50"), "had the event"),
    ],
)
def test_an_outcome_that_sets_few_patients_apart_stops_the_study(ward, label, complaint):
    for seed, site in enumerate(ward.sites):
        add_patients(site, patients(30, 10 + seed).assign(age=[77] + [50] * 29), "alike")
    study = ward.approved(dataset="alike", label=label, features=["ward"], holdout=0)
    with pytest.raises(ws.WardsumError, match=f"fewer than 5 training patients {complaint}"):
        study.run()


@pytest.mark.parametrize(
    ("other", "complaint"), [("age > 60", "just one"), ("age <= 60", "both or neither")]
)
def test_two_labels_that_differ_by_a_few_patients_stop_the_study(ward, other, complaint):
    for seed, site in enumerate(ward.sites):
        add_patients(site, patients(31, 10 + seed).assign(age=[55] + [40, 70] * 15), "alike")
    labels = ["ill", "age > 50", other]
    study = ward.approved(dataset="alike", label=labels, features=["ward"], holdout=0)
    with pytest.raises(ws.WardsumError, match=f"have {complaint} of 'age > 50'.*'{other}'"):
        study.run()
