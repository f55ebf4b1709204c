import numpy as np
import pytest
import statsmodels.api as sm
from scipy.stats import beta
from sklearn import metrics as reference

from wardsum.data.schema import Column
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.outcomes.diagnostics import Diagnosis, accuracy
from wardsum.learning.outcomes.histograms import probabilities
from wardsum.learning.outcomes.outcome import FINE_BINS
from wardsum.learning.outcomes.sketch import Sketch
from wardsum.learning.outcomes.tally import Tally

UNIT = 2**30
# On the total of four sites that share Gaussian noise at ε = 1 and δ = 1e-5.
NOISE = 3.73 * (4 / 3) ** 0.5


def scored(classes=2, rows=3000, spread=2.0, confidence=1.0, random=None):
    """Labels are drawn from the scores, which are calibrated at a confidence of 1."""
    random = random or np.random.default_rng(classes)
    logits = spread * random.normal(size=(rows, classes))
    return confidence * logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def summed(scorer, logits, labels):
    return scorer.count(logits, labels, np.full(len(labels), UNIT)) / UNIT


def judged(logits, labels, **options):
    tally = Tally(logits.shape[1], FINE_BINS, **options)
    return tally.metrics(summed(tally, logits, labels))


def disclosed(logits, labels):
    tally = Tally(logits.shape[1], 128)
    return tally.disclose(*[summed(tally, logits, labels)] * 2, 5)


@pytest.mark.parametrize("classes", [2, 5])
def test_counts_give_scikit_learns_figures(classes):
    logits, labels = scored(classes)
    metrics, predicted = judged(logits, labels), logits.argmax(axis=1)
    scores = probabilities(logits) if classes > 2 else probabilities(logits)[:, 1]
    assert metrics.accuracy == pytest.approx(reference.accuracy_score(labels, predicted))
    assert metrics.balanced_accuracy == pytest.approx(
        reference.balanced_accuracy_score(labels, predicted)
    )
    area = reference.roc_auc_score(labels, scores, multi_class="ovr")
    assert metrics.auc == pytest.approx(area, abs=1e-4)
    assert metrics.brier == pytest.approx(reference.brier_score_loss(labels, scores), abs=1e-7)
    diagnosis = Diagnosis(metrics, 1)
    estimates = diagnosis.estimates()
    for name, score, ill in [
        ("F1", reference.f1_score, 1),
        ("Positive predictive value", reference.precision_score, 1),
        ("Negative predictive value", reference.precision_score, 0),
        ("Specificity", reference.recall_score, 0),
    ]:
        expected = score(labels == 1, predicted == 1, pos_label=ill)
        assert estimates[name].value == pytest.approx(expected)
    assert reference.auc(*diagnosis.roc()) == pytest.approx(estimates["AUC"].value)
    for predicted, observed in diagnosis.calibration(), diagnosis.smooth_calibration():
        assert observed == pytest.approx(predicted, abs=0.07)


@pytest.mark.parametrize("confidence", [0.3, 1, 3])
def test_calibration_is_statsmodels(confidence):
    logits, labels = scored(confidence=confidence)
    logits[:, 1] += 0.4
    metrics, log_odds = judged(logits, labels), logits[:, 1] - logits[:, 0]
    slope = sm.Logit(labels, sm.add_constant(log_odds)).fit(disp=0).params[1]
    level = sm.GLM(labels, np.ones(len(labels)), sm.families.Binomial(), offset=log_odds).fit()
    assert metrics.calibration_slope == pytest.approx(slope, rel=1e-5)
    assert metrics.calibration_intercept == pytest.approx(level.params[0], abs=1e-5)
    assert metrics.mean_risk == pytest.approx(probabilities(logits)[:, 1].mean())
    assert metrics.observed_risk == pytest.approx(labels.mean())


def test_scores_that_separate_the_classes_have_no_slope():
    labels = np.arange(40) % 2
    logits = np.column_stack([np.zeros(40), (2 * labels - 1) * np.linspace(1, 3, 40)])
    assert judged(logits, labels).calibration_slope is None


def test_a_threshold_decides_the_matrix_and_the_net_benefit():
    logits, labels = scored()
    metrics, treated = judged(logits, labels, threshold=0.2), probabilities(logits)[:, 1] > 0.2
    matrix = reference.confusion_matrix(labels, treated)
    assert metrics.confusion == matrix.tolist()
    thresholds, benefits = Diagnosis(metrics, 1).decision_curves()["The model"]
    expected = (matrix[1, 1] - matrix[0, 1] / 4) / len(labels)
    assert benefits[thresholds.index(0.2)] == pytest.approx(expected)


