"""What an evaluation gives the researcher, where the study's code chooses the scores."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import wardsum as ws
from tests.methods import USUAL_RULES, rows_of
from tests.ward import add_patients, patients
from wardsum.data.schema import Column
from wardsum.learning.methods.evaluate.evaluation import Evaluation
from wardsum.learning.methods.method import Setup
from wardsum.learning.methods.releases import EXACT_UNIT, Total
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.task import Task
from wardsum.privacy.clipping import clip_to_grid

TASK = Task(
    features=(
        Column(name="score", kind="number", bounds=(-50, 50)),
        Column(name="sex", kind="category", levels=("F", "M", "X")),
        Column(name="pregnant", kind="category", levels=("no", "yes")),
    ),
    outcome=Classes(column=Column(name="ill", kind="integer", bounds=(0, 1))),
)
RUNNER = SimpleNamespace(
    outputs=lambda rows: np.column_stack([np.zeros(len(rows)), rows.frame.score]),
    show_owner=lambda sums: None,
)


def held_out(scores, ill, sex="F", pregnant="no", **columns):
    frame = pd.DataFrame({"score": scores, "ill": ill, "sex": sex, "pregnant": pregnant, **columns})
    levels = {column.name: pd.CategoricalDtype(column.levels) for column in TASK.features[1:]}
    return frame.astype({"score": float, **levels})


def ordinary(count, seed=0, **columns):
    random = np.random.default_rng(seed)
    scores = random.normal(0, 1.5, count)
    return held_out(scores, (random.logistic(size=count) < scores).astype(int), **columns)


def table(**cells):
    """`hits=3` is three ill patients who get a high score."""
    kinds = {"rejections": (-9, 0), "alarms": (9, 0), "misses": (-9, 1), "hits": (9, 1)}
    return held_out(*zip(*(kinds[k] for k, n in cells.items() for _ in range(n)), strict=True))


def evaluate(*folds, alone=(), apart=(), rules=USUAL_RULES, **settings):
    """Each fold has a table for each site. Gives the findings, and all that each round showed."""
    sites = tuple(f"site{number}" for number in range(len(folds[0])))
    setup = Setup(TASK, has_code=True, rules=rules, sites=sites, evaluated_fits=len(folds))
    method = Evaluation(**{"rounds": 1, "by_site": bool(apart), **settings}).within(setup)
    state, seen = method.start(), []
    for fit, frames in enumerate(folds):
        rows = [rows_of(TASK, f, site_min_cell=5 * (n in alone)) for n, f in enumerate(frames)]
        for _ in range(method.rounds):
            sums = [method.measure(own, state, RUNNER) / EXACT_UNIT for own in rows]
            total = Total(sum(sums), fit=fit, by_site={sites[n]: sums[n] for n in apart})
            state |= method.absorb(total, state)
            seen.append(method.start() | method.disclose(state))
    return method.result(seen[-1]), seen


def by_marker(model, data, round):
    model.weight.data.zero_()
    model.weight.data[1, 1] = 10


def assert_alike(*frames):
    first, *others = (evaluate([frame])[1] for frame in frames)
    for other in others:
        np.testing.assert_equal(other, first)


def test_a_hold_out_of_a_few_patients_stops_the_study(ward):
    with pytest.raises(ws.WardsumError, match="too-few-patients"):
        ward.approved(holdout=0.01, rounds=1).run()


def test_the_sites_open_the_sums_and_the_review_says_what_leaves(ward):
    study = ward.approved(holdout=0.5, rounds=3, train=by_marker)
    result = study.run()
    opened = [
        sums for stage, sums in study.seen if stage.hidden and stage.method.reads == "held-out"
    ]
    assert len(opened) == 3
    assert all(np.median(np.abs(sums)) > EXACT_UNIT for sums in opened)
    assert result.metrics.sums == ()
    assert result.metrics.auc > 0.85
    counts = np.array(result.metrics.histograms)
    assert not ((counts > 0) & (counts < 5)).any()
    assert "by predicted score in groups of at least 5" in ward.site.review(study.id).text()


def test_each_bin_holds_enough_of_each_class_on_its_side_of_the_threshold():
    metrics = evaluate([ordinary(400)])[0].everyone
    counts = np.array(metrics.histograms[0])
    counts = counts[:, counts.any(axis=0)]
    assert counts.shape[1] > 8
    assert counts.min() >= 5
    assert [row[0] for row in metrics.confusion] in counts.cumsum(axis=1).T.tolist()


@pytest.mark.parametrize("score", [9, 0.5, -0.5, -30])
def test_a_score_that_sets_one_patient_apart_does_not_tell_the_outcome(score):
    scores = np.append(np.full(59, -3.0), score)
    ill = np.arange(60) % 3 == 0
    assert_alike(held_out(scores, ill.astype(int)), held_out(scores, ill[::-1].astype(int)))


def test_a_lone_score_counts_with_its_neighbours_in_the_auc():
    scores = np.append(np.repeat([-2, -1, -0.5, 1, 2], 20), 9)
    ill = np.arange(101) % 2
    swapped = np.append(ill[:99], [0, 1])
    assert evaluate([held_out(scores, ill)])[0].everyone.auc
    assert_alike(held_out(scores, ill), held_out(scores, swapped))


def test_one_patients_many_rows_are_not_a_group():
    names = [*map(str, range(60)), *["often"] * 20]
    frame = pd.concat([table(rejections=20, alarms=10, hits=30), table(misses=20)])
    assert evaluate([frame])[0].everyone.confusion == [[20, 10], [20, 30]]
    assert evaluate([frame.assign(mrn=names)])[0].everyone.confusion == [[None, None]] * 2


def test_a_small_cell_is_neither_shown_nor_recoverable():
    assert_alike(
        *(table(rejections=80 + n, alarms=20 - n, misses=n, hits=60 - n) for n in range(5))
    )


def test_a_few_errors_leave_the_headline_but_not_their_class():
    frames = [table(rejections=40 - n, alarms=n, misses=2 - n, hits=62 + n) for n in range(3)]
    assert_alike(*frames)
    frame = frames[1].assign(score=frames[1].score * np.linspace(0.2, 1, 104))
    found = evaluate([frame])[0]
    assert round(found.everyone.accuracy, 2) == round(found.everyone.balanced_accuracy, 2) == 0.98
    assert found.everyone.auc == pytest.approx(roc_auc_score(frame.ill, frame.score), abs=0.01)
    assert "fewer than 5 patients, or none" in found.notes[0]


def test_a_small_class_is_treated_as_an_empty_one():
    scores = np.linspace(-4, 1, 50)
    assert_alike(*(held_out(scores, (np.arange(50) >= 50 - n).astype(int)) for n in (0, 1, 4)))


def test_no_single_fold_is_shown():
    folds = [[ordinary(50, seed)] for seed in range(3)]
    found, seen = evaluate(*folds, rounds=2)
    assert all(np.isnan(shown["figures"]).all() for shown in seen[:4])
    assert seen[4]["figures"][0, 0] == 150
    assert found.everyone == evaluate([pd.concat(fold[0] for fold in folds)])[0].everyone


def test_a_point_of_the_learning_curve_is_a_coarse_headline():
    found, (point, _) = evaluate([ordinary(100)], rounds=2)
    figures = point["figures"][0, 1:].tolist()
    assert figures[:3] == [
        int(20 * value + 1e-9) / 20 for value in found.everyone.headline().values()
    ]
    assert np.isnan([*figures[3:], *point["details/histograms"].ravel()]).all()


@pytest.mark.parametrize(
    ("sizes", "apart", "shown"),
    [
        ([200, 210, 220, 230], range(4), [0, 1, 2, 3]),
        ([200, 210, 220, 230], [1], [1]),
        ([4, 210, 220, 230], range(4), [2, 3]),  # The total would give back the first.
        ([200, 3, 3, 3], [0], []),
        ([4, 200, 200, 200], [0], []),
    ],
)
def test_a_sites_figures_need_its_own_patients_and_the_rests(sizes, apart, shown):
    found, _ = evaluate([ordinary(size, size) for size in sizes], apart=apart)
    assert list(found.sites) == [f"site{number}" for number in shown]
    assert not any(own.confusion or own.histograms for own in found.sites.values())


def test_sites_that_keep_their_figures_are_seen_only_among_enough_sites():
    frames = [ordinary(200, seed) for seed in range(5)]
    rules = USUAL_RULES.changed(min_sites=5)
    assert not evaluate(frames, apart=range(2, 5), rules=rules)[0].sites
    assert evaluate(frames, apart=range(2, 5))[0].sites


def test_one_sites_small_cell_cannot_be_had_from_the_others_figures():
    frames = [table(rejections=40, alarms=1, misses=9, hits=20), ordinary(200), ordinary(300)]
    sites = evaluate(frames, apart=range(3))[0].sites
    assert [own.balanced_accuracy is None for own in sites.values()] == [True, True, False]
    assert all(own.accuracy for own in sites.values())


def test_subgroups_have_their_own_figures_and_hide_a_few_others():
    women, men = ordinary(200), ordinary(300, 1, sex="M")
    found, _ = evaluate([pd.concat([women, men, ordinary(1, sex="X")])], subgroups=["sex"])
    assert {name: own.rows for name, own in found.subgroups.items()} == {
        "sex = F": 200,
        "sex = M": 301,
    }
    area = roc_auc_score(women.ill, women.score)
    assert found.summary()["subgroups"]["sex = F"]["auc"] == pytest.approx(area, abs=0.003)


@pytest.mark.parametrize(("others", "shown"), [(1, 2), (50, 4)])
def test_two_subgroups_that_differ_by_a_patient_are_not_both_shown(others, shown):
    parts = ordinary(200, pregnant="yes"), ordinary(others, 2), ordinary(300, 1, sex="M")
    found, _ = evaluate([pd.concat(parts)], subgroups=["sex", "pregnant"])
    assert len(found.subgroups) == shown


def test_a_site_that_stands_alone_sends_only_what_it_could_show():
    method = Evaluation(rounds=1).within(Setup(TASK, rules=USUAL_RULES))
    sent = [
        method.measure(rows_of(TASK, frame, site_min_cell=5), {}, RUNNER)
        for frame in (table(rejections=8 + n, alarms=9 - n, misses=n, hits=20 - n) for n in (1, 4))
    ]
    np.testing.assert_equal(*sent)
    frames = [ordinary(200, seed) for seed in range(3)]
    found, whole = evaluate(frames, alone=[0])[0], evaluate(frames)[0].everyone
    assert (found.everyone.rows, found.everyone.histograms) == (600, [])
    assert found.everyone.headline() == pytest.approx(whole.headline(), abs=0.01)


def test_a_hospital_that_protects_its_own_cells_can_train(ward):
    for seed, site in enumerate(ward.sites):
        add_patients(site, patients(150, seed), "larger")
    ward.site.set_policy(ward.site.policy().changed(small_cells="site"))
    result = ward.approved(dataset="larger", holdout=0.4, rounds=1, train=by_marker).run()
    assert result.metrics.auc > 0.85
    assert "protects its small cells alone" in result.notes[-1]


def test_shards_are_not_clipped_so_their_counts_are_unbiased():
    method = Evaluation(rounds=1, bins=16, shard_patients=12)
    method = method.within(Setup(TASK, has_code=True, noised=True, evaluated_fits=1))
    frame = ordinary(600).sort_values("score")  # Alike scores make the longest vectors.
    clip, sums = method.release().clip, 0
    for shard in np.split(np.arange(600), 60):
        rows = replace(rows_of(TASK, frame.iloc[shard]), noised=True)
        sums += clip_to_grid(method.measure(rows, {}, RUNNER), clip, 2**20, 2) * clip / 2**20
    state = method.absorb(Total(sums / 60, shards=60), {})
    metrics = method.result(method.start() | method.disclose(state)).everyone
    assert metrics.rows == pytest.approx(600, abs=0.5)
    assert metrics.accuracy == pytest.approx(((frame.score > 0) == frame.ill).mean(), abs=0.002)
    assert metrics.auc == pytest.approx(roc_auc_score(frame.ill, frame.score), abs=0.005)
