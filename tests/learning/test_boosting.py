import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost
from lifelines.utils import concordance_index
from sklearn.metrics import r2_score, roc_auc_score

import wardsum as ws
from tests.learning.trees import FEATURES, SCHEMA, frames, grow, table, task_of
from tests.methods import NO_RULES, rows_of
from wardsum.learning.methods.prepare.scaling import Scaling
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.methods.trees.ensemble import Binned
from wardsum.learning.methods.trees.grid import grid
from wardsum.learning.methods.trees.splits import Splitter
from wardsum.learning.methods.trees.xgboost_format import xgboost_model
from wardsum.learning.outcomes.histograms import probabilities

Trees = ws.models.BoostedTrees
FEW = Trees(trees=30, depth=4)
NEW = table(3000, 9)
# Each outcome's label, XGBoost's objective and target, and a figure of the scores on `NEW`.
OUTCOMES = {
    "two classes": ("ill", "binary:logistic", "ill", lambda s: roc_auc_score(NEW.ill, s[:, -1])),
    "classes": ("grade", "multi:softprob", "grade", lambda s: (s.argmax(1) == NEW.grade).mean()),
    "number": ("cost", "reg:squarederror", "cost", lambda s: r2_score(NEW.cost, s)),
    "labels": (
        ["ill", "died"],
        "binary:logistic",
        ["ill", "died"],
        lambda s: roc_auc_score(NEW[["ill", "died"]], s),
    ),
    "survival": (
        ws.TimeToEvent(time="days", event="died"),
        "survival:cox",
        "signed_days",
        lambda s: concordance_index(NEW.days, -s, NEW.died),
    ),
}


def matrix(frame, **options):
    return xgboost.DMatrix(frame[FEATURES], enable_categorical=True, nthread=1, **options)


@pytest.mark.parametrize("name", OUTCOMES)
def test_they_learn_as_well_as_pooled_xgboost(name):
    label, objective, target, figure = OUTCOMES[name]
    sites = frames(3, 700)
    pooled = pd.concat(sites).eval("signed_days = days * (2 * died - 1)")
    settings = {"objective": objective, "max_depth": 4, "eta": 0.2, "nthread": 1}
    settings |= {"num_class": 3} if name == "classes" else {}
    peer = xgboost.train(settings, matrix(pooled, label=pooled[target]), 30)
    reference = figure(peer.predict(matrix(NEW), output_margin=True, strict_shape=True))
    assert figure(grow(FEW, task_of(label), sites).outputs(NEW)) > reference - 0.02


@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.parametrize("name", OUTCOMES)
def test_xgboost_predicts_the_same_from_their_file(name, epsilon):
    grown = grow(
        Trees(trees=10, depth=4), task_of(OUTCOMES[name][0]), frames(2, 500), epsilon=epsilon
    )
    booster = xgboost.Booster(
        {"nthread": 1}, model_file=bytearray(xgboost_model(grown.chain, grown.state))
    )
    odd = NEW[:600].copy()
    odd.loc[:50, "dose"], odd.loc[40:90, "marker"], odd.loc[80:120, "sex"] = 1e5, -9, np.nan
    odd.loc[110:150, ["marker", "visits"]] = np.nan
    predicted = booster.predict(matrix(odd), strict_shape=True)
    own = grown.outputs(odd)
    wanted = {
        "two classes": lambda: probabilities(own)[:, 1:],
        "classes": lambda: probabilities(own),
        "number": lambda: own,
        "labels": lambda: 1 / (1 + np.exp(-own)),
        "survival": lambda: np.exp(own),
    }
    assert own.std(axis=0).max() > 0.01
    np.testing.assert_allclose(predicted, wanted[name](), rtol=1e-5)
    assert json.loads(booster.attr("levels"))["sex"] == ["F", "M"]


@pytest.mark.parametrize("name", OUTCOMES)
def test_with_noise_they_still_learn(name):
    label, _, _, figure = OUTCOMES[name]
    sites = frames(2, 3000)
    noised = grow(Trees(trees=96), task_of(label), sites, epsilon=2)
    exact = grow(FEW, task_of(label), sites)
    assert figure(noised.outputs(NEW)) > (0.75 if name == "number" else 0.85) * figure(
        exact.outputs(NEW)
    )


