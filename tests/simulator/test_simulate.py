from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from PIL import Image

import wardsum as ws
from tests.ward import patients, study
from wardsum.errors import WardsumError
from wardsum.learning.task import resolve_task
from wardsum.researcher.reporting.report import render
from wardsum.simulator.population import Population, load

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_sandbox(site_sandbox, monkeypatch):
    monkeypatch.setattr("wardsum.simulator.simulate.own_sandbox", lambda: nullcontext(site_sandbox))


@pytest.fixture
def clinic(tmp_path):
    patients(300, 0).to_csv(tmp_path / "clinic.csv", index=False)
    return tmp_path / "clinic.csv"


def simulate(study=None, **options):
    return ws.simulate(study, **{"quiet": True, **options})


def test_a_seed_fixes_the_result_and_every_carrier_gives_it(clinic):
    models = [
        simulate(
            data=clinic, label="ill", model="mlp", rounds=2, encryption=name, seed=seed
        ).result.model
        for name, seed in [("paillier", 1), ("masks", 1), ("ckks", 1), ("shares", 1), ("masks", 2)]
    ]
    assert [(m.weights["1.weight"] == models[0].weights["1.weight"]).all() for m in models] == [
        1,
        1,
        1,
        1,
        0,
    ]


def test_data_without_masks_is_told_what_it_lacks(clinic, tmp_path):
    for shade, name in enumerate(["benign", "malignant"] * 6):
        (tmp_path / "pictures" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(tmp_path / "pictures" / name / f"{shade}.png")
    with pytest.raises(WardsumError, match="Give --label"):
        simulate(data=tmp_path / "pictures")
    with pytest.raises(WardsumError, match="it has no masks"):
        simulate(study(label=ws.Segmentation(), model=ws.models.UNet), data=clinic)


def test_a_dataframe_with_a_repeating_id_needs_a_choice(clinic):
    rows = pd.read_csv(clinic).assign(mrn=np.arange(300) // 2)
    with pytest.raises(WardsumError, match="--independent-rows"):
        simulate(data=rows, label="ill")
    run = simulate(data=rows, label="ill", independent_rows=True, rounds=3, encryption="masks")
    assert run.summary["auc"] > 0.8


def test_folds_judge_every_patient_once_and_baselines_compare(clinic, tmp_path):
    run = simulate(
        data=clinic,
        label="ill",
        rounds=3,
        folds=3,
        sites=2,
        baselines=True,
        save=tmp_path / "model",
    )
    assert run.result.metrics.rows == 300
    baselines = run.summary["baselines"]
    assert len(baselines["single_site"]) == 2
    assert run.summary["auc"] == pytest.approx(baselines["pooled"]["auc"], abs=0.03)
    predicted = ws.TrainedModel.load(tmp_path / "model").predict(clinic)
    assert (predicted["class"] == pd.read_csv(clinic)["ill"]).mean() > 0.8


def test_the_papers_network_is_pretrained_layer_by_layer_within_its_upload():
    run = simulate(data="breast-cancer", model="rdbn", rounds=1, encryption="masks")
    assert [step.kind for step in run.result.history if step.part == "sums"][-8:] == [
        "scaling",
        *(f"pretrain-{layer}" for layer in range(1, 6)),
        "train",
        "evaluate",
    ]
    assert run.result.model.weights["visible_bias.4"].any()
    assert run.summary["accuracy"] > 0.9


@pytest.mark.parametrize(
    "settings",
    [
        {"impute": "median"},
        {"impute": "model", "class_weights": "balanced"},
        {"strategy": ws.FedAdam(learning_rate=0.3)},
        {"model": ws.models.Autoencoder, "pretraining_rounds": 1},
        {"privacy": ws.DPSGD(epsilon=8), "class_weights": [1, 2], "impute": "median"},
        {
            "privacy": ws.DPSGD(epsilon=8, noise="local", local_steps=3, sampling_rate=0.5),
            "encryption": None,
        },
        {"privacy": ws.UpdateNoise(epsilon=50, shards=4, clip=0.3)},
        {"sites_per_round": 2},
    ],
    ids=str,
)
def test_each_way_of_training_learns(clinic, settings):
    rows = pd.read_csv(clinic)
    rows.assign(age=rows["age"].where(rows.index % 5 > 0)).to_csv(clinic, index=False)
    run = simulate(study(**{"rounds": 4, "scale": True, **settings}), data=clinic)
    assert run.summary["auc"] > 0.8
    assert "Methods" in render(run.result)


def test_images_train_a_forest_on_latent_features(tmp_path):
    random = np.random.default_rng(0)
    labels = np.arange(240) % 2
    images = random.integers(0, 60, (240, 16, 16), np.uint8)
    images[labels == 1, :8] += 150
    images[labels == 0, 8:] += 150
    np.savez(tmp_path / "scans.npz", images=images, labels=labels)
    wanted = study(model=ws.models.VAEForest, label="label", labelled=0.5, rounds=1)
    run = simulate(wanted, data=tmp_path / "scans.npz")
    assert {step.kind for step in run.result.history} == {
        "screening",
        "pretrain-1",
        "forest",
        "evaluate",
    }
    assert run.summary["accuracy"] > 0.9


def test_a_regression_through_the_gate_is_the_pooled_one(clinic):
    wanted = study(
        analysis=ws.LogisticRegression(), features=["age", "marker"], encryption=ws.Paillier()
    )
    result = simulate(wanted, data=clinic, sites=4, split="skewed").result
    fit, protection = result.analysis, result.request.protection()[0]
    assert "Odds ratio" in str(result) and "but none of the sums" in protection
    rows = pd.read_csv(clinic)
    pooled = sm.Logit(rows["ill"] == "yes", sm.add_constant(rows[["age", "marker"]])).fit(disp=0)
    assert [e.coefficient for e in fit.estimates] == pytest.approx(list(pooled.params), abs=1e-4)
    assert [e.se for e in fit.estimates] == pytest.approx(list(pooled.bse), abs=1e-4)


def test_survival_is_reported_with_its_curves(clinic):
    rows = pd.read_csv(clinic)
    rows.assign(days=(400 * np.exp(-rows["marker"] / 4) * rows["age"] / 90).round()).to_csv(
        clinic, index=False
    )
    wanted = study(analysis=ws.Survival(time="days", by="ward"), features=["marker"])
    result = simulate(wanted, data=clinic).result
    assert sum(curve.at_risk[0] for curve in result.analysis.curves) >= 300
    assert "Kaplan-Meier curves" in render(result)
    noised = simulate(wanted, data=clinic, epsilon=3).result.analysis
    assert noised.curves[0].median == pytest.approx(result.analysis.curves[0].median, rel=0.3)
    assert noised.cox is None and "no Cox model" in noised.notes[0]


def test_an_outcome_of_three_classes_has_every_figure(clinic):
    summary = simulate(data=clinic, label="ward", rounds=1).summary
    assert all(0.1 < summary[name] < 0.7 for name in ("accuracy", "balanced_accuracy", "auc"))


def test_a_failing_function_shows_its_traceback(clinic):
    def train(model, data, round):
        model(data.x).missing_method()

    with pytest.raises(WardsumError, match=r"(?s)missing_method\(\).*AttributeError"):
        simulate(study(train=train), data=clinic)


def test_an_untraceable_model_is_refused_with_its_remedy(clinic):
    def model(inputs, classes):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(inputs), torch.nn.Linear(inputs, classes))

    with pytest.raises(WardsumError, match="GroupNorm"):
        simulate(study(model=model), data=clinic, epsilon=1)


def test_the_audit_catches_a_model_without_noise_and_not_one_with(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(60, 600))).add_prefix("gene")
    rows.assign(ill=random.choice(["no", "yes"], 60)).to_csv(tmp_path / "wide.csv", index=False)
    options = {
        "data": tmp_path / "wide.csv",
        "label": "ill",
        "rounds": 3,
        "audit": True,
        "encryption": "masks",
    }
    assert simulate(**options).summary["audit"]["epsilon_lower_bound"] > 1
    noised = simulate(**options, epsilon=1, plot=tmp_path / "curve.svg").summary
    assert noised["audit"]["epsilon_lower_bound"] < 1
    assert len(noised["curve"]) == 6
    assert "<svg" in (tmp_path / "curve.svg").read_text()


