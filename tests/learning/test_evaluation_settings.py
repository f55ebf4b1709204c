"""A study's settings for evaluation, on real sites."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import wardsum as ws
from tests.leaks.test_evaluation import by_marker
from tests.learning.test_analyses_common import cohort, task_of
from tests.methods import rows_of
from tests.ward import Ward, add_patients, patients
from wardsum.learning.tensors import unframe
from wardsum.study.messages import Relay
from wardsum.study.splits import Folds

pytestmark = pytest.mark.slow


@pytest.fixture
def larger(tmp_path, site_sandbox):
    return Ward(tmp_path, site_sandbox, sites=4, size=120)


def test_a_threshold_holds_in_the_evaluation_and_in_predictions(larger):
    result = larger.approved(train=by_marker, rounds=1, holdout=0.7, threshold=0.2).run()
    answers = result.model.predict(patients(400, 9))
    assert ((answers["class"] == "yes") == (answers["P(yes)"] > 0.2)).all()
    share = (answers["class"] == "yes").mean()
    assert share > 0.6
    assert result.metrics.accuracy == pytest.approx(1 - (share - 0.5), abs=0.1)


def test_importance_finds_the_feature_that_the_model_uses(larger):
    result = larger.approved(train=by_marker, rounds=1, holdout=0.5, importance=True).run()
    falls = result.summary()["importance"]
    assert falls["marker"] == pytest.approx(result.metrics.auc - 0.5, abs=0.1)
    assert (falls["age"], falls["ward"]) == pytest.approx((0, 0), abs=0.002)


def peaking(model, data, round):
    """Its best round is the third."""
    model.weight.data.zero_()
    model.bias.data.zero_()
    model.weight.data[1, 1] = [1, 4, 16, 2, 1, -5, 16, 16][round.number - 1]


@pytest.mark.parametrize(("patience", "last"), [(2, 5), (9, 6)])
def test_early_stopping_keeps_the_best_round_at_both_ends(larger, patience, last):
    study = larger.approved(train=peaking, rounds=6, early_stopping=patience, evaluations=2)
    result = study.run()
    assert result.summary()["rounds"] == last
    assert f"after round {last} of 6, with round 3's model" in result.notes[0]
    assert result.model.weights["weight"][1, 1] == pytest.approx(16, abs=1e-3)
    assert result.metrics.auc > 0.85
    final = study.gate().follower
    closing = study.loop.checkpoint.closing()
    relay = Relay.model_validate_json(unframe(closing)[0])
    kept = final.final_state(relay, unframe(closing)[1], study.gate().member.check(relay))
    np.testing.assert_equal(kept["model/weight"], result.model.weights["weight"])


def test_the_three_sets_of_patients_are_apart():
    task = task_of(["age"])
    rows = rows_of(task, cohort(4000, missing=0))
    split = Folds(count=5, stopping=0.125)
    parts = [split.part(part, rows, 1, "") for part in ("training", "stopping", "held-out")]
    assert (np.sum(parts, axis=0) == 1).all()
    assert np.mean(parts, axis=1) == pytest.approx([0.7, 0.1, 0.2], abs=0.025)


def test_each_site_is_held_out_in_turn_with_its_owners_consent(larger):
    def train(model, data, round):
        model.weight.data.zero_()
        model.weight.data[1, 1] = 10 * len(data) / 120

    study = larger.submit(train=train, rounds=1, folds="sites")
    assert "by subtraction" in larger.site.review(study.id).text()
    with pytest.raises(ws.WardsumError, match="--share-figures"):
        larger.site.approve(study.id)
    for site in larger.sites:
        site.approve(study.id, share_figures=True)
    result = study.run()
    assert [own.rows for own in result.site_metrics.values()] == [120] * 4
    assert result.metrics.rows == 480
    # A site that is held out has no rows to train on, and no weight in the mean.
    rows = pd.concat([patients(120, seed) for seed in range(4)])
    errors = expit(2 * rows.marker) - (rows.ill == "yes")
    assert result.metrics.brier == pytest.approx((errors**2).mean(), abs=0.002)
    assert result.model.weights["weight"][1, 1] == pytest.approx(10, abs=1e-3)


def test_an_approval_in_syft_is_no_consent_to_being_held_out(larger):
    site, study = larger.site, larger.submit(folds="sites")
    researcher = larger.researcher.card.email
    site.records.syft_jobs.move(researcher, study.id, "approved", site.email)
    site.inbox.reconcile()
    assert site.inbox.entry(study.id).state == "pending"
    assert site.records.syft_jobs.decision(researcher, study.id).stage == "pending"


def test_a_level_that_is_small_at_one_site_is_absent_when_sites_are_held_out(larger):
    for seed, site in enumerate(larger.sites):
        rows = patients(60, seed)
        if seed == 0:
            rows.loc[1:, "ward"] = rows.ward.replace("west", "east")
        add_patients(site, rows, "rare")
    for folds, absent in (None, False), ("sites", True):
        study = larger.submit(dataset="rare", rounds=1, folds=folds)
        for site in larger.sites:
            site.approve(study.id, share_figures=True)
        assert any("west" in note for note in study.run().notes) == absent


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"folds": "sites"}, "needs 3 sites in every sum"),
        ({"folds": "sites", "privacy": ws.DPSGD(epsilon=1)}, "without noise"),
        ({"early_stopping": 2, "privacy": ws.DPSGD(epsilon=1)}, "each look would cost"),
        ({"importance": True, "privacy": ws.DPSGD(epsilon=1)}, "cannot be run with noise"),
        ({"label": "ward", "threshold": 0.2}, "two classes"),
        ({"subgroups": ["age"]}, "is a quantity"),
        ({"subgroups": ["ill"]}, "outcome makes no subgroups"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ward, settings, problem):
    with pytest.raises(ws.WardsumError, match=problem):
        ward.plan(**settings)
