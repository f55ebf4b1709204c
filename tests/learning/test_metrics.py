import numpy as np
import pytest
from scipy.stats import beta
from sklearn import metrics as reference

from wardsum.learning.methods.prepare.scaling import Moments
from wardsum.learning.outcomes.diagnostics import Diagnosis, accuracy
from wardsum.learning.outcomes.tally import Tally, probabilities


def judged(classes, rows=3000):
    """Labels are drawn from the scores, so the scores are calibrated."""
    random = np.random.default_rng(classes)
    logits = 2 * random.normal(size=(rows, classes))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    tally = Tally(classes, 128)
    return logits, labels, tally.metrics(tally.count(logits, labels, np.full(rows, 2**20)) / 2**20)


@pytest.mark.parametrize("classes", [2, 5])
def test_counts_give_scikit_learns_figures(classes):
    logits, labels, metrics = judged(classes)
    scores, predicted = probabilities(logits), logits.argmax(axis=1)
    assert metrics.accuracy == pytest.approx(reference.accuracy_score(labels, predicted))
    assert metrics.balanced_accuracy == pytest.approx(
        reference.balanced_accuracy_score(labels, predicted)
    )
    area = reference.roc_auc_score(
        labels, scores if classes > 2 else scores[:, 1], multi_class="ovr"
    )
    assert metrics.auc == pytest.approx(area, abs=1e-3)
    diagnosis = Diagnosis(metrics, 1)
    estimates = diagnosis.estimates()
    assert estimates["F1"].value == pytest.approx(reference.f1_score(labels == 1, predicted == 1))
    assert estimates["Specificity"].value == pytest.approx(
        reference.recall_score(labels != 1, predicted != 1)
    )
    assert reference.auc(*diagnosis.roc()) == pytest.approx(estimates["AUC"].value)
    assert diagnosis.calibration()[1] == pytest.approx(diagnosis.calibration()[0], abs=0.13)


def test_intervals_are_jeffreys_and_widen_with_noise():
    metrics = judged(2, 200)[2]
    right = metrics.accuracy * 200
    exact, noised = accuracy(metrics, 0), accuracy(metrics, 10)
    assert (exact.low, exact.high) == pytest.approx(
        beta(right + 0.5, 200.5 - right).interval(0.95), abs=0.005
    )
    assert noised.high - noised.low > 1.5 * (exact.high - exact.low)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("value", [1, -1e30, np.inf, np.nan])
def test_one_row_stays_within_the_sensitivity(norm, value):
    row, label, weight = np.array([[value, 1, -1]], np.float32), np.array([2]), np.array([1000])
    for counter in (Tally(3, 8), Moments(3, 3, full=True), Moments(3, 3, full=False)):
        moved = np.linalg.norm(counter.count(row, label, weight), norm)
        assert moved <= 1000 * counter.sensitivity(norm) + 1e-9