def test_sites_with_one_class_each_grow_the_pooled_trees():
    pooled, settings = table(600, 0), Trees(trees=8, depth=3)
    apart = grow(settings, task_of("ill"), [own for _, own in pooled.groupby("ill")])
    np.testing.assert_equal(apart.state, grow(settings, task_of("ill"), [pooled]).state)


def test_a_number_beyond_its_bounds_is_not_clipped():
    sites, new = [own.assign(cost=own.cost * -20) for own in frames(2, 500)], NEW.cost * -20
    assert r2_score(new, grow(FEW, task_of("cost"), sites).outputs(NEW)) > 0.5


def test_importance_finds_the_columns_that_matter():
    for epsilon in (None, 4):
        grown = grow(Trees(trees=40), task_of("ill"), frames(2, 2000), epsilon=epsilon)
        shares = grown.trees.result(grown.own).shares
        assert shares["visits"] < 0.06 < 0.15 < min(shares["ward"], shares["dose"])


def test_early_stopping_keeps_the_best_trees_and_shows_no_later_ones():
    settings = Trees(trees=150, depth=4, learning_rate=0.9)
    grown = grow(settings, task_of("ill"), frames(2, 500), early_stopping=5)
    kept = grown.trees.result(grown.own).trees
    assert 0 < kept < 30
    assert grown.rounds == kept + 5 + 4 + 1
    assert not any(grown.own[name][kept:].any() for name in ("feature", "right", "leaves"))


def test_patients_who_decide_when_to_stop_do_not_shape_a_tree():
    task, frame = task_of("ill"), table(400, 0)
    grown, rows = grow(FEW, task, [frame], early_stopping=50), rows_of(task, frame)
    apart = (rows.random_bits >> 24) % 8 == 0
    state = {**grown.own, "step": np.array([6])}
    same, flipped = (
        grown.trees.measure(replace(rows, x=grown.binned(frame), y=y), state, None)
        for y in (rows.y, rows.y ^ apart)
    )
    assert 0 < np.flatnonzero(same != flipped)[0] >= len(same) - 16


def test_too_few_patients_to_keep_apart_grow_every_tree():
    grown = grow(Trees(trees=4, depth=1), task_of("ill"), frames(1, 16), early_stopping=1)
    found = grown.trees.result(grown.own)
    assert found.trees == 4
    assert "Too few patients" in found.notes[0]


def smallest_leaf(grown, frame):
    ensemble = grown.trees.ensemble(grown.own)
    binned = Binned.of(grown.binned(frame), grown.trees.widths)
    leaves = (ensemble.places(binned, tree, ensemble.depth) for tree in range(len(ensemble)))
    return min(frame.mrn.groupby(own).nunique().min() for own in leaves)


def test_every_leaf_holds_enough_patients_however_many_rows_one_has():
    frame = table(200, 0).assign(mrn=[f"P{number}" for number in range(200)])
    frequent = frame.iloc[[0] * 30].assign(marker=4.9, cost=9000.0, mrn="frequent")
    frame, settings = pd.concat([frame, frequent], ignore_index=True), Trees(trees=20, depth=5)
    assert smallest_leaf(grow(settings, task_of("cost"), [frame]), frame) >= 5
    assert smallest_leaf(grow(settings, task_of("cost"), [frame], rules=NO_RULES), frame) == 1


def test_a_level_that_one_patient_has_goes_where_an_absent_one_does():
    splitter = Splitter(5, lambda s: s[..., 0] ** 2 / (s[..., 1] + 1), lambda s: s[..., 0])
    for lone in ([0, 0], [9, 1], [-9, 1]):
        sums = np.array([[[[0, 0], [-30, 40], [30, 20], lone]]], float)
        assert splitter.best(sums, np.array([[True]])).right.tolist() == [
            [False, False, True, False]
        ]


def test_edges_are_round_points_of_the_grid_with_enough_patients_between_them():
    frame = table(60, 0).assign(marker=lambda own: own.marker + 0.00123)
    frame.loc[0, "marker"] = 4.56789
    _, edges = grow(Trees(trees=1), task_of("ill"), [frame]).state["binning/edges"]
    assert set(edges) <= set(grid(SCHEMA.by_name()["marker"], 200, 4))
    assert np.bincount(np.unique(edges).searchsorted(frame.marker, "right")).min() >= 5


