"""A setting either changes what the sites are asked to do, or the study is refused for it."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import wardsum as ws
from wardsum.data.schema import Column, Schema
from wardsum.protocol.identity import Identity
from wardsum.researcher.planning.plan import plan
from wardsum.simulator.cohort import site_names
from wardsum.simulator.site import open_policy
from wardsum.study.messages import Offer

SITES = site_names(4)
RESEARCHER = Identity.generate("group@university.example", "Group", "researcher")
CARDS = {site: Identity.generate(site, "Site", "site").card for site in SITES}
COLUMNS = (
    Column(name="age", kind="number", bounds=(0, 100)),
    Column(name="sex", kind="category", levels=("F", "M")),
    Column(name="ill", kind="category", levels=("no", "yes")),
)


def train(model, data, round):
    ws.fit(model, data, round, epochs=2)


def loss(outputs, y):
    return 2 * torch.nn.functional.cross_entropy(outputs, y)


def planned(study):
    image = (1, 8, 8) if study.dataset == "scans" else None
    offer = Offer(
        name=study.dataset,
        summary="",
        version=1,
        patients=200,
        rows=200,
        unit="patient",
        columns=Schema(columns=COLUMNS, image=image),
        policy=open_policy(),
    )
    manifest = plan(study, dict.fromkeys(study.sites or SITES, offer), RESEARCHER, CARDS).manifest
    asked = manifest.model_dump(include={*type(manifest).model_fields} - CHANGE_EACH_TIME)
    return asked, manifest.expires.date(), manifest.carriage.kind


CHANGE_EACH_TIME = {"expires", "nonce", "researcher_key", "carriage"}
USUAL = {"name": "a", "dataset": "clinic", "label": "ill", "encryption": ws.Masks()}
KINDS = {
    "table": {"model": ws.models.Logistic},
    "images": {"model": ws.models.PooledLogistic, "dataset": "scans"},
    "forest": {"model": ws.models.VAEForest, "dataset": "scans"},
    "no holdout": {"model": ws.models.Logistic, "holdout": 0},
    "analysis": {"analysis": ws.TableOne()},
    "dp-sgd": {"model": ws.models.Autoencoder, "privacy": ws.DPSGD(epsilon=1), "rounds": 2},
}
ANOTHER = {
    "name": "b",
    "purpose": "To see.",
    "ethics_ref": "7",
    "dataset": "other",
    "label": "sex",
    "features": ["age"],
    "where": "age > 18",
    "derived": {"decades": "age / 10"},
    "sites": SITES[:3],
    "min_sites": 3,
    "sites_per_round": 3,
    "patience": 5,
    "analysis": ws.LogisticRegression(),
    "model": ws.models.MLP,
    "train": train,
    "loss": loss,
    "rounds": 3,
    "pretraining_rounds": 2,
    "strategy": ws.FedProx(),
    "class_weights": [1, 3],
    "scale": False,
    "impute": "median",
    "labelled": 0.5,
    "starting_weights": "weights.safetensors",
    "seed": 1,
    "holdout": 0.3,
    "folds": 3,
    "evaluations": 2,
    "site_figures": True,
    "kept_out": SITES[0],
    "threshold": 0.2,
    "subgroups": ["sex"],
    "importance": True,
    "early_stopping": 2,
    "encryption": ws.Shares(),
    "privacy": ws.UpdateNoise(epsilon=2, shard_seconds=1),
    "days": 3,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_field_changes_the_plan_or_is_refused(kind, tmp_path, monkeypatch):
    assert ANOTHER.keys() == ws.Study.model_fields.keys(), "give each new field another value"
    monkeypatch.chdir(tmp_path)
    save_file({"unknown": np.zeros(1)}, ANOTHER["starting_weights"])
    settings = USUAL | KINDS[kind]
    before, accepted = planned(ws.Study(**settings)), []
    assert planned(ws.Study(**settings)) == before
    for field, value in ANOTHER.items():
        try:
            after = planned(ws.Study(**settings | {field: value}))
        except ws.WardsumError:
            continue
        assert after != before, field
        accepted.append(field)
    assert {"name", "where", "seed", "days"} <= {*accepted}


LOGISTIC, TABLE_ONE = KINDS["table"], KINDS["analysis"]
NOISED = LOGISTIC | {"privacy": ws.DPSGD(epsilon=1), "rounds": 2}
TRAINING = ["model", "train", "rounds", "impute", "scale", "folds", "holdout", "class_weights"]


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        *((TABLE_ONE | {name: ANOTHER[name]}, name) for name in [*TRAINING, "site_figures"]),
        (TABLE_ONE | {"impute": "mean"}, "impute"),
        (TABLE_ONE | {"privacy": ws.DPSGD(epsilon=1, clip=2)}, "privacy.clip"),
        (TABLE_ONE | {"privacy": ws.DPSGD(epsilon=1, loss=loss)}, "privacy.loss"),
        (TABLE_ONE | {"privacy": ws.UpdateNoise(epsilon=1, shards=2)}, "privacy.shards"),
        (KINDS["images"] | {"scale": True}, "scale"),
        (KINDS["forest"] | {"train": train}, "train"),
        (KINDS["forest"] | {"class_weights": [1, 2]}, "class_weights"),
        (KINDS["forest"] | {"rounds": 3, "pretraining_rounds": 2}, "pretraining_rounds"),
        (LOGISTIC | {"pretraining_rounds": 2}, "pretraining_rounds"),
        (LOGISTIC | {"holdout": 0.2, "folds": 3}, "holdout"),
        (LOGISTIC | {"holdout": 0.3, "kept_out": SITES[0]}, "holdout"),
        (LOGISTIC | {"rounds": 3, "evaluations": 4}, "evaluations"),
        (LOGISTIC | {"patience": 5}, "patience"),
        (NOISED | {"strategy": ws.FedProx()}, "strategy"),
        (NOISED | {"loss": loss, "class_weights": [1, 2]}, "class_weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_refusal_names_the_setting_and_the_reason(settings, ignored):
    with pytest.raises(ws.WardsumError, match=rf"- {ignored} would be ignored: \w"):
        planned(ws.Study(**USUAL | settings))


def test_an_analysis_takes_the_place_of_a_model_and_its_settings():
    privacy = ws.DPSGD(epsilon=1, delta=1e-6, clip=2, loss=loss)
    trained = ws.Study(**USUAL | NOISED | {"privacy": privacy, "folds": 3, "where": "age > 18"})
    plain = {"where": "age > 18", "privacy": ws.DPSGD(epsilon=1, delta=1e-6)}
    table_one = ws.Study(**USUAL | TABLE_ONE | plain)
    assert planned(trained.changed(analysis=ws.TableOne())) == planned(table_one)
    assert planned(trained.described().changed(name="a")) == planned(table_one)
    with pytest.raises(ws.WardsumError, match="folds would be ignored"):
        planned(trained.changed(analysis=ws.TableOne(), folds=3))


def test_folds_take_the_place_of_a_holdout():
    study = ws.Study(**USUAL | LOGISTIC, holdout=0.3).changed(folds=3)
    assert planned(study)[0]["split"]["count"] == 3
