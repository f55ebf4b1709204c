import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardsum.errors import WardsumError
from wardsum.privacy.clipping import clip_to_grid, round_in_place

NORMS = st.sampled_from([1, 2])


def within(clipped, steps, norm):
    return sum(abs(value) ** norm for value in clipped.tolist()) <= steps**norm


@given(
    st.lists(st.floats(), max_size=30),
    st.floats(0, exclude_min=True, allow_infinity=False),
    st.integers(1, 2**53),
    NORMS,
)
def test_the_norm_holds_in_exact_arithmetic(vector, bound, steps, norm):
    assert within(clip_to_grid(vector, bound, steps, norm), steps, norm)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("steps", [7, 2**20, 2**53])
def test_rounding_never_lengthens_a_clipped_vector(norm, steps):
    for vector in np.random.default_rng(0).normal(size=(200, 10)):
        assert within(clip_to_grid(vector, 0.1, steps, norm), steps, norm)


@pytest.mark.parametrize("size", [1, 1e300, 1e-300])
def test_long_vectors_keep_their_direction_and_short_ones_their_length(size):
    vector = np.array([[3, -4]]) * size
    for bound, norm, expected in [(1, 2, [420, -560]), (1, 1, [300, -400]), (10, 2, [210, -280])]:
        np.testing.assert_allclose(
            clip_to_grid(vector, bound * size, 700, norm), [expected], atol=1
        )


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_vector_becomes_zeros(poison):
    assert clip_to_grid([1, poison], 1, 100, 2).tolist() == [0, 0]


@pytest.mark.parametrize("settings", [(0, 1, 2), (math.inf, 1, 2), (1, 0, 2), (1, 1, 3)])
def test_bad_settings_are_refused(settings):
    with pytest.raises(WardsumError, match="Cannot clip"):
        clip_to_grid([1], *settings)


@given(st.lists(st.floats(-(2.0**51), 2.0**51) | st.integers(-99, 99).map(lambda n: n / 2)))
def test_rounding_in_place_gives_the_nearest_integers(values):
    assert round_in_place(np.array(values, float)).tolist() == list(map(round, values))