def test_patients_stay_whole_however_sites_are_made(clinic):
    pd.concat([pd.read_csv(clinic)] * 3).to_csv(clinic, index=False)
    tables, _ = load([clinic], patient_id="mrn")
    task = resolve_task({"all": tables[0].schema}, "ill")
    everyone, shares = Population.of(tables).drawn(task, 0), {}
    for split in ("even", "skewed"):
        dealt = everyone.dealt(task, 5, split, 0)
        rows = dealt.table.frame.assign(
            id=dealt.table.patient_ids, site=dealt.sites, lot=dealt.split_points
        )
        assert (rows.groupby("id")[["site", "lot"]].nunique() == 1).all(axis=None)
        shares[split] = (rows["ill"] == "yes").groupby(rows["site"]).mean().std()
    assert shares["even"] < 0.02 < 0.1 < shares["skewed"]
    by_ward = everyone.by_column("Ward")
    assert (len(by_ward.by_site()), "ward" in by_ward.table.schema.names) == (3, False)


def test_the_heart_hospitals_unedited_files(public_data):
    summary = simulate(data="heart", folds=5, rounds=10, encryption="masks").summary
    assert summary["sites"] == 4
    assert summary["accuracy"] >= 0.80


def test_without_noise_a_model_reads_numbers_beyond_their_bounds(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"age": random.uniform(20, 60, 400)})
    rows["cost"] = 3 * rows.age + random.normal(size=400)
    (tmp_path / "narrow.toml").write_text(
        'version = 1\n[columns.age]\nkind = "number"\nbounds = [28, 52]\n'
        '[columns.cost]\nkind = "number"\nbounds = [0, 200]\n'
    )
    run = simulate(data=rows, label="cost", schema=tmp_path / "narrow.toml", encryption="masks")
    new = pd.DataFrame({"age": [20.0, 40.0, 60.0, 200.0]})
    answers = run.result.model.predict(new)
    predicted = answers[answers.attrs["predicted"][0]]
    assert predicted[:3].tolist() == pytest.approx([60, 120, 180], abs=3)
    assert "far outside 28 to 52" in answers.reason[3]
