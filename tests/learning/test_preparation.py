"""Imputation, scaling and class weights, from sums."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.methods import NO_RULES, USUAL_RULES, bound, rows_of, run
from wardsum.data.schema import Column, Schema
from wardsum.learning.methods.prepare.chained_equations import ChainedEquations
from wardsum.learning.methods.prepare.class_balance import ClassBalance
from wardsum.learning.methods.prepare.medians import Medians
from wardsum.learning.methods.prepare.scaling import Scaling
from wardsum.learning.task import resolve_task


def task_of(inputs):
    numbers = [Column(name=f"x{n}", kind="number", bounds=(-1, 1)) for n in range(inputs)]
    outcome = Column(name="y", kind="integer", bounds=(0, 2))
    return resolve_task({"site": Schema(columns=(*numbers, outcome))}, "y")


def frame_of(x, y=0):
    return pd.DataFrame(x.astype(float)).add_prefix("x").assign(y=y)


def fitted(method, x, rules=NO_RULES, noise=0.0, y=0):
    """Over three sites, one of them empty. `noise` is the deviation on each sum."""
    task, frame, fifth = task_of(x.shape[1]), frame_of(x, y), len(x) // 5
    multiple = noise / bound(method, task).release().sensitivity(2)
    return run(method, task, [frame[:fifth], frame[:0], frame[fifth:]], rules=rules, noise=multiple)


def filled(done, x):
    return done.method.inputs(x, done.seen)


def correlated(rows, inputs=6, missing=0.2, seed=0):
    rng = np.random.default_rng(seed)
    whole = 0.2 * rng.normal(size=(rows, 1)) + 0.1 * rng.normal(size=(rows, inputs))
    whole = (whole * np.linspace(0.2, 1, inputs) + 0.2).clip(-1, 1).astype(np.float32)
    return whole, np.where(rng.random(whole.shape) < missing, np.nan, whole)


def error(method, rows, **options):
    """On rows that the imputer has not seen, relative to filling in the true mean."""
    done, (whole, x) = fitted(method, correlated(rows)[1], **options), correlated(2000, seed=1)
    mean_filled = np.nan_to_num(x, nan=0.2)
    return np.linalg.norm(filled(done, x) - whole) / np.linalg.norm(mean_filled - whole)


def test_medians_are_those_of_the_pooled_values():
    rng = np.random.default_rng(0)
    skewed, few_values = rng.exponential(0.02, 501) - 1, rng.integers(0, 4, 501) / 1.5 - 1
    x = np.column_stack([skewed, few_values, np.ones(501), -np.ones(501)]).astype(np.float32)
    x[:100, 0] = np.nan
    medians = filled(fitted(Medians(), x), np.full((1, 4), np.nan, np.float32))[0]
    np.testing.assert_allclose(medians, np.nanmedian(x, axis=0), atol=2 / 4096)


def test_a_median_is_near_the_true_one_and_is_no_patients_value():
    x = np.sort(np.random.default_rng(0).normal(0.1, 0.2, (301, 1)), axis=0).astype(np.float32)
    nudged = x.copy()
    nudged[150] += (x[151] - x[150]) / 2
    median, same = (fitted(Medians(), own, USUAL_RULES).seen["median"] for own in (x, nudged))
    assert x[142] < median < x[158]
    assert median == same


def test_regression_of_one_missing_input_is_least_squares():
    whole, _ = correlated(20_000)
    x = whole[:50].copy()
    x[:, 2] = np.nan
    others = np.column_stack([np.delete(whole, 2, axis=1), np.ones(len(whole))])
    expected = others[:50] @ np.linalg.lstsq(others, whole[:, 2])[0]
    np.testing.assert_allclose(
        filled(fitted(ChainedEquations(), whole), x)[:, 2], expected, atol=1e-3
    )


@pytest.mark.parametrize("rules", [NO_RULES, USUAL_RULES])
def test_regression_halves_the_error_of_the_mean(rules):
    assert error(ChainedEquations(), 3000, rules=rules) < 0.55


def test_noise_costs_little_and_at_worst_gives_about_the_mean():
    assert error(ChainedEquations(), 20_000, noise=10) < 0.7
    assert error(ChainedEquations(), 3000, noise=100) < 1.1
    assert error(Medians(), 3000, noise=20) < 1.1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Medians, ChainedEquations])
def test_an_input_that_is_constant_or_never_known(kind):
    _, x = correlated(200)
    x[:, 0], x[1:, 1], x[0, 1] = np.nan, 0.5, np.nan
    assert filled(fitted(kind(), x), x)[0, :2] == pytest.approx([0, 0.5], abs=1e-3)
    assert not filled(fitted(kind(), x[:0]), x)[np.isnan(x)].any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Medians, ChainedEquations])
def test_filling_is_bounded_and_row_by_row_whatever_the_state(kind):
    method, (_, x) = bound(kind(), task_of(12)), correlated(10, inputs=12, missing=0.5)
    rng, odd = np.random.default_rng(0), [np.nan, np.inf, -np.inf, 1e300, -1e300, 0, 0.7, -0.4]
    start = method.start().items()
    chaotic = {name: rng.normal(0, 0.7, value.shape) for name, value in start}
    for state in chaotic, *({k: rng.choice(odd, v.shape) for k, v in start} for _ in range(12)):
        whole = method.inputs(x, state)
        assert whole.dtype == np.float32 and (np.abs(whole) <= 1).all()
        assert np.isnan(x).any() and np.array_equal(whole[~np.isnan(x)], x[~np.isnan(x)])
        assert np.array_equal(whole, np.vstack([method.inputs(row[None], state) for row in x]))
        assert method.inputs(x[:0], state).shape == (0, 12)


SUMS = [Medians(), ChainedEquations(), Scaling(), Scaling(variances=False), ClassBalance()]


@pytest.mark.parametrize("method", SUMS, ids=lambda method: method.kind)
@pytest.mark.parametrize("visits", [1, 3, 1000])
def test_a_patient_at_the_bounds_reaches_the_sensitivity_and_no_more(method, visits):
    task = task_of(3)
    method, frame = bound(method, task, noised=True), frame_of(np.tile([1, -1, 1], (visits, 1)))
    rows = rows_of(task, frame.assign(mrn="one"), noised=True)
    for norm in 1, 2:
        most = rows.unit * method.release().sensitivity(norm)
        assert 0.95 < np.linalg.norm(method.measure(rows, method.start(), None), norm) / most <= 1
        for value in (-1e30, np.inf, np.nan):
            odd = replace(rows, x=np.full_like(rows.x, value))
            assert np.linalg.norm(method.measure(odd, method.start(), None), norm) <= most


@pytest.mark.parametrize(("rules", "error"), [(NO_RULES, 1e-4), (USUAL_RULES, 0.02)])
def test_scaling_standardises_the_pooled_rows(rules, error):
    whole, _ = correlated(2000)
    scores = filled(fitted(Scaling(), whole, rules), whole)
    assert scores.mean(axis=0) == pytest.approx(0, abs=error)
    assert scores.std(axis=0) == pytest.approx(1, abs=error)


def test_class_weights_do_not_count_a_class():
    def weights(rare):
        y = np.repeat([0, 1, 2], [200 - rare, 400, rare])
        return fitted(ClassBalance(), np.zeros((600, 1)), USUAL_RULES, y=y).seen["class_weights"]

    assert weights(0)[0] / weights(0)[1] == pytest.approx(2)
    np.testing.assert_equal(weights(0), weights(1))


def test_the_report_says_how_far_scaling_lets_a_value_lie():
    done = fitted(Scaling(), correlated(500)[0])
    far = filled(done, np.array([[50] * 6, [-50] * 6], np.float32))
    assert set(far.flat) == {-10, 10}
    assert "within 10 standard deviations" in done.method.sentence()
