"""A saved regression predicts, is exported and is judged like any model."""

import numpy as np
import onnxruntime
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.metrics import r2_score, roc_auc_score

import wardsum as ws
from tests.learning.test_analyses_common import cohort

pytestmark = pytest.mark.slow
TERMS = "age + arm + log(grade) + big"
THEIRS = "age + arm + np.log(grade) + I(marker > 0)"
USUAL = {"name": "test", "dataset": "rows", "encryption": ws.Masks()}


def plain(frame):
    return frame.astype({"grade": float, "days": float}).dropna()


def saved(folder, label, analysis):
    study = ws.Study(**USUAL, label=label, derived={"big": "marker > 0"}, analysis=analysis)
    result = ws.simulate(study, data=cohort(400, missing=0), save=folder, quiet=True).result
    return ws.TrainedModel.load(folder), result.analysis


def assert_exported(model, answers, new, name, folder):
    model.export(folder / "model.onnx")
    feeds = {n: new[n].to_numpy(float) for n in ("age", "marker", "grade")}
    feeds["arm"] = new.arm.to_numpy(object)
    (found,) = onnxruntime.InferenceSession(folder / "model.onnx").run([name], feeds)
    np.testing.assert_allclose(found, answers[name].astype(float), 1e-6)


@pytest.fixture
def new():
    frame = cohort(300, 1, missing=0)
    frame.loc[0, "marker"] = np.nan
    return frame


@pytest.mark.parametrize(
    ("label", "analysis", "theirs", "family", "column"),
    [
        ("died", ws.LogisticRegression, "I(1 * (died == 'yes'))", sm.families.Binomial, "P(yes)"),
        ("days", ws.PoissonRegression, "days", sm.families.Poisson, "prediction"),
    ],
)
def test_a_saved_regression_is_a_model(label, analysis, theirs, family, column, new, tmp_path):
    model, fit = saved(tmp_path, label, analysis(terms=TERMS))
    peer = smf.glm(f"{theirs} ~ {THEIRS}", plain(cohort(400, missing=0)), family=family()).fit()
    expected, answers = peer.predict(plain(new)), model.predict(new.drop(columns=["days", "died"]))
    np.testing.assert_allclose(answers[column][1:].astype(float), expected, 1e-6)
    assert "needs a value" in answers.reason[0] and str(model.predictor) == fit.formula
    assert_exported(model, answers, new, column, tmp_path)

    judging = ws.Study(**USUAL, label=label, analysis=ws.Validation(model=tmp_path))
    run = ws.simulate(judging, data=new, quiet=True)
    assert any(fit.formula in line for line in run.result.request.what_leaves())
    if label == "days":
        assert run.summary["r2"] == pytest.approx(r2_score(new.days[1:], expected), abs=1e-3)
        return
    auc = roc_auc_score(new.died[1:] == "yes", expected)
    assert run.summary["auc"] == pytest.approx(auc, abs=0.01)
    noised = ws.simulate(judging, data=new, epsilon=8, quiet=True).summary["released"]
    assert noised["auc"] == pytest.approx(auc, abs=0.15)


def test_a_cox_model_predicts_the_risk_by_its_horizon_without_a_time(new, tmp_path):
    model, found = saved(tmp_path, "died", ws.Survival(time="days", terms=TERMS, horizon=20))
    answers = model.predict(new.drop(columns=["days", "died"]))
    assert answers.risk.mean() == pytest.approx(1 - found.curves[0].at(20)[0], abs=0.03)
    assert_exported(model, answers, new, "risk", tmp_path)