@pytest.mark.parametrize(("classes", "rows"), [(2, 180), (2, 5000), (4, 5000)])
def test_the_rules_cost_ordinary_figures_next_to_nothing(classes, rows):
    logits, labels = scored(classes, rows, spread=1.5)
    shown, exact = disclosed(logits, labels), judged(logits, labels)
    assert (shown.confusion, shown.rough) == (exact.confusion, ())
    for name, value in exact.figures().items():
        tolerance = 0.03 if name.startswith("calibration") else 0.003
        assert shown.figures()[name] == pytest.approx(value, abs=tolerance), name
    ours, whole = (Diagnosis(own, 1).estimates()["AUC"] for own in (shown, exact))
    assert (ours.low, ours.high) == pytest.approx((whole.low, whole.high), abs=0.02)


def test_intervals_are_jeffreys_and_widen_with_noise():
    metrics = judged(*scored(2, 200))
    right = metrics.accuracy * 200
    exact, noised = accuracy(metrics, 0), accuracy(metrics, 10)
    assert (exact.low, exact.high) == pytest.approx(
        beta(right + 0.5, 200.5 - right).interval(0.95), abs=0.005
    )
    assert noised.high - noised.low > 1.5 * (exact.high - exact.low)


@pytest.mark.parametrize(
    ("rows", "bins", "spread", "times"),
    [(180, 16, 1.9, 500), (180, 16, 2.3, 500), (2000, 32, 1.9, 200)],
)
def test_noised_figures_are_unbiased_and_their_intervals_cover(rows, bins, spread, times):
    sketch, random = Sketch(2, bins), np.random.default_rng(0)
    truth = judged(*scored(2, 200_000, spread))
    each = []
    for _ in range(times):
        sums = summed(sketch, *scored(2, rows, spread, random=random))
        noise = NOISE * sketch.sensitivity(2)
        each.append(sketch.estimate(sums + random.normal(0, noise, sketch.size), noise))
    for name in "auc", "accuracy", "mean_risk", "observed_risk":
        found = np.mean([metrics.figures()[name] for metrics in each])
        assert found == pytest.approx(truth.figures()[name], abs=0.01), name
    areas = [Diagnosis(metrics, 1).area() for metrics in each]
    accuracies = [accuracy(metrics, metrics.noises[0]) for metrics in each[:200]]
    for estimates, true in (areas, truth.auc), (accuracies, truth.accuracy):
        assert np.mean([own.low <= true <= own.high for own in estimates]) >= 0.92


@pytest.mark.parametrize("classes", [2, 3])
def test_noised_figures_agree_with_the_matrix_that_is_shown(classes):
    sketch, random = Sketch(classes, 16), np.random.default_rng(1)
    sums = summed(sketch, *scored(classes, 300, spread=6))
    for _ in range(10):
        metrics = sketch.estimate(sums + random.normal(0, 8, sketch.size), 8)
        matrix = np.array(metrics.confusion)
        assert matrix.min() >= 0
        assert metrics.accuracy == pytest.approx(matrix.trace() / matrix.sum())
        assert np.sum(metrics.histograms[-1][1]) == pytest.approx(matrix[-1].sum())


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("scorer", [Tally(3, 8), Sketch(3, 16), Sketch(2, 32), Sketch(2, 8, 0.1)])
def test_one_row_stays_within_the_sensitivity(scorer, norm):
    logits, labels = scored(scorer.classes, 30)
    weights = np.arange(970, 1000)
    before = scorer.count(logits, labels, weights)
    for value in [*np.linspace(-9, 9, 60), -1e30, np.inf, np.nan]:
        row = np.array([[value, 1, -1][: scorer.classes]], np.float32)
        after = scorer.count(
            np.vstack([logits, row]), np.append(labels, 1), np.append(weights, 999)
        )
        assert np.linalg.norm(after - before, norm) <= 999 * scorer.sensitivity(norm) + 1e-9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_any_scores_give_a_whole_report_with_no_small_count(seed):
    random = np.random.default_rng(seed)
    classes, rows = random.choice([2, 2, 3, 6]), random.choice([10, 25, 80, 400])
    logits, labels = scored(classes, rows, random.choice([0, 1, 9]), random=random)
    logits = [logits, logits.round(), logits * 1e30, logits * np.nan][random.integers(4)]
    labels = np.where(random.random(rows) < random.choice([0, 0.9]), 0, labels)
    outcome = Classes(column=Column(name="y", kind="integer", bounds=(0, classes - 1)))
    shown, sketch = disclosed(logits, labels), outcome.noised_scorer(16)
    sums = summed(sketch, logits, labels) + random.normal(0, 5, sketch.size)
    for metrics, noise in (shown, 0), (judged(logits, labels), 0), (sketch.estimate(sums, 5), 5):
        for _, headings, lines in outcome.tables({"All": metrics}, noise):
            assert all(len(line) == len(headings) and "nan" not in str(line) for line in lines)
        for plot in outcome.plots(metrics, noise).values():
            assert np.isfinite(np.hstack([*plot.lines.values()])).all()
    cells = np.append(np.array(shown.confusion, float), np.array(shown.class_rows, float))
    assert not (cells < 5).any()
    assert not np.isin(shown.histograms, [1, 2, 3, 4]).any()
