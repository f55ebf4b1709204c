"""What 0.1.0 stored says what it said then. Later versions may add to it."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import wardsum as ws
from tests.upgrade import observe
from wardsum.web.logins import Logins

ANALYSES = ["table-one", "noised-table", "regression", "survival", "curves"]
NOISED = ["dp-sgd", "update-noise", "noised-folds", "changing", "laplace"]
MODELS = [
    *("logistic", "own-code", "three-classes", "rdbn", "median", "imputed", "fedadam", "folds"),
    *("no-holdout", "site-figures", "kept-out", "dp-sgd", "update-noise", "cnn", "vae-forest"),
    *("forest", "noised-folds", "changing", "laplace", "balanced"),
]


def assert_kept(then, now, tolerance=1e-9, path=""):
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), path
        for key, value in then.items():
            assert_kept(value, now[key], tolerance, f"{path}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), path
        for number, pair in enumerate(zip(then, now, strict=True)):
            assert_kept(*pair, tolerance, f"{path}/{number}")
    elif isinstance(then, float):
        assert now == pytest.approx(then, abs=tolerance, rel=tolerance), path
    else:
        assert now == then, path


def test_every_finished_study_is_covered(old):
    assert {*old.said["summaries"]} == {*MODELS, *ANALYSES, "unheard", "unannounced"}


@pytest.mark.parametrize("name", [*MODELS, "simulated"])
def test_a_saved_model_predicts_the_same(old, name, tmp_path):
    then = old.said["predictions"][name]
    assert_kept(then, observe.saved_predictions(old.folder, name), 1e-5)
    ws.TrainedModel.load(old.folder / "models" / name).save(tmp_path)
    new = observe.new_patients(old.folder, name)
    assert_kept(then, observe.predictions(ws.TrainedModel.load(tmp_path), new), 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_researcher_and_the_site_keep_their_model(old, name):
    study, new = old.ids[name], observe.new_patients(old.folder, name)
    for model in (old.researcher.result(study).model, old.site.model(study)):
        assert_kept(old.said["predictions"][name], observe.predictions(model, new), 1e-5)


@pytest.mark.parametrize("name", MODELS + ANALYSES)
def test_a_finished_study_keeps_its_figures(old, name):
    result = old.researcher.result(old.ids[name])
    assert_kept(old.said["summaries"][name], result.summary())
    assert_kept(old.said["histories"][name], observe.history(result))
    assert_kept(old.said["own_figures"][name], observe.own_figures(old.site, old.ids[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["three-classes", "folds", "site-figures", *NOISED, *ANALYSES])
def test_a_report_keeps_its_tables(old, name, tmp_path):
    rows = observe.report_rows(old.researcher, old.ids[name], tmp_path)
    rows = [[row[0].removeprefix("at the end, by "), *row[1:]] for row in rows]
    assert old.said["reports"][name]
    for then in old.said["reports"][name]:
        assert any(row[0] == then[0] and {*then} <= {*row} for row in rows), (then, rows)


def test_decisions_and_charges_are_whole(old):
    for site in old.sites:
        assert observe.decisions(site) == old.said["decisions"][site.home.name]
        assert observe.charges(site) == old.said["charges"][site.home.name]


def test_the_owner_can_still_read_every_request(old):
    for name, code in old.said["code"].items():
        review = old.site.review(old.ids[name])
        assert review.code == code
        assert f"{name} ({old.ids[name]})" in review.text()


def test_an_open_study_can_be_neither_approved_nor_run(old):
    with pytest.raises(ws.WardsumError, match=r"submitted with Wardsum 0\.1"):
        old.site.approve(old.ids["pending"])
    with pytest.raises(ws.WardsumError, match=r"(?s)submitted with Wardsum 0\.1.*resubmit"):
        old.researcher.run(old.ids["midway"])


def test_a_finished_study_is_not_credited_with_later_safeguards(old):
    text = old.site.review(old.ids["regression"]).text()
    assert "the researcher read every total" in text
    assert not any(words in text for words in ("only the sites can open", "checks every total"))


def test_a_saved_model_that_lacks_its_scaling_is_refused(old, tmp_path):
    shutil.copytree(old.folder / "models" / "logistic", tmp_path, dirs_exist_ok=True)
    encoding = load_file(tmp_path / "encoding.safetensors")
    del encoding["centre"]
    save_file(encoding, tmp_path / "encoding.safetensors")
    with pytest.raises(ws.WardsumError, match="centre"):
        ws.TrainedModel.load(tmp_path)


def test_the_audit_log_is_whole_and_exports_the_same(old, tmp_path):
    then = old.said["audit"]
    assert old.site.audit.verify() >= len(then)
    assert observe.audit_entries(old.site)[: len(then)] == then
    old.site.audit.export(tmp_path / "audit.jsonl")
    key, *exported = (old.folder / "audit.jsonl").read_text().splitlines()
    key_now, *now = (tmp_path / "audit.jsonl").read_text().splitlines()
    assert json.loads(key_now)["public_key"] == json.loads(key)["public_key"]
    assert now[: len(exported)] == exported


def test_policies_opt_outs_and_logins_are_whole(old):
    assert_kept(old.said["policies"], observe.policies(old.site))
    assert len(old.site.datasets.table("clinic")) == 120 - 7
    for party in ("hospital-01", "researcher"):
        assert Logins(old.folder / party).check("Privacy Officer", observe.PASSWORD)


@pytest.mark.slow
def test_a_backup_restores(old, tmp_path, wardsum):
    restored = wardsum("site", "restore", old.folder / "site.backup", home=tmp_path / "site")
    site, then = ws.Site(tmp_path / "site"), old.said["decisions"]["hospital-01"]
    were_open = {study for study in then if then[study]["state"] in ("pending", "accepted")}
    assert {*restored["ended"]} == were_open
    now = observe.decisions(site)
    assert all(now[study] == then[study] for study in then.keys() - were_open)
    assert observe.charges(site) == old.said["charges"]["hospital-01"]
    assert site.audit.verify() > len(old.said["audit"])
    assert len(site.datasets.table("clinic")) == 120 - 7
    assert_kept(
        old.said["predictions"]["median"],
        observe.predictions(site.model(old.ids["median"]), old.folder / "new.csv"),
        1e-5,
    )


@pytest.mark.slow
def test_the_command_predicts_the_same(old, wardsum):
    answer = wardsum("predict", old.folder / "models" / "imputed", old.folder / "new.csv")
    assert_kept(old.said["predictions"]["imputed"], answer["predictions"], 1e-5)
