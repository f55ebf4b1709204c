"""The simulator beside hospitals that register the same files, each in a process of its own."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import wardsum as ws
from tests.ward import patients
from wardsum.demo.consortium import Consortium
from wardsum.learning.rows import Rows
from wardsum.simulator.population import Population

USUAL = {"name": "same", "dataset": "clinic", "encryption": ws.Masks()}


@pytest.fixture(autouse=True)
def one_sandbox(site_sandbox, monkeypatch):
    monkeypatch.setattr("wardsum.simulator.simulate.own_sandbox", lambda: nullcontext(site_sandbox))


@pytest.fixture
def files(tmp_path):
    """The sites differ in their bounds, and the first has a rare ward and a rare stage."""
    for site in range(3):
        rows = patients(150, site)
        rows["age"] += 20 * site
        rows["stage"] = np.array(["I", "II", "III"])[np.digitize(rows["marker"], [-0.4, 0.4])]
        rows["code"] = np.where(rows["ill"] == "yes", 4, 2)
        if site == 0:
            for name, rare, common in [("ward", "west", "east"), ("stage", "III", "II")]:
                rows.loc[rows.index[rows[name] == rare][4:], name] = common
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
    return [tmp_path / f"{site}.csv" for site in range(3)]


def plan_of(result):
    fresh = {"nonce", "expires", "researcher", "researcher_key", "cohort"}
    sizes = [(m.email, m.patients, m.rows) for m in result.manifest.cohort]
    manifest = result.manifest.model_dump(exclude=fresh)
    del manifest["rules"]["min_sites"]  # The simulator takes any number of sites.
    return manifest, sizes


@pytest.mark.slow
def test_real_sites_get_the_same_plan_and_numbers(files, tmp_path, monkeypatch):
    features = ["age", "marker", "ward"]
    model = ws.Study(**USUAL, label="stage", features=features, model=ws.models.MLP, rounds=2)
    regression = model.changed(label="code == 4", analysis=ws.LogisticRegression())
    with Consortium(tmp_path / "real", 3) as real:
        real.start("site", *(site.home for site in real.sites))
        for site, file in zip(real.sites, files, strict=True):
            site.add_dataset("clinic", file, patient_id="mrn")
            site.publish("clinic")
        results = []
        for study in (model, regression):
            real.approve(asked := real.submit(study))
            results.append(real.researcher.run(asked))
        task = results[0].manifest.task
        points = [
            Rows.of(task, site.datasets.table("clinic"), site.records.key("patients")).split_points
            for site in real.sites
        ]
    same_splits = lambda rows, *_: replace(rows, split_points=np.concatenate(points))  # noqa: E731
    monkeypatch.setattr(Population, "drawn", same_splits)
    trained, fitted = (
        ws.simulate(study, data=files, patient_id="mrn", quiet=True).result
        for study in (model, regression)
    )
    assert [plan_of(trained), plan_of(fitted)] == [plan_of(result) for result in results]
    for name, tensor in results[0].model.state.items():
        if name.startswith(("model/", "scaling/")):
            np.testing.assert_allclose(trained.model.state[name], tensor, atol=1e-6, err_msg=name)
    assert trained.history[-1].figures == results[0].history[-1].figures
    ours, theirs = (
        np.array([(e.coefficient, e.se) for e in result.analysis.estimates], float)
        for result in (fitted, results[1])
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-9)
    assert fitted.analysis.tables() == results[1].analysis.tables()
    assert fitted.notes == results[1].notes


def simulated(data, label, **options):
    options = {"rounds": 1, "encryption": "masks", "holdout": 0.5, "quiet": True} | options
    return ws.simulate(data=data, label=label, **options).result


@pytest.mark.slow
def test_a_class_that_is_rare_at_one_site_adds_no_other(files):
    result = simulated(files, "stage", folds=2, holdout=None)
    assert result.manifest.task.classes == ("I", "II", "III")
    stages = pd.concat(map(pd.read_csv, files))["stage"].value_counts().sort_index()
    assert np.sum(result.metrics.confusion, axis=1).tolist() == stages.tolist()


def test_codes_with_a_gap_add_no_class(files):
    result = simulated(files, "code")
    assert result.manifest.task.classes == ("2", "4")
    assert set(result.model.predict(files[1])["class"]) == {"2", "4"}


def test_a_study_cannot_make_a_site_publish_more_than_its_owner_keeps(files):
    rows = pd.concat([pd.read_csv(file).assign(centre=n) for n, file in enumerate(files)])
    rows.loc[rows["mrn"].isin(["P0-1", "P1-1"]), "ward"] = "isolation"
    study = ws.Study(**USUAL, label="ill", features=["ward"], model=ws.models.Logistic)
    for keep, expected in [([], "other"), (["ward"], "isolation")]:
        result = simulated(rows, None, study=study, site_column="centre", keep=keep)
        assert {*result.manifest.task.features[0].levels} == {"east", "north", "west", expected}


def test_the_sites_that_a_study_names_are_simulated(files):
    sites = ["a@north.example", "b@south.example"]
    study = ws.Study(**USUAL, label="ill", model=ws.models.Logistic, sites=sites)
    assert list(simulated(files[1], None, study=study).manifest.members) == sites
    with pytest.raises(ws.WardsumError, match="names 2 sites, and the data has 3"):
        simulated(files, None, study=study)


ANALYSIS = {"study": ws.Study(**USUAL, label="ill", analysis=ws.TableOne())}


@pytest.mark.parametrize(
    ("options", "ignored"),
    [
        ({"folds": 2, "holdout": 0.3}, "holdout"),
        ({"site_column": "ward", "sites": 2}, "--sites"),
        ({"site_column": "ward", "split": "skewed"}, "--split"),
        ({"patient_id": "mrn", "independent_rows": True}, "--patient-id"),
        ({"holdout": 0, "baselines": True}, "--baselines"),
        ({"data": "breast-cancer", "keep": ["diagnosis"]}, "--keep"),
        (ANALYSIS | {"model": "mlp"}, "model"),
        (ANALYSIS | {"rounds": 3}, "rounds"),
        (ANALYSIS | {"baselines": True}, "--baselines"),
        (ANALYSIS | {"audit": True}, "--audit"),
        (ANALYSIS | {"plot": "curve.svg"}, "--plot"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(files, options, ignored):
    with pytest.raises(ws.WardsumError, match=f"{ignored} would be ignored"):
        ws.simulate(**{"data": files[1], "label": "ill", "quiet": True} | options)
