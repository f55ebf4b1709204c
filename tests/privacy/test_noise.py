"""Noise has no seed, so each statistical check allows six standard errors or p = 1e-9."""

import math
import random

import numpy as np
import pytest
import torch
from scipy import stats

from wardsum.errors import WardsumError
from wardsum.privacy import noise
from wardsum.privacy.randomness import Keystream

COUNT = 400_001
KINDS = [(noise.gaussian, stats.norm), (noise.laplace, stats.laplace)]
SIZES = [noise.MIN_STEPS, 1234.5, noise.MAX_STEPS]


def assert_even(values, kinds):
    assert stats.chisquare(np.bincount(values, minlength=kinds)).pvalue > 1e-9


@pytest.mark.parametrize(("draw", "law"), KINDS)
@pytest.mark.parametrize("size", SIZES)
def test_noise_has_its_size_and_shape(draw, law, size):
    values = draw(size, COUNT)
    assert (values.dtype, values.shape) == (np.int64, (COUNT,))
    assert values.std() == pytest.approx(law.std(scale=size), rel=0.012)
    assert abs(values.mean()) < 6 * values.std() / math.sqrt(COUNT)
    levels = [1e-4, 1e-3, *np.linspace(0.01, 0.99, 50), 1 - 1e-3, 1 - 1e-4]
    edges = np.unique([-np.inf, *np.floor(law.ppf(levels, scale=size)) + 0.5, np.inf])
    expected = COUNT * np.diff(law.cdf(edges, scale=size))
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 1e-9


@pytest.mark.parametrize("draw", [noise.gaussian, noise.laplace])
def test_low_bits_are_even_in_the_tails_too(draw):
    values = draw(noise.MAX_STEPS, COUNT)
    assert_even(values % 256, 256)
    assert_even(values[abs(values) > 3 * noise.MAX_STEPS] % 8, 8)


def test_the_two_samples_of_a_pair_are_independent():
    pairs = np.concatenate([noise.gaussian(1000, 2000).reshape(2, -1) for _ in range(100)], axis=1)
    sectors = np.digitize(pairs, stats.norm.ppf(np.arange(1, 4) / 4, scale=1000))
    assert_even(4 * sectors[0] + sectors[1], 16)


def test_the_gaussian_tail_goes_past_what_53_bits_reach(monkeypatch):
    draws = iter([0.0] * 10 + [0.5])
    monkeypatch.setattr(Keystream, "uniform", lambda _, count: np.full(count, next(draws)))
    radius = 1000 * math.sqrt(2 * 101 * math.log(2))
    assert math.hypot(*noise.gaussian(1000, 2)) == pytest.approx(radius, abs=1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: noise.gaussian(100, 100),
        lambda: noise.laplace(100, 100),
        lambda: noise.sample_patients(100, 0.5),
    ],
)
@pytest.mark.unseeded
def test_no_seed_repeats_a_draw(draw):
    def seeded():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return draw()

    assert (seeded() != seeded()).any()


def test_patients_are_sampled_independently():
    sizes = [noise.sample_patients(1000, 0.1).sum() for _ in range(2000)]
    assert np.mean(sizes) == pytest.approx(100, abs=1.3)
    assert np.var(sizes) == pytest.approx(90, rel=0.2)
    assert noise.sample_patients(COUNT, 1).all()
    assert not noise.sample_patients(COUNT, 0).any()


def test_integers_have_no_modulo_bias():
    assert_even(Keystream().below(3 * 2**61, COUNT) >> 61, 3)


@pytest.mark.parametrize("draw", [noise.gaussian, noise.laplace])
@pytest.mark.parametrize("size", [0, 15.9, 2**24 + 1, math.nan])
def test_unsafe_sizes_are_refused(draw, size):
    with pytest.raises(WardsumError, match="cannot be drawn safely"):
        draw(size, 1)


@pytest.mark.parametrize("rate", [-0.1, 1.1, math.nan])
def test_impossible_rates_are_refused(rate):
    with pytest.raises(WardsumError, match="sampling rate"):
        noise.sample_patients(1, rate)
