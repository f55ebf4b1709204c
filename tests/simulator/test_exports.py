import json
import math
from contextlib import nullcontext

import pandas as pd
import pytest
from typer.testing import CliRunner

import wardsum as ws
from tests.ward import Ward
from wardsum.bundled import bundled
from wardsum.cli.main import app
from wardsum.errors import WardsumError

GIBLEED = bundled("domains/datasets/gibleed.cohort.toml")


@pytest.fixture(autouse=True)
def one_sandbox(site_sandbox, monkeypatch):
    monkeypatch.setattr("wardsum.simulator.simulate.own_sandbox", lambda: nullcontext(site_sandbox))


@pytest.mark.slow
def test_gibleed_over_three_sites_gives_the_pooled_hazard_ratio(public_data):
    study = ws.Study(
        name="nsaids",
        dataset="nsaids",
        label="bleed",
        features=["drug"],
        analysis=ws.Survival(time="days", by="drug"),
    )
    run = ws.simulate(study, data=public_data / "omop-gibleed", cohort=GIBLEED, sites=3, quiet=True)
    analysis = run.result.analysis
    assert run.summary["sites"] == 3
    assert [curve.at_risk[0] for curve in analysis.curves] == [2694, 850, 1844]
    (drug,) = analysis.cox.estimates
    found = [math.exp(drug.coefficient + z * drug.se) for z in (0, -1.96, 1.96)]
    assert found == pytest.approx([1.347, 1.098, 1.652], abs=0.002)


@pytest.fixture
def flu(tmp_path):
    """Only the ill come back, after their diagnosis: their visits must not give them away."""
    people = pd.DataFrame({"patient": range(200), "start": "2020-01-01"})
    ill = people[::2].assign(start="2021-01-01", code="flu", description="Flu")
    ill.to_csv(tmp_path / "conditions.csv")
    pd.concat([people, ill.assign(start="2021-02-01")]).to_csv(tmp_path / "encounters.csv")
    born = [f"{1940 + number // 4}-01-01" for number in range(200)]
    people.assign(id=range(200), gender="F", race="x", birthdate=born, deathdate="").to_csv(
        tmp_path / "patients.csv"
    )
    return tmp_path


def test_a_condition_that_precedes_the_features_is_no_label_for_a_model(flu, tmp_path_factory):
    ward = Ward(tmp_path_factory.mktemp("ward"), None)
    schema = flu / "shared.toml"
    schema.write_text(
        'version = 1\n[columns.encounters]\nkind = "integer"\nbounds = [0, 9]\n'
        '[columns.condition_flu]\nkind = "category"\nlevels = ["no", "yes"]\n'
    )
    for site in ward.sites:
        site.add_dataset("late", flu, schema=schema)
        site.add_dataset("early", flu, schema=schema, outcome="condition_flu")
        site.publish("late")
        site.publish("early")
    derived = {"label": "ill", "derived": {"ill": "condition_flu == 'yes'"}}
    for label in ({"label": "condition_flu"}, derived):
        with pytest.raises(WardsumError, match="after the onset of 'condition_flu'"):
            ward.plan(dataset="late", **label)
    ward.plan(dataset="late", label="condition_flu", analysis=ws.TableOne())
    manifest = ward.plan(dataset="early", label="condition_flu").manifest
    assert ward.site.inbox.entry(ward.file(manifest).id).state == "pending"
    assert "onset" in ward.site.inbox.entry(ward.file(manifest.changed(dataset="late")).id).reason


@pytest.mark.slow
def test_a_simulation_ends_the_features_before_a_condition_that_is_its_label(flu):
    run = ws.simulate(data=flu, label="condition_flu == 'yes'", model="logistic", quiet=True)
    assert run.summary["auc"] < 0.7


def test_a_site_keeps_its_cohort_for_updates_until_it_is_given_another(public_data, tmp_path):
    site = ws.Site.create(tmp_path / "site", name="North", email="owner@north.example")

    def columns(command, *options):
        source = public_data / "omop-gibleed"
        words = ["site", command, "nsaids", source, "--home", tmp_path / "site", "--json", *options]
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return [column["name"] for column in json.loads(result.stdout)["columns"]["columns"]]

    first = columns("add-dataset", "--recipe", "omop", "--cohort", GIBLEED)
    assert first[-2:] == ["days", "bleed"]
    assert columns("update-dataset") == first
    (tmp_path / "other.toml").write_text(GIBLEED.read_text().replace('"days"', '"until"'))
    assert "until" in columns("update-dataset", "--cohort", tmp_path / "other.toml", "--yes")
    assert site.datasets.get("nsaids").version == 3


def test_a_site_ends_the_features_before_a_condition_or_says_why_not(public_data, tmp_path):
    site = ws.Site.create(tmp_path / "site", name="North", email="owner@north.example")
    export, sinusitis = public_data / "synthea/csv", "condition_444814009"
    columns = site.add_dataset("ill", export, outcome=sinusitis).columns.columns
    assert [column.name for column in columns if column.outcome] == [sinusitis, "died"]
    with pytest.raises(WardsumError, match="cannot end before 'encounters'"):
        site.add_dataset("other", export, outcome="encounters")
