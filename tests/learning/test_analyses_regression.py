import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from statsmodels.discrete.discrete_model import Logit

from tests.learning.test_analyses_common import cohort, task_of
from tests.methods import NO_RULES, analyse, rows_of
from wardsum.data.public import public_set
from wardsum.data.schema import Column
from wardsum.learning.methods.statistics.curves import time_grid
from wardsum.learning.methods.statistics.logistic import LogisticRegression
from wardsum.learning.methods.statistics.survival import Survival
from wardsum.learning.task import resolve_task

COVARIATES = ["age", "marker", "arm", "grade"]
pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas:Warning:lifelines")


def sites(task, change=lambda frame: frame):
    return [rows_of(task, change(cohort(rows, rows))) for rows in (200, 120, 0, 2)]


def public(name, features=None):
    tables = public_set(name).load()
    task = resolve_task({"site": tables[0].schema}, public_set(name).label, features)
    return task, [rows_of(task, table.frame) for table in tables]


def pooled(task, samples):
    names = [column.name for column in task.features]
    frames = [s.frame[names].assign(event=s.y, site=i) for i, s in enumerate(samples)]
    frame = pd.concat(frames, ignore_index=True).dropna()
    for column in task.features:
        if column.bounds:
            frame[column.name] = frame[column.name].astype(float).clip(*column.bounds)
    return pd.get_dummies(frame, prefix_sep="=", dtype=float).assign(Intercept=1.0)


def assert_matches(fit, **expected):
    assert fit.problem is None
    for field, values in expected.items():
        found = [getattr(estimate, field) for estimate in fit.estimates]
        np.testing.assert_allclose(found, values, rtol=1e-5, atol=1e-7, err_msg=field)


def logistic_as_statsmodels(task, samples):
    fit, frame = analyse(LogisticRegression(), task, samples), pooled(task, samples)
    peer = Logit(frame.event, frame[[e.term for e in fit.estimates]]).fit(disp=False, tol=1e-10)
    low, high = np.exp(peer.conf_int()).T.to_numpy()
    assert_matches(fit, coefficient=peer.params, se=peer.bse, p=peer.pvalues, low=low, high=high)
    assert (fit.rows, fit.dropped) == (len(frame), sum(len(s.y) for s in samples) - len(frame))
    return fit


def cox_as_lifelines(task, samples, time):
    fit, frame = analyse(Survival(time=time), task, samples).cox, pooled(task, samples)
    frame = frame[[*(e.term for e in fit.estimates), time, "event", "site"]]
    options = {"precision": 1e-12, "r_precision": 1e-15}
    peer = CoxPHFitter().fit(frame, time, "event", strata="site", fit_options=options).summary
    assert_matches(fit, coefficient=peer.coef, se=peer["se(coef)"], ratio=peer["exp(coef)"])
    return fit


def test_logistic_regression_matches_statsmodels():
    task = task_of(COVARIATES)
    fit = logistic_as_statsmodels(task, sites(task))
    terms = "Intercept", "age", "marker", "arm=b", "arm=c", "grade"
    assert tuple(e.term for e in fit.estimates) == terms
    assert [row[0] for row in fit.tables()[0][2]][1:4] == [
        "age (years)",
        "marker",
        "arm=b vs a",
    ]


@pytest.mark.parametrize(("features", "terms"), [(None, 19), (["age", "sex", "cp", "thalach"], 7)])
def test_heart_matches_statsmodels(public_data, features, terms):
    assert len(logistic_as_statsmodels(*public("heart", features)).estimates) == terms


def test_cox_matches_lifelines_with_many_ties():
    task = task_of([*COVARIATES, "days"])
    assert len(cox_as_lifelines(task, sites(task), "days").estimates) == 5


def test_tcga_brca_matches_lifelines(public_data):
    task, samples = public("tcga-brca")
    assert len(samples) == 6
    # One patient, who survived, has none of the four races: with all features there is no maximum.
    assert "separated by 'race_asian'" in analyse(Survival(time="T"), task, samples).cox.problem
    separating = "race_not reported", "synchronous_malignancy_Not Reported"
    features = [column.name for column in task.features if column.name not in separating]
    assert len(cox_as_lifelines(*public("tcga-brca", features), "T").estimates) == 30


def test_bounds_far_wider_than_the_values_lose_nothing():
    task = task_of(["dose", "days"], extra=(Column(name="dose", kind="number", bounds=(0, 1e6)),))
    samples = sites(task, lambda frame: frame.assign(dose=frame.age))
    assert len(logistic_as_statsmodels(task, samples).estimates) == 3
    assert len(cox_as_lifelines(task, samples, "days").estimates) == 1


