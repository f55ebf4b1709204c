import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from wardsum.errors import WardsumError
from wardsum.learning.methods.method import Sample
from wardsum.learning.methods.trees.forest import LARGEST_SIZE, Forest

UNIT = 8


def sample(x, y):
    return Sample(x, y, None, np.full(len(y), UNIT), UNIT)


def rings(rows, seed):
    """Three classes by distance from the origin, and two features that say nothing."""
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 4)).astype(np.float32)
    return x, np.digitize(np.hypot(x[:, 0], x[:, 1]), [0.6, 0.95])


def grow(forest, sites, noise=0):
    random, parameters = np.random.default_rng(0), forest.start()
    for _ in range(forest.rounds):
        sums = sum(forest.count(site, parameters) for site in sites) / UNIT
        parameters = forest.absorb(sums + random.normal(0, noise, forest.size), parameters, noise)
    assert forest.finished(parameters)
    assert shapes(parameters) == shapes(forest.start())
    return parameters


def shapes(parameters):
    return {name: values.shape for name, values in parameters.items()}


@pytest.mark.parametrize(("noise", "margin"), [(0, 0.02), (2, 0.1)])
def test_it_learns_a_curved_boundary_as_scikit_learn_does(noise, margin):
    forest, training, (x, y) = (
        Forest(4, 3, trees=10, depth=7, bins=16),
        rings(3000, 0),
        rings(1000, 1),
    )
    logits = forest.logits(x, grow(forest, [sample(*training)], noise))
    peer = RandomForestClassifier(10, max_depth=7, criterion="entropy", random_state=0)
    peer.fit(np.floor(training[0] * 8), training[1])
    assert (logits.argmax(1) == y).mean() > peer.score(np.floor(x * 8), y) - margin
    assert np.exp(logits).sum(1) == pytest.approx(1)


def test_sites_with_one_class_each_grow_the_pooled_forest():
    forest, (x, y) = Forest(4, 3, trees=4, depth=4), rings(500, 0)
    apart = grow(forest, [sample(x[y == label], y[y == label]) for label in range(4)])
    np.testing.assert_equal(apart, grow(forest, [sample(x, y)]))


def test_one_tree_matches_scikit_learn_on_the_same_bins():
    x, y = rings(2000, 0)
    x, forest = x[:, :1], Forest(1, 3, trees=1, depth=3, bins=32)
    binned = np.floor((x + 1) * 16)
    tree = DecisionTreeClassifier(criterion="entropy", max_depth=3).fit(binned, y)
    shares = np.exp(forest.logits(x, grow(forest, [sample(x, y)])))
    np.testing.assert_allclose(shares, tree.predict_proba(binned), atol=1e-3)


def test_it_stops_once_the_leaves_are_pure():
    forest, (x, _) = Forest(1, 2, trees=2, depth=5), rings(100, 0)
    site, start = sample(x[:, :1], (x[:, 0] > 0).astype(int)), forest.start()
    assert not forest.finished(start)
    assert forest.finished(forest.absorb(forest.count(site, start) / UNIT, start, 0))


def test_no_rows_give_even_odds():
    forest, (x, y) = Forest(4, 3, trees=2, depth=2), rings(5, 0)
    logits = forest.logits(x, grow(forest, [sample(x[:0], y[:0])]))
    np.testing.assert_allclose(np.exp(logits), 1 / 3)


SMALL = Forest(4, 3, trees=2, depth=3, bins=4)
ANYTHING = st.floats() | st.integers(-2, 5).map(float)


@given(
    st.fixed_dictionaries(
        {name: arrays(float, v.shape, elements=ANYTHING) for name, v in SMALL.start().items()}
    ),
    arrays(np.float32, (3, 4), elements=st.floats(width=32)),
)
def test_any_parameters_keep_a_patient_within_the_stated_bounds(parameters, x):
    counts = SMALL.count(sample(x, np.array([0, 2, 2])), parameters) / (3 * UNIT)
    assert counts.shape == (SMALL.size,)
    assert 0 <= counts.min() <= counts.max() <= SMALL.reach
    for norm in (1, 2):
        assert np.linalg.norm(counts, norm) <= SMALL.sensitivity(norm) + 1e-9
    assert np.isfinite(SMALL.logits(x, parameters)).all()
    SMALL.finished(parameters)


def test_the_sensitivity_is_reached():
    counts = SMALL.count(sample(*rings(1, 0)), SMALL.start()) / UNIT
    for norm in (1, 2):
        assert np.linalg.norm(counts, norm) == pytest.approx(SMALL.sensitivity(norm))


def test_depth_does_not_grow_the_vector():
    assert Forest(147, 5, depth=16).size <= LARGEST_SIZE


@pytest.mark.parametrize(
    "settings", [{"trees": 0}, {"depth": 10**9}, {"bins": 1}, {"trees": 1000, "bins": 256}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(WardsumError, match="forest's"):
        Forest(16, 2, **settings)