@pytest.mark.parametrize("name", OUTCOMES)
def test_with_noise_any_state_keeps_a_patient_within_the_stated_bounds(name):
    task, random = task_of(OUTCOMES[name][0]), np.random.default_rng(0)
    grown = grow(Trees(trees=24, depth=3), task, frames(1, 50), epsilon=1)
    patient = rows_of(task, table(3, 1).assign(mrn="one", cost=1e30, days=1e30), noised=True)
    binning, wild = grown.chain.methods[1], [np.nan, np.inf, -1e300, 0, 0.3, 40]
    for step in (0, 1, 1, 2, 2, -7):
        state = {
            name: random.choice(wild if own.dtype.kind == "f" else [-9, 0, 3, 2**40], own.shape)
            for name, own in (grown.own | binning.start()).items()
        }
        state |= {"step": np.array([step]), "grown": np.array([8 * step])}
        binned = replace(patient, x=binning.inputs(patient.x, state))
        for method, rows in [(binning, patient), (grown.trees, binned)]:
            added, release = method.measure(rows, state, None) / EXACT_UNIT, method.release()
            assert np.abs(added).max() <= release.reach
            assert all(np.linalg.norm(added, n) <= release.sensitivity(n) for n in (1, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"encryption": ws.Masks(), "importance": True, "class_weights": "balanced"},
        {"encryption": ws.Paillier(), "early_stopping": 2},
        {"encryption": ws.Masks(), "privacy": ws.DPSGD(epsilon=8)},
    ],
)
def test_real_sites_grow_them_with_no_code_to_review(ward, tmp_path, settings):
    trees = partial(Trees, trees=3, depth=2, learning_rate=0.8, bins=8)
    study = ward.approved(model=trees, rounds=None, scale=True, features=["marker"], **settings)
    assert not study.manifest.files
    study.run().save(tmp_path / "model")
    model = ws.TrainedModel.load(tmp_path / "model")
    new = pd.DataFrame({"marker": [-1.5, 1.5]})
    risks = model.predict(new)["P(yes)"]
    assert risks[0] < risks[1]
    model.export_xgboost(tmp_path / "trees.json")
    booster = xgboost.Booster(model_file=tmp_path / "trees.json")
    assert booster.predict(xgboost.DMatrix(new)) == pytest.approx(risks, 1e-5)


@pytest.mark.slow
def test_saved_trees_can_be_validated(ward, tmp_path):
    ward.approved(model=Trees(depth=1), rounds=2, scale=True).run().save(tmp_path / "model")
    validation = ws.Validation(model=tmp_path / "model")
    assert ward.approved(model=None, rounds=None, analysis=validation).run().metrics.auc > 0.8


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"impute": "median"}, "impute would be ignored"),
        ({"train": ws.fit}, "train would be ignored"),
        ({"model": Trees(trees=5), "rounds": 9}, "trees= would be ignored"),
        ({"privacy": ws.DPSGD(epsilon=1, clip=3)}, "clip would be ignored"),
        ({"privacy": ws.DPSGD(epsilon=1), "early_stopping": 3}, "cannot stop early"),
        ({"model": ws.models.RandomForest, "label": "age"}, "outcome with classes"),
    ],
)
def test_settings_that_trees_cannot_use_are_refused(ward, settings, complaint):
    with pytest.raises(ws.WardsumError, match=complaint):
        ward.plan(**{"model": Trees, "rounds": None, "scale": True} | settings)


def test_a_model_without_code_is_binned_columns_and_then_trees(ward):
    manifest = ward.plan(model=Trees, rounds=None, scale=True).manifest
    binning, trees, evaluation = manifest.methods
    for methods in [(trees,), (binning,), (trees, binning), (Scaling(), binning, trees)]:
        with pytest.raises(ValueError, match="trees on binned columns"):
            manifest.changed(methods=(*methods, evaluation))


def test_a_rows_bin_does_not_depend_on_the_row_before_it_whatever_the_edges():
    task, random = task_of("ill"), np.random.default_rng(0)
    binning = grow(Trees(trees=1), task, frames(1, 50), epsilon=1).chain.methods[1]
    x = rows_of(task, table(200, 1), noised=True).x
    state = {"edges": random.uniform(-20, 120, binning.start()["edges"].shape)}
    alone = np.vstack([binning.inputs(row[None], state) for row in x])
    np.testing.assert_array_equal(binning.inputs(x, state), alone)
