"""The regressions, held to statsmodels and scikit-learn on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import linear_model
from statsmodels.stats.meta_analysis import combine_effects

from tests.learning.test_analyses_common import SCHEMA, cohort, task_of
from tests.methods import USUAL_RULES, analyse, bound, rows_of, run
from wardsum import LinearRegression, LogisticRegression, PoissonRegression, Propensity
from wardsum.charts import chart
from wardsum.data.public import public_set
from wardsum.data.schema import Column
from wardsum.learning.formulas.expression import values_of
from wardsum.learning.formulas.parsing import parse_expression
from wardsum.learning.methods.releases import EXACT_UNIT, Total
from wardsum.learning.task import resolve_task

COVARIATES = ["age", "marker", "arm", "grade"]
KINDS = {
    "linear": (LinearRegression, "days", sm.families.Gaussian()),
    "logistic": (LogisticRegression, "died", sm.families.Binomial()),
    "poisson": (PoissonRegression, "days", sm.families.Poisson()),
}


def sites(change=lambda frame: frame, sizes=(200, 120, 0, 2, 150), missing=0.05):
    return [change(cohort(rows, rows, missing)) for rows in sizes]


def public(name, features=None, label=None):
    tables = public_set(name).load()
    task = resolve_task({"site": tables[0].schema}, label or public_set(name).label, features)
    ids = [{} if table.patient_ids is None else {"mrn": table.patient_ids} for table in tables]
    return task, [table.frame.assign(**own) for table, own in zip(tables, ids, strict=True)]


def pooled(task, frames):
    """The complete rows, with a column for each level and `y` for the outcome."""
    names, samples = [c.name for c in task.features], [rows_of(task, own) for own in frames]
    each = [
        rows.frame[names].assign(y=rows.y, site=n, patient=n * 10**6 + rows.by_patient[0])
        for n, rows in enumerate(samples)
    ]
    frame = pd.concat(each, ignore_index=True).dropna()
    frame = frame.astype({column.name: float for column in task.features if column.bounds})
    levels = {
        f"{column.name}={level}": (frame[column.name] == level) * 1.0
        for column in task.features
        for level in column.levels
    }
    return frame.assign(**levels, Intercept=1.0)


def assert_matches(fit, tolerance=1e-6, **expected):
    assert fit.problem is None
    for field, values in expected.items():
        found = [getattr(estimate, field) for estimate in fit.estimates]
        np.testing.assert_allclose(found, values, rtol=tolerance, atol=1e-7, err_msg=field)


def terms(fit):
    return [estimate.term for estimate in fit.estimates]


def as_statsmodels(kind, task, frames, **options):
    method, _, family = KINDS[kind]
    fit, frame = analyse(method(**options), task, frames), pooled(task, frames)
    assert fit.problem is None
    model = sm.GLM(frame.y, frame[terms(fit)], family)
    if options.get("robust"):
        groups = {"groups": frame.patient}
        peer = model.fit(tol=1e-12, cov_type="cluster", cov_kwds=groups)
    else:
        peer = model.fit(tol=1e-12, use_t=kind == "linear")
    low, high = (peer.conf_int() if kind == "linear" else np.exp(peer.conf_int())).T.to_numpy()
    assert_matches(fit, 1e-5, coefficient=peer.params, se=peer.bse, low=low, high=high)
    assert_matches(fit, 1e-4, p=peer.pvalues)
    assert fit.rows == len(frame)
    return fit


def with_visits(frame):
    return frame.assign(mrn=np.arange(len(frame)) % 70)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_regression_matches_statsmodels(kind, robust):
    task, frames = task_of(COVARIATES, KINDS[kind][1]), sites(with_visits)
    fit = as_statsmodels(kind, task, frames, robust=robust)
    assert terms(fit) == ["Intercept", "age", "marker", "arm=b", "arm=c", "grade"]
    assert [row[0] for row in fit.tables()[0][2]][1:4] == ["age (years)", "marker", "arm=b vs a"]
    assert fit.dropped == sum(len(rows_of(task, frame)) for frame in frames) - fit.rows
    assert any("several rows" in note for note in fit.notes) != robust


@pytest.mark.parametrize("kind", KINDS)
def test_by_default_errors_are_clustered_if_patients_have_several_rows(kind):
    method, task = KINDS[kind][0], task_of(COVARIATES, KINDS[kind][1])
    for frames, repeats in (sites(with_visits), True), (sites(), False):
        fit, chosen = (analyse(own, task, frames) for own in (method(), method(robust=repeats)))
        assert fit.estimates == chosen.estimates
        assert any("clustered" in note for note in fit.notes) == repeats


@pytest.mark.parametrize(("features", "count"), [(None, 18), (["age", "sex", "cp", "thalach"], 7)])
def test_heart_matches_statsmodels(public_data, features, count):
    assert len(as_statsmodels("logistic", *public("heart", features)).estimates) == count


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_diabetes_130_matches_statsmodels(public_data, kind):
    features = ["race", "gender", "age", "num_medications", "number_inpatient"]
    task, frames = public(
        "diabetes-130", features, None if kind == "logistic" else "time_in_hospital"
    )
    task = task if kind == "logistic" else task.with_number_outcome()
    fit = as_statsmodels(kind, task, frames, robust="mrn" in frames[0])
    assert len(fit.estimates) > 8


def test_a_formula_gives_interactions_logs_splines_and_references():
    formula = "marker * arm + log(days) + spline(age, 4) + C(grade) + (days > 9)"
    task, frames = task_of(), sites()
    fit = analyse(
        LogisticRegression(terms=formula, reference={"arm": "c", "grade": 2}), task, frames
    )
    frame, knots = pooled(task, frames), fit.knots["age"]
    np.testing.assert_allclose(knots, frame.age.quantile([0.05, 0.35, 0.65, 0.95]), atol=1)
    peer = smf.logit(
        "y ~ marker * C(arm, Treatment('c')) + np.log(days) + C(grade, Treatment(2.0)) + "
        f"I(days > 9) + cr(age, knots={knots[1:-1]}, lower_bound={knots[0]}, "
        f"upper_bound={knots[-1]}, constraints='center')",
        frame,
    ).fit(disp=False, tol=1e-10)
    found = {estimate.term: estimate for estimate in fit.estimates}
    assert list(found)[1:] == [
        *("marker", "arm=a", "arm=b", "log(days)", "age", "age'", "age''"),
        *("grade=1", "grade=3", "days > 9", "marker:arm=a", "marker:arm=b"),
    ]
    for ours, theirs in {
        "marker:arm=b": "marker:C(arm, Treatment('c'))[T.b]",
        "grade=1": "C(grade, Treatment(2.0))[T.1.0]",
        "log(days)": "np.log(days)",
    }.items():
        expected = peer.params[theirs], peer.bse[theirs]
        assert (found[ours].coefficient, found[ours].se) == pytest.approx(expected, 1e-5)
    scores = values_of(parse_expression(fit.formula), frame)
    np.testing.assert_allclose(scores, peer.fittedvalues, atol=1e-5)
    assert "Odds ratio" in chart(fit.plots()["Forest plot"])


def test_poisson_regression_takes_an_offset_and_drops_what_makes_no_sense():
    falls = Column(name="falls", kind="number", bounds=(0, 5))
    task, random = task_of(["marker", "days"], "falls", extra=(falls,)), np.random.default_rng(0)

    def with_falls(frame):
        counts = random.poisson(0.1 * frame.days.to_numpy(float) * np.exp(0.2 * frame.marker))
        place = np.arange(len(frame))
        return frame.assign(falls=np.where(place < 3, -1.0, counts), days=frame.days * (place != 5))

    frames = sites(with_falls, (200, 150), missing=0)
    fit, frame = analyse(PoissonRegression(offset="log(days)"), task, frames), pooled(task, frames)
    frame = frame[(frame.y >= 0) & (frame.days > 0)]
    peer = sm.Poisson(frame.y, frame[terms(fit)], exposure=frame.days).fit(disp=False, tol=1e-10)
    assert_matches(fit, coefficient=peer.params, se=peer.bse)
    assert fit.dropped == 8 and frame.y.max() > 5


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_site_effects_match_a_term_for_each_site(kind, robust):
    method, label, family = KINDS[kind]
    task, frames = task_of(["age", "arm"], label), sites(with_visits, (200, 120, 150, 90))
    method = method(site_effects=True, robust=robust)
    fit, frame = analyse(method, task, frames), pooled(task, frames)
    assert terms(fit)[4:] == ["site=site1", "site=site2", "site=site3"]
    frame = frame.assign(**{f"site=site{n}": (frame.site == n) * 1.0 for n in range(4)})
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": frame.patient}} if robust else {}
    peer = sm.GLM(frame.y, frame[terms(fit)], family).fit(tol=1e-12, **errors)
    assert_matches(fit, 1e-5, coefficient=peer.params, se=peer.bse)

    unshown = analyse(method, task, frames, apart=[])
    assert terms(unshown) == terms(fit)[:4]
    assert unshown.estimates[1].se == pytest.approx(fit.estimates[1].se)

    each = [
        sm.GLM(own.y, own[terms(fit)[:4]], family).fit(tol=1e-12)
        for _, own in frame.groupby("site")
    ]
    if not robust:
        q = combine_effects(
            *np.array([(own.params["age"], own.bse["age"] ** 2) for own in each]).T
        ).q
        assert (fit.heterogeneity[0].statistic, fit.heterogeneity[0].df) == (
            pytest.approx(q, 1e-4),
            3,
        )


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_penalties_match_scikit_learn(kind, l1_ratio):
    method, label, _ = KINDS[kind]
    task, frames, penalty = task_of(COVARIATES, label), sites(), 0.02 if kind == "logistic" else 0.6
    fit = analyse(method(penalty=penalty, l1_ratio=l1_ratio), task, frames)
    frame = pooled(task, frames)
    x = frame[terms(fit)[1:]]
    if kind == "logistic":
        strength = 1 / (penalty * len(x))
        peer = linear_model.LogisticRegression(C=strength, l1_ratio=l1_ratio, solver="saga")
    else:
        peer = linear_model.ElasticNet(penalty, l1_ratio=l1_ratio)
        peer = peer if l1_ratio else linear_model.Ridge(penalty * len(x))
    peer.set_params(tol=1e-11, max_iter=10**5).fit((x - x.mean()) / x.std(ddof=0), frame.y)
    slopes = peer.coef_.ravel() / x.std(ddof=0)
    assert_matches(
        fit, 1e-5, coefficient=[np.ravel(peer.intercept_)[0] - slopes @ x.mean(), *slopes]
    )
    assert (slopes == 0).any() == any(e.coefficient == 0 for e in fit.estimates) == bool(l1_ratio)
    assert (fit.estimates[1].se is None) == bool(l1_ratio)


def confounded(frame):
    chance = 1 / (1 + np.exp(-frame.marker.fillna(0)))
    treated = np.random.default_rng(len(frame)).random(len(frame)) < chance
    return frame.assign(arm=pd.Categorical(np.where(treated, "b", "a")))


def propensity_weights(frame, population="everyone"):
    treated = frame["arm=b"]
    chance = sm.Logit(treated, frame[["Intercept", "age", "marker"]]).fit(disp=False).predict()
    target = {"everyone": 1, "treated": chance, "overlap": chance * (1 - chance)}[population]
    return target / np.where(treated, chance, 1 - chance)


@pytest.mark.parametrize("population", ["everyone", "treated", "overlap"])
def test_propensity_weights_match_a_weighted_fit(population):
    task, frames = task_of(["age", "marker", "arm"], "days"), sites(confounded)
    weights = Propensity(treatment="arm == 'b'", population=population)
    fit, frame = (
        analyse(LinearRegression(terms="arm", weights=weights), task, frames),
        pooled(task, frames),
    )
    frame["w"] = propensity_weights(frame, population)
    peer = sm.WLS(frame.y, frame[terms(fit)], frame.w).fit(cov_type="HC0")
    assert_matches(fit, coefficient=peer.params, se=peer.bse)
    untreated, treated = (frame[frame["arm=b"] == arm] for arm in (0, 1))
    spread = np.sqrt((treated.marker.var() + untreated.marker.var()) / 2)
    after = np.average(treated.marker, weights=treated.w) - np.average(
        untreated.marker, weights=untreated.w
    )
    _, marker = fit.balance
    assert marker.before == pytest.approx(
        (treated.marker.mean() - untreated.marker.mean()) / spread
    )
    assert marker.after == pytest.approx(after / spread, abs=1e-6)


def test_imputation_recovers_what_complete_rows_get_wrong():
    task, random = task_of(["age", "marker"], "days"), np.random.default_rng(0)

    def linear(frame):
        days = 10 + 3 * frame.marker + random.normal(0, 3, len(frame))
        return frame.assign(days=days)

    whole = sites(linear, (1500, 1400), missing=0)
    gaps = [
        own.assign(marker=own.marker.mask(own.days + random.normal(size=len(own)) > 10))
        for own in whole
    ]
    truth, biased, imputed = (
        analyse(method, task, frames)
        for method, frames in [
            (LinearRegression(), whole),
            (LinearRegression(), gaps),
            (LinearRegression(imputations=10), gaps),
        ]
    )
    right, wrong, found = (fit.estimates[2] for fit in (truth, biased, imputed))
    assert imputed.rows == 2900 > 1.8 * biased.rows
    assert found.low < right.coefficient < found.high and wrong.high < right.coefficient
    assert right.se < found.se < 3 * right.se


def test_all_options_work_together():
    method = LogisticRegression(
        terms="age * arm + log(days) + spline(marker, 4)",
        reference={"arm": "b"},
        site_effects=True,
        robust=True,
        penalty=0.1,
        imputations=3,
        weights=Propensity(treatment="arm == 'a'", terms="age + grade"),
    )
    fit = analyse(method, task_of(), sites(sizes=(300, 280, 260)))
    assert fit.problem is None and len(fit.estimates) == 12 and fit.balance and fit.heterogeneity


@pytest.mark.parametrize("size", [1e-9, 1, 1e12])
def test_true_values_are_used_whatever_the_bounds(size):
    task = task_of(["load", "age"], extra=(Column(name="load", kind="number", bounds=(0, 50)),))
    frames = sites(lambda frame: frame.assign(load=np.exp(1.5 * frame.marker)))
    usual = as_statsmodels("logistic", task, frames).estimates[1]
    scaled = [frame.assign(load=frame.load * size) for frame in frames]
    found = analyse(LogisticRegression(), task, scaled).estimates[1]
    assert (found.coefficient * size, found.p) == pytest.approx((usual.coefficient, usual.p))


def test_an_unused_reference_and_a_collinear_column_are_left_out_with_a_note():
    twin = Column(name="twin", kind="number", bounds=(-500, 500))
    task = task_of(["age", "arm", "twin"], extra=(twin,))

    def change(frame):
        arm = frame.arm.cat.set_categories(["c", "b"])  # no "a", and in another order
        return frame.assign(arm=arm, twin=3 * frame.age - 7)

    fit = as_statsmodels("logistic", task, sites(change))
    assert [(e.term, e.reference) for e in fit.estimates if e.reference] == [("arm=c", "b")]
    assert any("fewer than 5" in note and "'arm=a'" in note for note in fit.notes)
    assert any("earlier terms" in note and "'twin'" in note for note in fit.notes)


def test_a_level_held_by_two_patients_at_each_of_three_sites_gives_the_pooled_estimate():
    def two_in_c(frame):
        frame["arm"] = frame.arm.replace("c", "a")
        frame.loc[:1, ["arm", "died"]] = [["c", "yes"], ["c", "no"]]
        return frame

    frames = sites(two_in_c, (60, 61, 62), missing=0)
    assert "arm=c" in terms(as_statsmodels("logistic", task_of(COVARIATES), frames))


@pytest.mark.slow
def test_a_hundred_hospitals_of_a_dozen_patients_give_the_pooled_estimate():
    frames = [cohort(12, seed) for seed in range(100)]
    assert len(as_statsmodels("logistic", task_of(COVARIATES), frames).estimates) == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.assign(died=frame.died.mask(frame.arm == "c", "no")),
        lambda frame: frame.assign(died=pd.Categorical(np.where(frame.age > 60, "yes", "no"))),
    ],
)
def test_separation_gives_no_estimates_unless_there_is_a_penalty(change):
    task = task_of(["age", "arm"])
    fit = analyse(LogisticRegression(), task, sites(change))
    assert "separate" in fit.problem and fit.problem in fit.notes
    assert not fit.estimates and not fit.tables()
    assert analyse(LogisticRegression(penalty=0.01), task, sites(change)).estimates


def test_an_unfinished_fit_gives_no_estimates():
    fit = analyse(LogisticRegression(rounds=6), task_of(COVARIATES), sites())
    assert fit.problem and not fit.estimates


def test_where_the_cohort_may_change_a_fit_starts_again_when_a_site_leaves():
    task, frames = task_of(COVARIATES), sites(sizes=(200, 220, 240))
    method = bound(LogisticRegression(), task, rules=USUAL_RULES)
    samples, state = [rows_of(task, frame, site_min_cell=5) for frame in frames], method.start()
    for present in [samples] * 6 + [samples[1:]] * 20:
        if not method.finished(state):
            sent = {name: state[name] for name in method.start()}
            sums = sum(method.measure(rows, sent, None) for rows in present) / EXACT_UNIT
            state |= method.absorb(Total(sums), state)
    expected = run(LogisticRegression(), task, frames[1:]).seen["fit/estimates"]
    np.testing.assert_allclose(method.disclose(state)["fit/estimates"], expected)


@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_with_noise_intervals_hold_the_pooled_estimates_and_widen_with_the_noise(kind):
    method, label, _ = KINDS[kind]
    task = resolve_task({"site": SCHEMA}, label, ["age", "marker", "arm"])
    frames = sites(sizes=(2000, 2001))
    exact = analyse(method(), task, frames).estimates
    faint, loud = (analyse(method(), task, frames, noise=n).estimates for n in (0.01, 11))
    for true, near, far in zip(exact, faint, loud, strict=True):
        assert near.coefficient == pytest.approx(true.coefficient, abs=0.05 * true.se)
        assert near.se == pytest.approx(true.se, rel=0.15)
        assert abs(far.coefficient - true.coefficient) < 3 * far.se and 1 < far.se / true.se < 4
    assert "noise is too large" in analyse(method(), task, frames, noise=3000).problem


def test_an_integer_that_is_none_of_its_levels_gets_no_score():
    fitted = run(LogisticRegression(terms="age + C(grade)"), task_of(), sites())
    predictor = fitted.method.predictor(fitted.seen)
    rows = pd.DataFrame({"age": 60.0, "grade": [0, 1, 2, 3, 4]})
    assert np.isnan(predictor.scores(rows)).tolist() == [True, False, False, False, True]
    written = values_of(parse_expression(fitted.result.formula), rows)
    np.testing.assert_allclose(predictor.scores(rows)[1:4], written[1:4])
