"""Run by test_extension.py, against a copy of Wardsum that has the two examples."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from wardsum.learning.methods.share import Share

import wardsum as ws
from tests.console.visitor import Visitor, add_login
from tests.ward import SCHEMA, patients
from wardsum.datasite.agent.opening import final_model
from wardsum.datasite.console import console
from wardsum.researcher.reporting.report import render
from wardsum.web.server import Listening, served

VISITS = '[columns.seen]\nkind = "integer"\nbounds = [0, 60]\nunit = "visits"\n'


@pytest.fixture
def officer(ward):
    add_login(ward.site.home, "officer")
    ward.site.sandbox = lambda: nullcontext(ward.sandbox)
    with (
        served(console(ward.site), ward.site.party, Listening("127.0.0.1:0")) as address,
        Visitor(address) as visitor,
    ):
        visitor.log_in("officer")
        yield visitor


def test_the_method(ward, officer):
    study = ward.approved(model=None, rounds=None, analysis=Share(column="age", above=65))
    words = "The share of patients whose age is above 65. It comes from sums that only the sites"
    assert words in ward.site.review(study.id).text()
    assert words in officer.get(f"/requests/{study.id}").text
    result = study.run()
    share = (pd.concat([patients(60, seed) for seed in range(3)]).age > 65).mean()
    assert result.analysis.percent == round(100 * share)
    report = render(result)
    assert f"{share:.0%}" in report and "Each patient counted once" in report
    assert '<progress value="4" max="4"' in officer.get(f"/studies/{study.id}").text


def test_the_outcome(ward, officer, tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA + VISITS)
    for seed, site in enumerate(ward.sites):
        rows = patients(100, 10 + seed)
        rows["seen"] = np.random.default_rng(seed).poisson(np.exp(1 + 0.7 * rows.marker))
        rows.to_csv(source := tmp_path / "rows.csv", index=False)
        site.add_dataset("visits", source, schema=tmp_path / "schema.toml", patient_id="mrn")
        site.publish("visits")
    study = ward.approved(
        dataset="visits", label="seen", features=["marker"], scale=True, rounds=20, evaluations=1
    )
    assert "Outcome: how many visits, from seen." in officer.get(f"/requests/{study.id}").text
    gate = study.ready("evaluate").gate()
    gate.release(study.call())
    ward.site.journal(study.id).keep_figures(gate.measurer.runs.own_metrics())
    result = study.run()
    assert result.summary()["miss"] == result.metrics.miss < 2
    assert "Mean miss in visits" in render(result)
    assert "Mean miss in visits" in officer.get(f"/studies/{study.id}").text

    final_model(ward.site, study.request, study.loop.checkpoint.closing()).save(tmp_path / "model")
    (tmp_path / "new.csv").write_text("marker\n-1\n1\n")
    few, many = ws.TrainedModel.load(tmp_path / "model").predict(tmp_path / "new.csv")["visits"]
    assert 0 < 2 * few < many
