"""Each paper's study, as `researcher/` has it, for a round or two on invented patients."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

import wardsum as ws
from tests.ward import patients
from wardsum.bundled import bundled
from wardsum.study.definition import load_study

pytestmark = pytest.mark.slow


def paper(number):
    return load_study(bundled(f"researcher/paper_{number}.py"))


@pytest.fixture
def table(tmp_path):
    patients(600, 0).to_csv(tmp_path / "rows.csv", index=False)
    return {"data": tmp_path / "rows.csv", "label": "ill", "patient_id": "mrn", "quiet": True}


@pytest.fixture
def scans(tmp_path):
    """The ill have a bright square."""
    labels = np.arange(150) % 2
    images = np.random.default_rng(0).integers(0, 60, (150, 28, 28))
    images[:, 7:21, 7:21] += 190 * labels[:, None, None]
    np.savez(tmp_path / "scans.npz", images=images.astype(np.uint8), labels=labels)
    return {"data": tmp_path / "scans.npz", "quiet": True}


def test_paper_1_trains_its_belief_network_under_paillier(table):
    summary = ws.simulate(paper(1), rounds=2, **table).summary
    assert summary["encryption"] == "paillier"
    assert summary["parameters"] > 250_000
    assert summary["auc"] > 0.8


def test_paper_2_shares_its_noise_and_its_sums(table):
    study = paper(2)
    simulation = ws.simulate(study, rounds=2, **table)
    assert simulation.summary["encryption"] == "shares"
    assert 0.9 < simulation.summary["epsilon"] <= 1
    assert simulation.summary["delta"] == study.privacy.delta
    assert simulation.summary["rounds"] == 2


def test_paper_3_trains_only_the_classifier_under_ckks(scans, tmp_path, monkeypatch):
    # The study downloads nothing if it finds weights, so it is left random ones.
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    network = ws.models.EfficientNetB0((1, 28, 28), 2).state_dict()
    backbone = {name: tensor for name, tensor in network.items() if name.startswith("backbone")}
    (cache := tmp_path / ".cache" / "wardsum").mkdir(parents=True)
    save_file(backbone, cache / "efficientnet-b0.safetensors")

    simulation = ws.simulate(paper(3).changed(evaluations=1), rounds=1, **scans)
    assert (simulation.summary["encryption"], simulation.summary["parameters"]) == ("ckks", 2562)
    trained = simulation.result.model.weights
    assert all(np.array_equal(trained[name], tensor) for name, tensor in backbone.items())


def test_paper_4_grows_a_forest_on_its_vaes_features(scans):
    summary = ws.simulate(paper(4).changed(pretraining_rounds=1), **scans).summary
    assert summary["encryption"] == "masks"
    assert summary["accuracy"] > 0.9


def test_paper_5_adds_laplace_noise_at_each_hospitals_own_epsilon(scans):
    study = paper(5)
    few_shards = study.privacy.model_copy(update={"shards": 2})
    summary = ws.simulate(study.changed(privacy=few_shards), sites=10, **scans).summary
    assert summary["epsilon"] == pytest.approx(max(study.privacy.epsilon.values()), rel=0.01)
    assert (summary["delta"], summary["parameters"]) == (0, 130)


def test_the_stronger_studies_keep_their_papers_protection():
    for number, stronger in {2: "2_trees", 5: "5_probe"}.items():
        own, other = paper(number), paper(stronger)
        assert (own.encryption, own.privacy.epsilon) == (other.encryption, other.privacy.epsilon)
        assert (own.dataset, own.label) == (other.dataset, other.label)