def test_an_unused_reference_and_a_collinear_column_are_left_out_with_a_note():
    twin = Column(name="twin", kind="number", bounds=(-500, 500))
    task = task_of(["age", "arm", "twin", "days"], extra=(twin,))

    def change(frame):
        arm = frame.arm.cat.set_categories(["c", "b"])  # no "a", and in another order
        return frame.assign(arm=arm, twin=3 * frame.age - 7)

    samples = sites(task, change)
    for fit in logistic_as_statsmodels(task, samples), cox_as_lifelines(task, samples, "days"):
        assert [(e.term, e.reference) for e in fit.estimates if e.reference] == [("arm=c", "b")]
        assert any("no complete row has" in note and "'arm=a'" in note for note in fit.notes)
        assert any("collinear" in note and "'twin'" in note for note in fit.notes)


def test_cox_leaves_out_what_differs_only_between_sites():
    task = task_of(["age", "marker", "days"])
    samples = sites(task, lambda frame: frame.assign(age=len(frame) / 7))
    fit = cox_as_lifelines(task, samples, "days")
    assert [e.term for e in fit.estimates] == ["marker"]
    assert any("within any site" in note and "'age'" in note for note in fit.notes)


def test_a_level_without_events_is_reported_as_separation():
    task = task_of(["age", "arm", "days"])
    samples = sites(task, lambda frame: frame.assign(died=frame.died.mask(frame.arm == "c", "no")))
    survival = analyse(Survival(time="days"), task, samples)
    assert survival.curves
    for fit in analyse(LogisticRegression(), task, samples), survival.cox:
        assert "separated by 'arm=c'," in fit.problem
        assert fit.problem in fit.notes
        assert not fit.estimates and not fit.tables()


def test_complete_separation_gives_no_estimates():
    task = task_of(["age", "days"])
    frame = cohort(300, missing=0)
    by_age = frame.assign(died=pd.Categorical(np.where(frame.age > 60, "yes", "no")))
    by_time = frame.assign(age=90 - frame.days.astype(float))
    logistic = analyse(LogisticRegression(), task, [rows_of(task, by_age)])
    cox = analyse(Survival(time="days"), task, [rows_of(task, by_time)]).cox
    for fit in logistic, cox:
        assert "separate" in fit.problem and not fit.estimates


def test_an_unfinished_fit_gives_no_estimates():
    task = task_of(COVARIATES)
    fit = analyse(LogisticRegression(rounds=2), task, sites(task))
    assert "did not converge" in fit.problem and not fit.estimates


def test_one_class_gives_no_estimates():
    task = task_of(COVARIATES, where="died == 'yes'")
    assert "every complete row" in analyse(LogisticRegression(), task, sites(task)).problem


def test_curves_match_lifelines():
    task = task_of(["arm", "days"])
    samples = sites(task)
    result = analyse(Survival(time="days", by="arm"), task, samples)
    frame = pd.concat([s.frame.assign(event=s.y) for s in samples]).dropna(subset="days")
    groups = {f"arm = {arm}": frame[frame.arm == arm] for arm in "abc"}
    groups = {"Overall": frame, **groups, "arm missing": frame[frame.arm.isna()]}
    assert [curve.group for curve in result.curves] == list(groups)
    for curve, rows in zip(result.curves, groups.values(), strict=True):
        peer = KaplanMeierFitter().fit(rows.days.astype(float), rows.event)
        times = list(curve.times)
        expected = peer.survival_function_.join(peer.confidence_interval_).loc[times]
        np.testing.assert_allclose([curve.survival, curve.low, curve.high], expected.T, atol=1e-9)
        assert list(curve.at_risk) == peer.event_table.at_risk.loc[times].tolist()
        assert curve.median == peer.median_survival_time_
        assert curve.at(10.5)[0] == pytest.approx(peer.predict(10.5))
        assert curve.at(10.5)[3] == (rows.days > 10).sum()


def test_times_round_up_to_the_grid_and_are_censored_at_its_end():
    years = Column(name="years", kind="number", bounds=(0, 30))
    task = task_of(["years"], extra=(years,))
    frame = pd.DataFrame({"years": [0.3, 0.31, 0.7, 45], "died": pd.Categorical(["yes"] * 4)})
    result = analyse(Survival(time="years"), task, [frame], rules=NO_RULES)
    assert result.cox is None
    assert result.curves[0].times == (0.3, 0.4, 0.7, 30)
    assert result.curves[0].events == (1, 1, 1, 0)


@pytest.mark.parametrize("bounds", [(0, 9000), (-3.7, 0.01), (0, 1e-20), (-1e30, 1e30), (1, 1e4)])
def test_the_grid_is_short_and_covers_the_bounds(bounds):
    grid = time_grid(Column(name="t", kind="number", bounds=bounds))
    assert len(grid) <= 502 and (np.diff(grid) > 0).all()
    assert grid[0] <= bounds[0] and grid[-1] == bounds[1]
