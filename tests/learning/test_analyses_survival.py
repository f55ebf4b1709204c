"""Survival analysis, held to lifelines on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test, proportional_hazard_test
from lifelines.utils import concordance_index, median_survival_times
from statsmodels.duration.hazard_regression import PHReg

from tests.learning.test_analyses_common import cohort, task_of
from tests.learning.test_analyses_regression import (
    COVARIATES,
    assert_matches,
    confounded,
    pooled,
    propensity_weights,
    public,
    sites,
    terms,
    with_visits,
)
from tests.methods import analyse
from wardsum import Propensity, Survival
from wardsum.charts import chart
from wardsum.data.schema import Column

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")
TASK = task_of([*COVARIATES, "days"])


def untied(frame):
    jitter = np.random.default_rng(len(frame)).random(len(frame))
    return frame.assign(days=frame.days.astype(float) - jitter)


def lifelines_fit(fit, frame, time="days", penalizer=0.0, **options):
    used = [options.get(name) for name in ("strata", "entry_col", "weights_col", "cluster_col")]
    frame = frame[[*terms(fit), time, "y", *filter(None, used)]]
    precise = {"precision": 1e-12, "r_precision": 1e-15}
    return CoxPHFitter(penalizer=penalizer).fit(frame, time, "y", fit_options=precise, **options)


def as_lifelines(fit, frame, tolerance=1e-5, **options):
    peer = lifelines_fit(fit, frame, **options)
    assert_matches(fit, tolerance, coefficient=peer.params_, se=peer.standard_errors_)
    return peer


@pytest.mark.parametrize("stratify", [True, False])
def test_cox_matches_lifelines_with_many_ties(stratify):
    result = analyse(Survival(time="days", stratify=stratify), TASK, sites())
    frame = pooled(TASK, sites())
    peer = as_lifelines(result.cox, frame, strata="site" if stratify else None)
    assert (result.cox.rows, result.cox.events) == (len(frame), frame.y.sum())
    scores = frame[terms(result.cox)] @ peer.params_
    assert result.concordance == pytest.approx(
        concordance_index(frame.days, -scores, frame.y), 3e-3
    )


@pytest.mark.slow
def test_tcga_brca_matches_lifelines(public_data):
    task, frames = public("tcga-brca")
    separating = "race_not reported", "synchronous_malignancy_Not Reported"
    task, frames = public("tcga-brca", [c.name for c in task.features if c.name not in separating])
    frame = pooled(task, frames)
    result = analyse(Survival(time="T", by="race_white"), task, frames)
    as_lifelines(result.cox, frame, time="T", strata="site")
    assert len(result.cox.estimates) >= 25
    peer = multivariate_logrank_test(frame["T"], frame.race_white, frame.y)
    assert result.log_rank.p == pytest.approx(peer.p_value, 0.02)
    median = KaplanMeierFitter().fit(frame["T"], frame.y).median_survival_time_
    assert result.curves[0].median == pytest.approx(median, 0.005)
    common = analyse(Survival(time="T", stratify=False), task, frames)
    peer = lifelines_fit(common.cox, frame, time="T")
    found = np.array([estimate.coefficient for estimate in common.cox.estimates])
    assert (np.abs(found - peer.params_) < 0.02 * peer.standard_errors_).all()
    assert common.concordance == pytest.approx(peer.concordance_index_, 0.02)


@pytest.mark.parametrize("stratify", [True, False])
def test_late_entry_matches_statsmodels(stratify):
    task = task_of(["age", "marker", "grade", "days"])
    frames = sites(lambda frame: frame.assign(grade=(frame.grade - 1) * 4))
    result = analyse(Survival(time="days", entry="grade", stratify=stratify), task, frames)
    frame = pooled(task, frames).query("days > grade")
    strata = frame.site if stratify else None
    # In statsmodels a row is at risk at its entry itself.
    model = PHReg(
        frame.days, frame[["age", "marker"]], frame.y, frame.grade + 0.5, strata, ties="efron"
    )
    peer = model.fit()
    assert_matches(result.cox, 1e-5, coefficient=peer.params, se=peer.bse)
    timed = pd.concat(frames).dropna(subset=["days", "grade", "died"]).query("days > grade")
    times, entries = timed.days.astype(float), timed.grade.astype(float)
    curve, peer = (
        result.curves[0],
        KaplanMeierFitter().fit(times, timed.died == "yes", entry=entries),
    )
    np.testing.assert_allclose(curve.survival, peer.predict(curve.times), atol=1e-4)
    assert curve.at_risk[0] == (entries < curve.times[0]).sum() < len(timed)


@pytest.mark.parametrize("stratify", [True, False])
def test_weights_and_clustered_errors_match_lifelines(stratify):
    task = task_of(["age", "marker", "arm", "days"])

    def at_distinct_times(frame):
        return with_visits(confounded(frame)).assign(
            days=frame.days.rank(method="first") * 3 + len(frame) % 3
        )

    frames = sites(at_distinct_times, (120, 121, 122))
    weights = Propensity(treatment="arm == 'b'")
    method = Survival(time="days", terms="arm", weights=weights, stratify=stratify)
    result, frame = analyse(method, task, frames), pooled(task, frames)
    frame["w"] = propensity_weights(frame)
    strata = "site" if stratify else None
    as_lifelines(result.cox, frame, weights_col="w", cluster_col="patient", strata=strata)
    assert abs(result.cox.balance[1].after) < 0.3 < result.cox.balance[1].before


def test_a_ridge_penalty_matches_lifelines():
    fit = analyse(Survival(time="days", penalty=0.1), TASK, sites()).cox
    frame = pooled(TASK, sites())
    # lifelines standardises by the deviation with one degree of freedom less.
    as_lifelines(fit, frame, penalizer=0.1 * (1 - 1 / len(frame)), strata="site")


def test_proportional_hazards_and_risk_match_lifelines():
    frames = sites(untied, missing=0)
    method = Survival(time="days", stratify=False, horizon=20)
    result, frame = analyse(method, TASK, frames), pooled(TASK, frames)
    peer = lifelines_fit(result.cox, frame)
    frame = frame[[*terms(result.cox), "days", "y"]]
    tests = proportional_hazard_test(peer, frame, "km").summary.p
    for test in result.proportional_hazards[:-1]:
        assert test.p == pytest.approx(tests[test.term], rel=0.02)
    scores = frame[terms(result.cox)] @ [estimate.coefficient for estimate in result.cox.estimates]
    survival = np.exp(-np.exp(result.log_baseline_hazard + scores))
    last = frame.days[frame.days <= 20].max()
    expected = peer.predict_survival_function(frame, [last]).iloc[0]
    np.testing.assert_allclose(survival, expected, atol=0.003)


def test_cox_leaves_out_what_differs_only_between_sites():
    task = task_of(["age", "marker", "days"])
    frames = sites(lambda frame: frame.assign(age=len(frame) / 7))
    fit = analyse(Survival(time="days"), task, frames).cox
    as_lifelines(fit, pooled(task, frames), strata="site")
    assert terms(fit) == ["marker"]
    assert any("within each site" in note and "'age'" in note for note in fit.notes)


def test_cox_with_imputations_keeps_every_row():
    complete = analyse(Survival(time="days"), TASK, sites(missing=0)).cox
    frames = sites(lambda frame: frame.assign(marker=frame.marker.mask(frame.age > 70)), missing=0)
    imputed = analyse(Survival(time="days", imputations=5), TASK, frames).cox
    assert imputed.rows == complete.rows
    assert imputed.estimates[1].low < complete.estimates[1].ratio < imputed.estimates[1].high


def test_curves_stay_when_the_model_is_separated():
    frames = sites(lambda frame: frame.assign(age=90 - frame.days.astype(float)))
    result = analyse(Survival(time="days"), task_of(["age", "days"]), frames)
    assert result.curves and "separate" in result.cox.problem and not result.cox.estimates


@pytest.mark.parametrize("change", [lambda frame: frame, untied])
def test_curves_medians_and_the_log_rank_test_match_lifelines(change):
    frames = sites(change)
    result = analyse(Survival(time="days", by="arm", terms="1"), TASK, frames)
    frame = pd.concat(frames).dropna(subset=["days", "arm", "died"]).astype({"days": float})
    groups = {"Overall": frame} | {f"arm = {arm}": frame[frame.arm == arm] for arm in "abc"}
    assert [curve.group for curve in result.curves] == list(groups) and result.cox is None
    exact = change is not untied
    for curve, rows in zip(result.curves, groups.values(), strict=True):
        peer = KaplanMeierFitter().fit(rows.days, rows.died == "yes")
        bands = peer.survival_function_.join(peer.confidence_interval_)
        expected = bands.reindex(curve.times, method="ffill").T
        found = [curve.survival, curve.low, curve.high]
        np.testing.assert_allclose(found, expected, atol=1e-4 if exact else 3e-3)
        medians = (
            peer.median_survival_time_,
            *median_survival_times(peer.confidence_interval_).iloc[0],
        )
        assert (curve.median, curve.median_low, curve.median_high) == pytest.approx(medians, 0.01)
        assert (curve.at_risk[0], sum(curve.events)) == (len(rows), (rows.died == "yes").sum())
        assert len(curve.times) > 6
        for time, at_risk in zip(curve.times, curve.at_risk[1:], strict=False):
            assert abs(at_risk - (rows.days > time).sum()) < (15 if rows is frame else 5)
    peer = multivariate_logrank_test(frame.days, frame.arm, frame.died == "yes")
    assert result.log_rank.p == pytest.approx(peer.p_value, 1e-9 if exact else 0.02)
    assert "At risk" in chart(result.plots()["Kaplan-Meier curves"])


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_a_median_is_right_whatever_the_bounds(unit):
    task = task_of(["stay"], extra=(Column(name="stay", kind="number", bounds=(0, 100)),))
    stays = np.random.default_rng(0).lognormal(3, 2, 5001) * unit
    frame = pd.DataFrame({"stay": stays, "died": pd.Categorical(["yes"] * len(stays))})
    (curve,) = analyse(Survival(time="stay"), task, [frame]).curves
    assert curve.median == pytest.approx(np.median(stays), 0.01)


def test_one_enormous_time_leaves_the_curve_as_fine():
    task = task_of(["stay"], extra=(Column(name="stay", kind="number", bounds=(0, 100)),))
    stays = np.random.default_rng(0).lognormal(1, 1, 501)
    frame = pd.DataFrame({"stay": stays, "died": pd.Categorical(["yes"] * len(stays))})
    (usual,) = analyse(Survival(time="stay"), task, [frame]).curves
    frame.loc[stays.argmax(), "stay"] = 99_999_999
    (curve,) = analyse(Survival(time="stay"), task, [frame]).curves
    assert (curve.median, curve.times[:-1]) == (usual.median, usual.times[:-1])


def test_a_time_that_makes_no_sense_is_dropped_and_counted():
    frame = cohort(200, missing=0)
    frame.loc[:6, "days"] = -3
    result = analyse(Survival(time="days"), TASK, [frame])
    assert result.curves[0].at_risk[0] == result.cox.rows == 193
    assert result.notes[0].startswith("7 rows are dropped")


def test_whole_months_may_be_a_category():
    months = Column(name="months", kind="category", levels=tuple(map(str, range(13))))
    frames = sites(lambda frame: frame.assign(days=frame.days // 5), missing=0)
    as_levels = [frame.assign(months=frame.days.astype(str).astype("category")) for frame in frames]
    found = analyse(Survival(time="months"), task_of(["age", "months"], extra=(months,)), as_levels)
    expected = analyse(Survival(time="days"), task_of(["age", "days"]), frames)
    assert (found.curves, found.cox) == (expected.curves, expected.cox) and found.cox.estimates


def test_with_noise_curves_are_near_the_pooled_ones_and_their_intervals_widen():
    task, frames = task_of(["arm", "days"]), sites(sizes=(2000, 2001), missing=0)
    frame = pd.concat(frames).query("arm == 'b'")
    peer = KaplanMeierFitter().fit(frame.days.astype(float), frame.died == "yes")
    faint, loud = (
        analyse(Survival(time="days", by="arm"), task, frames, noise=noise) for noise in (0.01, 4)
    )
    np.testing.assert_allclose(
        faint.curves[2].survival, peer.predict(faint.curves[2].times), atol=1e-3
    )
    survival, low, high, _ = loud.curves[2].at(20)
    assert abs(survival - peer.predict(20)) < 0.04 and loud.cox is None
    assert high - low > faint.curves[2].at(20)[2] - faint.curves[2].at(20)[1]
    assert loud.curves[2].median_low < peer.median_survival_time_ < loud.curves[2].median_high


def test_no_survival_is_listed_for_a_time_to_which_nobody_was_followed():
    frames = sites(lambda frame: frame[frame.days.fillna(0) <= 44])
    result = analyse(Survival(time="days", terms="1"), TASK, frames)
    *times, last = (row[0] for row in result.tables()[1][2])
    assert max(map(float, times)) <= 44 and last == "at the end, by 50"


def test_the_result_says_when_the_curves_count_a_patient_twice():
    for frames, repeats in (sites(with_visits), True), (sites(), False):
        notes = analyse(Survival(time="days"), TASK, frames).notes
        assert any("each row for another patient" in note for note in notes) == repeats
