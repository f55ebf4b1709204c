"""What the steps around a model give away, without noise and under the default policy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import wardsum as ws
from tests.ward import Ward, add_patients, patients
from wardsum.data.schema import Column
from wardsum.learning.encoding import encode_features
from wardsum.learning.methods.statistics.table_one import TableOne
from wardsum.learning.rows import Rows
from wardsum.sandbox.predicting import confined
from wardsum.study.splits import Holdout
from wardsum.study.stages import result_to_integers
from wardsum.study.trained import TrainedModel


def with_west(ward, name, each_site, size=60):
    """So many patients at each site are in the west ward."""
    for number, (site, west) in enumerate(zip(ward.sites, each_site, strict=True)):
        table = patients(size, 20 + number)
        table["ward"] = table.ward.replace("west", "east")
        table.loc[: west - 1, "ward"] = "west"
        add_patients(site, table, name)


def test_a_rare_level_is_absent_in_the_same_words_as_an_empty_one(ward):
    results = []
    for name, each_site in {"empty": (0, 0, 0), "rare": (0, 1, 0)}.items():
        with_west(ward, name, each_site)
        study = ward.submit(dataset=name, holdout=0, scale=True, impute="model")
        for site in ward.sites:
            site.approve(study.id, override="The two differ by one patient.")
        results.append(study.run())
    empty, rare = results
    assert empty.notes == rare.notes and "ward=west" in rare.notes[0]
    assert not rare.model.weights["weight"][:, 4].any()
    assert not rare.model.state["imputation/slopes"][4, :4].any()
    assert rare.model.state["scaling/centre"][4] == 0
    # Nor do the other levels' shares fall short of 1 by that patient.
    shares = rare.model.state["scaling/centre"][2:4]
    assert shares * 32 == pytest.approx((shares * 32).round())


def test_a_level_of_two_patients_at_each_of_three_sites_is_used(ward):
    with_west(ward, "spread", (2, 2, 2))
    result = ward.approved(dataset="spread", holdout=0).run()
    assert not result.notes
    assert result.model.weights["weight"][:, 4].all()


def test_a_patient_with_many_rows_is_still_one(ward):
    for number, site in enumerate(ward.sites):
        table = patients(60, 30 + number).replace("west", "east")
        visits = [table.iloc[[0]].assign(ward="west")] * 9 * (number == 0)
        add_patients(site, pd.concat([table, *visits]), "visits")
    assert "ward=west" in ward.approved(dataset="visits", holdout=0).run().notes[0]


def test_a_number_on_which_one_patient_differs_is_absent(ward):
    for number, site in enumerate(ward.sites):
        table = patients(60, 40 + number).assign(age=50)
        table.loc[0, "age"] += 17 * (number == 2)
        add_patients(site, table, "level")
    result = ward.approved(dataset="level", holdout=0, scale=True).run()
    assert "'age'" in result.notes[0]
    assert result.model.state["scaling/centre"][0] == 0


def test_a_number_that_differs_only_between_sites_is_used(ward):
    for number, site in enumerate(ward.sites):
        add_patients(site, patients(60, 40 + number).assign(age=50 + number), "by-site")
    assert not ward.approved(dataset="by-site", holdout=0).run().notes


def test_a_rare_class_is_not_learned(ward):
    with_west(ward, "rare", (0, 1, 0))
    result = ward.approved(dataset="rare", label="ward", holdout=0).run()
    assert "fewer than 5 training patients have 'west'" in result.notes[0]
    stopped = ward.approved(dataset="rare", label="ward == 'west'", holdout=0)
    with pytest.raises(ws.WardsumError, match="no two outcomes"):
        stopped.run()
    assert {stage.method.name for stage, _ in stopped.seen} == {"screening"}


def test_a_level_is_counted_without_the_patients_of_a_rare_class(ward):
    for number, site in enumerate(ward.sites):
        table = patients(60, 50 + number).replace("west", "east").assign(ill="no")
        if number == 0:
            table.loc[:4, "ill"], table.loc[:3, "ward"] = "yes", "west"
        add_patients(site, table, "together")
    notes = ward.approved(dataset="together", label="ward", holdout=0, rounds=1).run().notes
    assert "'west'" in notes[0] and "'ill'" in notes[1]


@pytest.mark.parametrize("thin", [{"where": "age > 88"}, {"holdout": 0.01}, {"labelled": 0.01}])
def test_too_few_patients_in_any_step_stop_the_study_before_it_trains(ward, thin):
    study = ward.approved(**thin)
    with pytest.raises(ws.WardsumError, match="too-few-patients"):
        study.run()
    assert {stage.method.name for stage, _ in study.seen} == {"screening"}
    for site in ward.sites:
        with pytest.raises(ws.WardsumError, match="too-few-patients"):
            study.gate(site).release(study.call())


def test_hospitals_too_small_for_the_rules_alone_can_take_part(tmp_path, site_sandbox):
    ward = Ward(tmp_path, site_sandbox, sites=6, size=6)
    assert ward.approved(holdout=0, features=["marker"]).run().model.weights["weight"].all()


def test_a_site_that_relies_on_nobody_applies_the_rules_alone(ward):
    with_west(ward, "spread", (2, 20, 20))
    ward.site.set_policy(ward.site.policy().changed(small_cells="site"))
    assert "ward=west" in ward.approved(dataset="spread", holdout=0).run().notes[0]
    with pytest.raises(ws.WardsumError, match="at this site alone"):
        ward.plan(impute="model", holdout=0)
    with pytest.raises(ws.WardsumError, match="too-few-patients"):
        ward.approved(dataset="spread", where="ward == 'west'", holdout=0).run()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"split": Holdout(share=0.005)}, "holds patients out"),
        ({"methods": (TableOne(), TableOne(name="again", by="ward"))}, "subtracted"),
    ],
)
def test_no_manifest_holds_two_figures_to_subtract(ward, change, why):
    manifest = ward.plan(model=None, rounds=None, analysis=ws.TableOne()).manifest
    with pytest.raises(ws.WardsumError, match=why):
        ward.file(manifest.model_copy(update=change))


PLANS = {
    "a study by itself": lambda scale, train, judge: (TableOne(), scale, train, judge),
    "once it has been judged": lambda scale, train, judge: (train, judge, scale),
    "one method trains": lambda scale, train, judge: (
        train.changed(name="nearly-all", labelled=0.995),
        train,
        judge,
    ),
}


@pytest.mark.parametrize("why", PLANS)
def test_a_model_brings_no_further_figures_to_subtract(ward, why):
    manifest = ward.plan(scale=True, folds=3).manifest
    with pytest.raises(ws.WardsumError, match=why):
        ward.file(manifest.model_copy(update={"methods": PLANS[why](*manifest.methods)}))


def test_a_models_step_cannot_run_without_its_safeguards(ward):
    """Alone, scaling would give a level of one patient another spread than an empty one."""
    manifest = ward.plan(scale=True, holdout=0).manifest
    alone = {"model": None, "methods": manifest.methods[:1]}
    with pytest.raises(ws.WardsumError, match="needs a model"):
        ward.file(manifest.model_copy(update=alone))


def test_a_level_is_counted_among_the_patients_whose_labels_are_used(ward):
    manifest = ward.plan(holdout=0, labelled=0.5).manifest
    rows = Rows.of(manifest.task, ward.site.datasets.table("clinic"), b"")
    west = (rows.frame.ward == "west").to_numpy()
    labelled = ~west | (west.cumsum() == 1)
    rows = replace(rows, random_bits=np.where(labelled, 0, 0xFFFF00))
    flags = manifest.screening.flags_at(rows, ward.site.email)
    assert west.sum() > 5 and flags["rare-values/2"].tolist() == [False, False, True]


def test_a_result_keeps_no_sign_of_what_was_withheld():
    def released(value):
        return result_to_integers({"shown": np.array([value * 0.0, np.copysign(np.nan, value)])})

    np.testing.assert_equal(released(-3.0), released(3.0))


def test_narrow_bounds_cannot_single_a_patient_out(ward):
    manifest = ward.plan(features=["age"]).manifest
    narrow = Column(name="age", kind="integer", bounds=(88, 100))
    request = ward.file(manifest.changed(task=manifest.task.changed(features=(narrow,))))
    assert "too narrow" in ward.site.inbox.entry(request.id).reason


def test_the_review_shows_who_is_held_out(ward):
    assert "4 folds" in ward.site.review(ward.submit(folds=4).id).text()
    assert "35% of each" in ward.site.review(ward.submit(holdout=0.35).id).text()


@pytest.mark.parametrize(("refusing", "privacy"), [(1, None), (4, None), (2, ws.DPSGD(epsilon=1))])
def test_sites_that_keep_their_figures_are_never_a_smaller_sum(
    tmp_path, site_sandbox, refusing, privacy
):
    ward = Ward(tmp_path, site_sandbox, sites=5, size=100)
    ward.sites[-1].set_policy(ward.site.policy().changed(min_sites=5))
    study = ward.submit(site_figures=True, privacy=privacy, rounds=1, holdout=0.5)
    for number, site in enumerate(ward.sites[::-1]):
        site.approve(study.id, share_figures=number >= refusing)
    assert not study.run().site_metrics


class Trees(torch.nn.Module):
    forest = {"trees": 20, "depth": 8, "bins": 8}

    def __init__(self, inputs, classes):
        super().__init__()
        self.latent = inputs

    def forward(self, x):
        return x


def test_every_leaf_of_a_forest_holds_enough_patients(ward):
    model = ward.approved(model=Trees, rounds=None, holdout=0).run().model
    forest, chain = model.manifest.main, model.manifest.chain
    tables = [site.datasets.table("clinic") for site in ward.sites]
    x = np.vstack([encode_features(model.manifest.task, table) for table in tables])
    ((_, binned),) = forest._binned(x)
    state = chain.view(forest, model.state)
    _, leaves = forest._descend(binned, state)
    sizes = np.unique(leaves, return_counts=True)[1]
    # A node without a good split sends its patients either way, and predicts the same on both.
    shares = state["shares"].reshape(-1, 2, 2)[np.unique(leaves) // 2]
    is_split = (shares[:, 0] != shares[:, 1]).any(axis=1)
    assert is_split.sum() > 50 and sizes[is_split].min() >= 5


class Telling(ws.models.Logistic):
    def forward(self, x):
        if not self.training and self.bias[0] > 100:
            raise RuntimeError("diagnostic code " + x.numpy().tobytes().hex())
        return super().forward(x)


def test_a_failing_model_shows_nothing_that_it_wrote(ward):
    study = ward.submit(model=Telling)
    state = study.loop.checkpoint.course.public_state | {"model/bias": np.float32([101, 0])}
    row = ward.site.datasets.table("clinic").take([0])
    with pytest.raises(ws.WardsumError, match="crashed") as error:
        TrainedModel(study.manifest, state).outputs(row, confined(ward.sandbox))
    assert "diagnostic code" not in str(error.value)


def test_the_review_names_levels_that_the_site_has_not_published(ward):
    rows = patients(60, 50).assign(ward=["east"] * 40 + ["north"] * 19 + ["isolation"])
    rows.to_csv(source := ward.site.home.with_suffix(".csv"), index=False)
    for site in ward.sites:
        site.add_dataset("drafted", source, patient_id="mrn")
        site.publish("drafted")
    manifest = ward.plan(dataset="drafted", features=["ward"]).manifest
    assert "publishes only as other" not in ward.site.review(ward.file(manifest).id).text()
    (column,) = manifest.task.features
    guessed = column.changed(
        levels=tuple(name.replace("north", "isolation") for name in column.levels)
    )
    request = ward.file(manifest.changed(task=manifest.task.changed(features=(guessed,))))
    assert "'ward=isolation'" in ward.site.review(request.id).text()


@pytest.mark.parametrize(("most", "one"), [(np.linspace(2, 3, 60), 0), (1, 3)])
def test_a_number_must_vary_both_within_its_bounds_and_as_the_model_reads_it(ward, most, one):
    manifest = ward.plan(holdout=0, scale=True).manifest
    rows = Rows.of(manifest.task, ward.site.datasets.table("clinic"), b"")
    rows.x[:, 1] = most
    rows.x[0, 1] = one
    (rare,) = [method for method in manifest.steps if method.name == "rare-values"]
    flags = manifest.screening.flags_at(rows, ward.site.email)
    state = manifest.chain.view(rare, manifest.chain.placed(manifest.screening, flags))
    assert rare.inputs(rows.x, state)[:, :2].any(axis=0).tolist() == [True, False]
