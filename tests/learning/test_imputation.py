import numpy as np
import pandas as pd
import pytest
from wardsum.learning.methods.prepare.imputation import Medians, Regression

from tests.learning.test_analyses_common import UNIT, hostile, run
from wardsum.learning.methods.method import Sample


def sites(x):
    return [
        Sample(part, np.zeros(len(part), int), pd.DataFrame(), np.full(len(part), UNIT), UNIT)
        for part in np.split(x, [len(x) // 5, len(x) // 5])
    ]


def correlated(rows, inputs=6, missing=0.2, seed=0):
    rng = np.random.default_rng(seed)
    whole = 0.2 * rng.normal(size=(rows, 1)) + 0.1 * rng.normal(size=(rows, inputs))
    whole = (whole * np.linspace(0.2, 1, inputs) + 0.2).clip(-1, 1).astype(np.float32)
    return whole, np.where(rng.random(whole.shape) < missing, np.nan, whole)


def error(method, rows, noise=0.0):
    """On rows that the imputer has not seen, relative to filling in the true mean."""
    parameters = run(method, sites(correlated(rows)[1]), noise)
    whole, x = correlated(2000, seed=1)
    filled = method.fill(x, parameters)
    return np.linalg.norm(filled - whole) / np.linalg.norm(np.nan_to_num(x, nan=0.2) - whole)


def test_medians_are_those_of_the_pooled_values():
    rng = np.random.default_rng(0)
    skewed, few_values = rng.exponential(0.02, 501) - 1, rng.integers(0, 4, 501) / 1.5 - 1
    x = np.column_stack([skewed, few_values, np.ones(501), -np.ones(501)]).astype(np.float32)
    x[:100, 0] = np.nan
    method = Medians(4)
    parameters = run(method, sites(x))
    assert method.finished(parameters) and not method.finished(method.start())
    filled = method.fill(np.full((1, 4), np.nan, np.float32), parameters)
    np.testing.assert_allclose(filled[0], np.nanmedian(x, axis=0), atol=2 / 4096)


def test_regression_of_one_missing_input_is_least_squares():
    whole, _ = correlated(20_000)
    x = whole[:50].copy()
    x[:, 2] = np.nan
    others = np.column_stack([np.delete(whole, 2, axis=1), np.ones(len(whole))])
    expected = others[:50] @ np.linalg.lstsq(others, whole[:, 2])[0]
    filled = Regression(6).fill(x, run(Regression(6), sites(whole)))
    np.testing.assert_allclose(filled[:, 2], expected, atol=1e-3)


def test_regression_halves_the_error_of_the_mean():
    assert error(Regression(6), 3000) < 0.55


def test_noise_costs_little_and_at_worst_gives_about_the_mean():
    assert error(Regression(6), 20_000, noise=10) < 0.7
    assert error(Regression(6), 3000, noise=100) < 1.1
    assert error(Medians(6), 3000, noise=20) < 1.1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Medians, Regression])
def test_an_input_that_is_constant_or_never_known(kind):
    _, x = correlated(200)
    x[:, 0], x[1:, 1], x[0, 1] = np.nan, 0.5, np.nan
    filled = kind(6).fill(x, run(kind(6), sites(x)))
    assert filled[0, :2] == pytest.approx([0, 0.5], abs=1e-3)
    assert not kind(6).fill(x, run(kind(6), sites(x[:0])))[np.isnan(x)].any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Medians, Regression])
def test_fill_is_bounded_and_row_by_row_whatever_the_parameters(kind):
    method, (_, x) = kind(12), correlated(10, inputs=12, missing=0.5)
    rng = np.random.default_rng(0)
    chaotic = {name: rng.normal(0, 0.7, value.shape) for name, value in method.start().items()}
    for parameters in chaotic, *(hostile(method, seed) for seed in range(12)):
        filled = method.fill(x, parameters)
        assert filled.dtype == np.float32 and (np.abs(filled) <= 1).all()
        assert np.isnan(x).any() and np.array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])
        assert np.array_equal(filled, np.vstack([method.fill(row[None], parameters) for row in x]))
        assert method.fill(x[:0], parameters).shape == (0, 12)


@pytest.mark.parametrize("kind", [Medians, Regression])
@pytest.mark.parametrize("weight", [UNIT, UNIT // 3, 1000])
def test_a_row_at_its_bounds_reaches_the_sensitivity_and_no_more(kind, weight):
    method, x = kind(3), np.array([[1, -1, 1]], np.float32)
    row = Sample(x, np.zeros(1, int), pd.DataFrame(), np.array([weight]), UNIT)
    counts = method.count(row, method.start())
    for norm in 1, 2:
        assert 0.95 < np.linalg.norm(counts / weight, norm) / method.sensitivity(norm) <= 1 + 1e-12
