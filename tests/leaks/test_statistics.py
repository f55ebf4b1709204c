"""Without noise, no regression or curve tells the researcher of one patient, or of a few."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import wardsum as ws
from tests.learning.test_analyses_common import SCHEMA, cohort, task_of
from tests.learning.test_analyses_regression import public, terms
from tests.methods import analyse, run
from tests.ward import Ward, add_patients, patients
from wardsum.data.schema import Column
from wardsum.errors import WardsumError
from wardsum.learning.task import resolve_task

FEATURES = ["age", "marker", "arm", "days"]
TASK = task_of(FEATURES)
BOTH = pytest.mark.parametrize(
    "method", [ws.LogisticRegression(), ws.Survival(time="days", by="arm")], ids=["logistic", "cox"]
)


def three_sites(change=lambda frame: frame, rows=80):
    """Only the first site changes. Nobody is in arm c."""
    frames = [cohort(rows, seed, missing=0) for seed in range(3)]
    frames = [frame.assign(arm=frame.arm.mask(frame.arm == "c", "a")) for frame in frames]
    return [change(frames[0]), *frames[1:]]


def setting(count, **values):
    def change(frame):
        for name, value in values.items():
            frame.loc[: count - 1, name] = value
        return frame

    return change


def fit_of(result):
    return getattr(result, "cox", result)


def words(result):
    """All that it says, but for its figures."""
    notes = ["".join(c for c in note if not c.isdigit()) for note in result.notes]
    return notes, terms(fit_of(result)), [curve.group for curve in getattr(result, "curves", ())]


@BOTH
@pytest.mark.parametrize("count", [1, 4])
def test_a_small_level_is_absent_in_the_same_words_as_an_empty_one(method, count):
    empty, small = (analyse(method, TASK, three_sites(setting(n, arm="c"))) for n in (0, count))
    assert words(small) == words(empty) and "arm=c" not in terms(fit_of(small))
    as_reference = analyse(method, TASK, three_sites(setting(count, arm="a")))
    assert fit_of(small).estimates == fit_of(as_reference).estimates
    assert any("fewer than 5" in note and "'arm=c'" in note for note in small.notes)


@BOTH
def test_one_patient_with_many_visits_is_one_patient(method):
    def visits(frame):
        own = frame.assign(mrn=np.arange(len(frame)).clip(11))
        own.loc[:11, "arm"], own.loc[:11, "died"] = "c", ["yes", "no"] * 6
        return own

    result = analyse(method, TASK, three_sites(visits))
    assert words(result)[1:] == words(analyse(method, TASK, three_sites()))[1:]


@BOTH
def test_a_number_on_which_only_a_few_differ_is_left_out(method):
    def rare(count):
        frames = [frame.assign(marker=0.0) for frame in three_sites()]
        frames[0].loc[: count - 1, "marker"] = [3.0, -2, 1, 2][:count]
        return analyse(method, TASK, frames)

    assert words(rare(4)) == words(rare(0)) and "marker" not in terms(fit_of(rare(4)))


@pytest.mark.parametrize(
    "term", ["I(marker + age * (days == 777))", "exp(-abs(days - 777))", "marker:(days == 777)"]
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_term_that_singles_patients_out_is_left_out_as_if_none_were_there(term, count):
    method = ws.LinearRegression(terms=f"marker + {term}")
    task = resolve_task({"site": SCHEMA}, "grade").with_number_outcome()
    nobody, some = (analyse(method, task, three_sites(setting(n, days=777))) for n in (0, count))
    assert terms(some) == ["Intercept", "marker"] and words(some) == words(nobody)


@BOTH
def test_a_stored_column_that_gives_one_patient_all_its_leverage_is_left_out(method):
    assert "marker" not in terms(fit_of(analyse(method, TASK, three_sites(setting(1, marker=1e3)))))


def test_a_patient_cannot_be_magnified_by_the_outcome_or_an_offset():
    frames = three_sites(setting(1, days=777))
    derived = {"y": "grade + 1e6 * age * (days == 777)"}
    magnified = resolve_task({"site": SCHEMA}, "y", ["marker"], derived=derived)
    assert analyse(ws.LinearRegression(), magnified, frames).problem
    counts = resolve_task({"site": SCHEMA}, "grade").with_number_outcome()
    assert analyse(ws.PoissonRegression(terms="1", offset="age / 30"), counts, frames).estimates
    # Its mean would be that of the patient with the highest marker.
    frames[1].loc[0, "marker"] = 7
    assert analyse(ws.PoissonRegression(terms="1", offset="3 * marker"), counts, frames).problem


@BOTH
def test_a_small_outcome_class_gives_what_an_empty_one_does(method):
    def with_events(count):
        frames = [
            frame.assign(died=frame.died.mask(frame.died == "yes", "no")) for frame in three_sites()
        ]
        frames[0].loc[: count - 1, "died"] = "yes"
        return run(method, TASK, frames)

    none, few = with_events(0), with_events(4)
    np.testing.assert_equal(few.seen, none.seen)
    assert "fewer than 5 patients, or none" in fit_of(few.result).problem


@BOTH
def test_a_term_needs_ten_patients_however_many_rows_they_have(method):
    frames = [frame.assign(mrn=np.arange(80) % 9) for frame in three_sites()]
    assert "10 for each term" in fit_of(analyse(method, TASK, frames)).problem


def test_min_patients_counts_only_the_rows_that_a_regression_uses(public_data):
    task, frames = public("heart")
    assert [frame.notna().all(axis=1).sum() for frame in frames[1:]] == [1, 0, 1]
    with pytest.raises(WardsumError, match="too-few-patients"):
        run(ws.LogisticRegression(), task, frames[1:])


@BOTH
def test_a_few_dropped_rows_are_not_counted(method):
    none, few, many = (
        analyse(method, TASK, three_sites(setting(n, age=np.nan))) for n in (0, 4, 5)
    )
    assert [fit_of(result).dropped for result in (none, few, many)] == [None, None, 5]
    assert words(few) == words(none)


@pytest.mark.parametrize("change", [setting(2, age=np.nan), setting(2, arm="c")])
def test_a_cox_model_and_its_curves_differ_by_no_small_count(change):
    result = analyse(ws.Survival(time="days", by="arm"), TASK, three_sites(change))
    overall = result.curves[0]
    assert (result.cox.rows, result.cox.events) == (overall.at_risk[0], sum(overall.events))


def test_one_event_among_the_dropped_rows_is_not_implied():
    def change(frame):
        return setting(1, died="yes")(setting(8, age=np.nan, died="no")(frame))

    assert analyse(ws.Survival(time="days"), TASK, three_sites(change)).cox.events is None


@BOTH
def test_nothing_but_the_result_is_disclosed(method):
    done = run(method, TASK, three_sites())
    start = done.method.start()
    changed = {name for name in start if not np.array_equal(done.seen[name], start[name])}
    results = {"status", "counts", "small", "fit/roles", "fit/estimates"}
    curves = {"curves", "medians", "log_rank", "concordance", "proportional_hazards"}
    assert results <= changed <= results | curves


def test_a_failed_fit_discloses_no_trial_and_names_no_term():
    frames = [frame.assign(died=frame.died.mask(frame.arm == "b", "no")) for frame in three_sites()]
    done = run(ws.LogisticRegression(), TASK, frames)
    start = done.method.start()
    assert {k for k in start if not np.array_equal(done.seen[k], start[k])} == {"status", "counts"}
    assert "arm" not in " ".join(done.result.notes)


def test_a_knot_is_a_round_number_and_that_of_a_rare_number_is_withheld():
    method = ws.LogisticRegression(terms="spline(age, 4)")
    assert all(knot.is_integer() for knot in analyse(method, TASK, three_sites()).knots["age"])
    frames = [frame.assign(age=50.0) for frame in three_sites()]
    frames[0].loc[:3, "age"] = [10, 20, 80, 90]
    assert not run(method, TASK, frames).seen["knots"].any()


def assert_no_small_step(curves):
    for curve in curves:
        assert min(curve.events) >= 5
        assert not any(0 < count < 5 for count in curve.censored)
        assert np.array_equal(-np.diff([*curve.at_risk, 0]), np.add(curve.events, curve.censored))
    overall, *groups = curves
    for field in ("events", "censored") if overall.group == "Overall" and groups else ():
        assert all(set(overall.times) <= set(curve.times) for curve in groups)
        reached = [
            np.cumsum(getattr(curve, field))[np.isin(curve.times, overall.times)]
            for curve in curves
        ]
        rest = np.diff(reached[0] - sum(reached[1:]), prepend=0)
        assert ((rest == 0) | (rest >= 5)).all()


@pytest.mark.parametrize("seed", range(12))
def test_each_step_holds_five_patients_also_when_curves_are_subtracted(seed):
    grade = Column(name="stage", kind="integer", bounds=(0, 5))
    task, random = task_of(["stage", "days"], extra=(grade,)), np.random.default_rng(seed)
    shares = random.dirichlet([9, 6, 1, 0.4, 0.3, 0.2])
    frames = [frame.assign(stage=random.choice(6, 60, p=shares)) for frame in three_sites(rows=60)]
    assert_no_small_step(
        analyse(ws.Survival(time="days", by="stage", terms="1"), task, frames).curves
    )


def test_a_step_counts_patients_and_not_their_rows():
    frame = cohort(200, missing=0).assign(mrn=np.arange(200).clip(9))
    frame.loc[:9, "days"], frame.loc[:9, "died"] = 0, "yes"
    (curve,) = analyse(ws.Survival(time="days", terms="1"), TASK, [frame]).curves
    assert curve.times[0] > 0 and curve.events[0] >= 14


def test_a_large_group_with_few_events_has_no_curve_and_cannot_be_subtracted():
    def healthy(frame):
        return setting(1, died="yes")(setting(40, arm="c", died="no")(frame))

    result = analyse(ws.Survival(time="days", by="arm", terms="1"), TASK, three_sites(healthy))
    assert [curve.group for curve in result.curves] == ["arm = a", "arm = b"]
    assert result.log_rank.df == 1


def test_the_log_rank_test_says_nothing_of_a_group_with_few_events():
    def tested(events):
        frames = three_sites(setting(40, arm="c", died="no"))
        setting(events, died="yes")(frames[0])
        return analyse(ws.Survival(time="days", by="arm", terms="1"), TASK, frames).log_rank

    assert tested(1).statistic == pytest.approx(tested(0).statistic, 1e-12)
    assert tested(4).statistic == pytest.approx(tested(0).statistic, 1e-12)
    assert tested(5).df == 2


def test_a_site_is_set_apart_only_if_it_agrees_and_meets_the_rules_alone():
    frames = [*three_sites(), cohort(70, 5, missing=0), cohort(8, 6, missing=0)]
    fit = analyse(ws.LogisticRegression(site_effects=True), TASK, frames, apart=[1, 3, 4])
    assert [(e.term, e.reference) for e in fit.estimates[6:]] == [("site=site3", "site1")]


def test_two_sites_give_no_test_of_heterogeneity():
    method = ws.LogisticRegression(heterogeneity=True)
    assert analyse(method, TASK, three_sites()).heterogeneity
    assert not analyse(method, TASK, three_sites()[:2]).heterogeneity


def test_a_site_that_protects_its_cells_alone_has_the_rules_applied_to_its_own_rows():
    method = ws.LogisticRegression()
    frames = [cohort(80, seed, missing=0) for seed in range(3)]
    assert (
        analyse(method, TASK, frames, alone=[0]).estimates
        == analyse(method, TASK, frames).estimates
    )

    frames[0] = three_sites(setting(2, arm="c"))[0]
    assert "arm=c" in terms(analyse(method, TASK, frames))
    assert "arm=c" not in terms(analyse(method, TASK, frames, alone=[0]))

    frames[0].loc[5, "marker"] = 60
    frames[1].loc[:9, "marker"] = 60
    assert "marker" in terms(analyse(method, TASK, frames))
    assert "marker" not in terms(analyse(method, TASK, frames, alone=[0]))

    done = run(method, TASK, [frames[0][:25], *frames[1:]], alone=[0])
    assert "protects its small cells alone" in done.result.problem and len(done.totals) == 1


@pytest.mark.slow
def test_through_real_gates_the_researcher_opens_only_the_result(ward):
    tables = [patients(60, 20 + n).replace({"ward": {"west": "east"}}) for n in range(3)]
    tables[1].loc[17, "ward"] = "west"
    for site, table in zip(ward.sites, tables, strict=True):
        add_patients(site, table, "rare")
    study = ward.approved(dataset="rare", analysis=ws.LogisticRegression())
    fit = study.run().analysis
    assert (terms(fit), fit.rows) == (["Intercept", "age", "marker", "ward=north"], 180)
    # The first value of each round's sum is the number of rows.
    firsts = [opened[0] for stage, opened in study.seen if stage.hidden]
    assert len(firsts) > 5 and 180 * 2**30 not in firsts
    assert "errors for the terms age + marker + ward" in ward.site.review(study.id).text()


@pytest.mark.slow
def test_through_real_gates_a_site_has_its_own_effect_only_with_consent(tmp_path, site_sandbox):
    ward = Ward(tmp_path, site_sandbox, sites=5)
    study = ward.submit(analysis=ws.LogisticRegression(terms="age", site_effects=True))
    for number, site in enumerate(ward.sites):
        site.approve(study.id, share_figures=number in (1, 3))
    *_, own = estimates = study.run().analysis.estimates
    assert (own.term, own.reference) == (f"site={ward.sites[3].email}", ward.sites[1].email)
    assert len(estimates) == 3
    frame = pd.concat([patients(60, n).assign(site=n) for n in range(5)])
    peer = smf.logit("I(1 * (ill == 'yes')) ~ age + C(site, Treatment(1))", frame).fit(disp=False)
    assert own.coefficient == pytest.approx(peer.params["C(site, Treatment(1))[T.3]"], abs=1e-6)


@pytest.mark.slow
def test_a_derived_column_that_singles_a_patient_out_stops_a_table(ward):
    def table(formula):
        named = {"features": ["age", "made"], "derived": {"made": formula}}
        return ward.approved(analysis=ws.TableOne(), **named).run()

    assert table("log(age) * marker").analysis.variables
    with pytest.raises(WardsumError, match="a derived column differs"):
        table(f"age + marker * (marker == {patients(60, 0).marker[3]})")
