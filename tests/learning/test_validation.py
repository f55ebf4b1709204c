"""A saved model is judged on other patients, just as it predicts."""

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from scipy.special import expit
from sklearn.metrics import brier_score_loss, roc_auc_score

import wardsum as ws
from tests.networks import scans
from tests.ward import SCHEMA, Submitted, Ward, patients
from wardsum.learning.tensors import pack
from wardsum.researcher.planning import plan as planning
from wardsum.researcher.reporting.report import render

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def world(tmp_path_factory, site_sandbox):
    """Its other dataset has sicker patients, wider bounds and a ward that the model never saw."""
    folder = tmp_path_factory.mktemp("validation")
    ward = Ward(folder, site_sandbox, size=120)
    settings = {"scale": True, "impute": "median", "rounds": 8, "evaluations": 1}
    trained = ward.approved(features=["marker", "years"], derived={"years": "age - 20"}, **settings)
    trained.run().save(folder / "model")
    frames = [patients(150, seed).query("marker > -0.7").copy() for seed in (5, 6, 7)]
    schema = folder / "wider.toml"
    schema.write_text(SCHEMA.replace("[-5, 5]", "[-9, 20]").replace('"west"]', '"west", "new"]'))
    for site, frame in zip(ward.sites, frames, strict=True):
        frame.loc[frame.index[:15], "marker"] = None
        frame.to_csv(folder / "rows.csv", index=False)
        site.add_dataset("other", folder / "rows.csv", schema=schema, patient_id="mrn")
        site.publish("other")
    return ward, folder / "model", pd.concat(frames, ignore_index=True)


def validation(folder, **settings):
    analysis = folder and ws.Validation(model=folder)
    usual = {"dataset": "other", "label": "ill", "encryption": ws.Masks(), "analysis": analysis}
    return ws.Study(name="validation", **usual | settings)


def run(ward, study):
    plan = planning.plan(study, ward.offers(study.dataset), ward.researcher, ward.cards)
    submitted = Submitted(ward, plan, ward.file(plan.manifest))
    for site in ward.sites:
        site.approve(submitted.id, override="The same patients on purpose.")
    return submitted.run()


def test_its_figures_are_those_of_its_predictions(world, tmp_path):
    ward, folder, rows = world
    saved = ws.TrainedModel.load(folder)
    result = run(ward, validation(folder, subgroups=["ward"], importance=True, threshold=0.4))
    risks, ill = saved.predict(rows)["P(yes)"], rows.ill == "yes"
    assert risks.mean() > 0.55
    assert result.metrics.rows == len(rows)
    assert result.metrics.accuracy == pytest.approx(((risks > 0.4) == ill).mean())
    summary = result.summary()
    for name, expected in [
        ("mean_risk", risks.mean()),
        ("brier", brier_score_loss(ill, risks)),
    ]:
        assert summary[name] == pytest.approx(expected, abs=0.003), name
    # Each run of five scores ties at most six pairs, and a tied pair counts a half.
    tied = len(rows) / 5 * 6 / (ill.sum() * (~ill).sum())
    assert summary["auc"] == pytest.approx(roc_auc_score(ill, risks), abs=tied / 2)
    east = rows.ward == "east"
    area = roc_auc_score(ill[east], risks[east])
    assert summary["subgroups"]["ward = east"]["auc"] == pytest.approx(area, abs=0.03)
    assert summary["importance"]["marker"] > 0.2
    assert "'marker' beyond the model's own bounds" in result.notes[0]
    result.save(tmp_path)
    again = ws.TrainedModel.load(tmp_path)
    np.testing.assert_equal(again.weights, saved.weights)
    assert again.predict(rows.drop(columns="ward"))["P(yes)"].equals(risks)


def test_it_can_be_run_with_noise_and_on_a_model_of_dp_sgd(world, tmp_path):
    ward, _, rows = world
    ward.approved(privacy=ws.DPSGD(epsilon=3), scale=True, rounds=3).run().save(tmp_path)
    expected = ws.TrainedModel.load(tmp_path).predict(rows)["P(yes)"].mean()
    for privacy, doubt in (None, 0.003), (ws.DPSGD(epsilon=4), 0.04):
        result = run(ward, validation(tmp_path, privacy=privacy))
        assert result.metrics.mean_risk == pytest.approx(expected, abs=doubt)
        assert "does not know 'ward=new'" in result.notes[0]
    assert result.epsilon == pytest.approx(4, rel=0.02)


def test_a_regression_is_judged_on_the_rows_that_it_can_predict(world, tmp_path):
    ward, _, rows = world
    analysis = ws.LogisticRegression(terms="marker + age")
    fitted = run(ward, validation(None, dataset="clinic", analysis=analysis))
    fitted.save(tmp_path)
    first, marker, age = (estimate.coefficient for estimate in fitted.analysis.estimates)
    rows = rows.dropna()
    risks, ill = expit(first + marker * rows.marker + age * rows.age), rows.ill == "yes"
    for privacy, doubt in (None, 0.003), (ws.DPSGD(epsilon=8), 0.04):
        result = run(ward, validation(tmp_path, privacy=privacy))
        assert result.metrics.auc == pytest.approx(roc_auc_score(ill, risks), abs=doubt)
        assert result.summary()["mean_risk"] == pytest.approx(risks.mean(), abs=doubt)
        flow = result.findings[0].flow()
        assert privacy or flow["Excluded for an unknown outcome or a missing value"] == "45"
        assert "An existing regression" in render(result)


def test_a_linear_regression_is_judged_in_its_own_units(world, tmp_path):
    ward, _, rows = world
    analysis = ws.LinearRegression(terms="ill")
    fitted = run(ward, validation(None, dataset="clinic", label="marker", analysis=analysis))
    fitted.save(tmp_path)
    first, ill = (estimate.coefficient for estimate in fitted.analysis.estimates)
    errors = rows.marker - first - ill * (rows.ill == "yes")
    result = run(ward, validation(tmp_path, label="marker"))
    assert result.metrics.rmse == pytest.approx((errors**2).mean() ** 0.5, rel=0.005)


def test_a_cox_model_is_judged_by_its_concordance(world, tmp_path):
    ward, _, rows = world
    analysis = ws.Survival(time="age", terms="marker + ward")
    run(ward, validation(None, dataset="clinic", analysis=analysis)).save(tmp_path / "cox")
    rows = rows.dropna()
    scores = ws.TrainedModel.load(tmp_path / "cox").predict(rows)["score"]
    expected = concordance_index(rows.age, -scores, rows.ill == "yes")
    label = ws.TimeToEvent(time="age", event="ill")
    result = run(ward, validation(tmp_path / "cox", label=label))
    assert result.summary()["concordance"] == pytest.approx(expected, abs=0.01)
    assert expected > 0.55
    result.save(tmp_path / "judged")
    again = run(ward, validation(tmp_path / "judged", label=label))
    assert again.summary()["concordance"] == result.summary()["concordance"]
    with pytest.raises(ws.WardsumError, match="TimeToEvent"):
        run(ward, validation(tmp_path / "cox"))
    with pytest.raises(ws.WardsumError, match="only without noise"):
        run(ward, validation(tmp_path / "cox", label=label, privacy=ws.DPSGD(epsilon=1)))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"label": "ward"}, "same classes"),
        ({"features": ["age"]}, "saved model's features"),
        ({"derived": {"years": "age"}}, "derives 'years' otherwise"),
        ({"rounds": 3}, "rounds would be ignored"),
        ({"holdout": 0.2}, "holdout would be ignored"),
    ],
)
def test_what_would_change_the_model_is_refused(world, settings, problem):
    ward, folder, _ = world
    with pytest.raises(ws.WardsumError, match=problem):
        run(ward, validation(folder, **settings))


def test_a_validation_cannot_be_made_to_train_or_to_lack_its_state(world):
    ward, folder, _ = world
    manifest = planning.plan(validation(folder), ward.offers("other"), ward.researcher, ward.cards)
    manifest, training = manifest.manifest, ward.plan().manifest
    saved, evaluation = manifest.methods
    with pytest.raises(ValueError, match="only judges it"):
        manifest.changed(methods=(saved, *training.methods))
    with pytest.raises(ValueError, match="only judges it"):
        manifest.changed(methods=(evaluation,))
    with pytest.raises(ValueError, match="belong in a validation"):
        training.changed(methods=(*training.methods, saved))
    with pytest.raises(ValueError, match="only a validation may encode"):
        training.changed(task=training.task.changed(saved_encoding=True))
    with pytest.raises(ws.WardsumError, match="None, not"):
        manifest.changed(methods=(saved.changed(state=pack({})), evaluation))


def test_images_are_scaled_as_the_model_knows_them(ward, tmp_path):
    for name, pixels in {"narrow": "[0, 255]", "wide": "[-1000, 3000]"}.items():
        (schema := tmp_path / "scans.toml").write_text(
            f"version = 1\nimage = [1, 16, 20]\n[pixels]\nrange = {pixels}\n"
            '[columns.label]\nkind = "category"\nlevels = ["0", "1"]\n'
        )
        for seed, site in enumerate(ward.sites):
            images, labels = scans(30, 10 * len(name) + seed)
            np.savez(tmp_path / "scans.npz", images=images.astype(np.int16), labels=labels)
            site.add_dataset(name, tmp_path / "scans.npz", schema=schema)
            site.publish(name)
    ward.approved(dataset="narrow", label="label", holdout=0).run().save(tmp_path / "model")
    result = run(ward, validation(tmp_path / "model", dataset="wide", label="label"))
    assert result.request.manifest.task.pixels.range == (0, 255)
    assert result.metrics.accuracy > 0.9
