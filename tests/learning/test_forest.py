from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import wardsum as ws
from tests.learning import trees
from tests.learning.trees import FEATURES, frames, table, task_of
from wardsum.errors import WardsumError
from wardsum.learning.methods import arithmetic
from wardsum.learning.methods.method import Rules, Setup
from wardsum.learning.methods.releases import Total
from wardsum.learning.methods.trees.forest import LARGEST_SIZE, Forest
from wardsum.learning.rows import Rows

UNIT = 8
AS_THEY_ARE = SimpleNamespace(outputs=lambda rows, reuse: rows.x)


def forest_of(features, classes, min_cell=0, **settings):
    task = SimpleNamespace(classes=tuple(range(classes)))
    setup = Setup(task, has_code=True, rules=Rules(min_cell=min_cell))
    return Forest(features=features, **settings).within(setup)


def sample(x, y):
    each = np.arange(len(y))
    return Rows(x, y, pd.DataFrame(index=each), each, False, each * 0.0, each, unit=UNIT)


def rings(rows, seed):
    """Three classes by distance from the origin, and two features that say nothing."""
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 4)).astype(np.float32)
    return x, np.digitize(np.hypot(x[:, 0], x[:, 1]), [0.6, 0.95])


def grown_once(forest, sites, state):
    sums = sum(forest.measure(site, state, AS_THEY_ARE) for site in sites) / UNIT
    return state | forest.absorb(Total(sums), state)


def grow(forest, sites):
    state = start = forest.start()
    for _ in range(forest.rounds):
        state = grown_once(forest, sites, state)
    assert forest.finished(state)
    assert {k: v.shape for k, v in state.items()} == {k: v.shape for k, v in start.items()}
    return start | forest.disclose(state)


@pytest.mark.parametrize("min_cell", [0, 5])
def test_it_learns_a_curved_boundary_as_scikit_learn_does(min_cell):
    forest = forest_of(4, 3, min_cell, trees=10, rounds=7, bins=16)
    training, (x, y) = rings(3000, 0), rings(1000, 1)
    logits = forest.outputs(x, grow(forest, [sample(*training)]))
    peer = RandomForestClassifier(10, max_depth=7, criterion="entropy", random_state=0)
    peer.fit(np.floor(training[0] * 8), training[1])
    assert (logits.argmax(1) == y).mean() > peer.score(np.floor(x * 8), y) - 0.02
    assert np.exp(logits).sum(1) == pytest.approx(1)


def test_sites_with_one_class_each_grow_the_pooled_forest():
    forest, (x, y) = forest_of(4, 3, 5, trees=4, rounds=4), rings(500, 0)
    apart = grow(forest, [sample(x[y == label], y[y == label]) for label in range(4)])
    np.testing.assert_equal(apart, grow(forest, [sample(x, y)]))


@pytest.mark.parametrize(("min_cell", "error"), [(0, 1e-3), (150, 1 / 16)])
def test_one_tree_matches_scikit_learn_on_the_same_bins(min_cell, error):
    x, y = rings(2000, 0)
    x, forest = x[:, :1], forest_of(1, 3, min_cell, trees=1, rounds=3, bins=32)
    binned, leaf = np.floor((x + 1) * 16), max(min_cell, 1)
    tree = DecisionTreeClassifier(criterion="entropy", max_depth=3, min_samples_leaf=leaf)
    shares = np.exp(forest.outputs(x, grow(forest, [sample(x, y)])))
    np.testing.assert_allclose(shares, tree.fit(binned, y).predict_proba(binned), atol=error)


def test_it_stops_once_the_leaves_are_pure():
    forest, (x, _) = forest_of(1, 2, trees=2, rounds=5), rings(100, 0)
    site, start = sample(x[:, :1], (x[:, 0] > 0).astype(int)), forest.start()
    assert not forest.finished(start)
    assert forest.finished(grown_once(forest, [site], start))


def test_no_rows_give_even_odds():
    forest, (x, y) = forest_of(4, 3, trees=2, rounds=2), rings(5, 0)
    logits = forest.outputs(x, grow(forest, [sample(x[:0], y[:0])]))
    np.testing.assert_allclose(np.exp(logits), 1 / 3)


SMALL = forest_of(4, 3, trees=2, rounds=3, bins=4)
ANYTHING = st.floats() | st.integers(-2, 5).map(float)


@given(
    st.fixed_dictionaries(
        {
            name: arrays(v.dtype, v.shape, elements=ANYTHING if v.dtype == float else None)
            for name, v in SMALL.start().items()
        }
    ),
    arrays(np.float32, (3, 4), elements=st.floats(width=32)),
)
def test_any_state_keeps_a_patient_within_the_stated_bounds(state, x):
    counts = SMALL.measure(sample(x, np.array([0, 2, 2])), state, AS_THEY_ARE) / (3 * UNIT)
    assert counts.shape == (SMALL.release().size,)
    assert 0 <= counts.min() <= counts.max() <= SMALL.release().reach
    assert np.isfinite(SMALL.outputs(x, state)).all()
    SMALL.finished(state)


def test_it_takes_a_tables_levels_and_missing_values():
    training, new = frames(3, 600), table(2000, 9)
    grown = trees.grow(ws.models.RandomForest(trees=20, depth=6), task_of("ill"), training)
    peer = RandomForestClassifier(20, max_depth=6, criterion="entropy", random_state=0)
    pooled = pd.concat(training)
    peer.fit(pd.get_dummies(pooled[FEATURES]), pooled.ill)
    reference = peer.score(pd.get_dummies(new[FEATURES]), new.ill)
    assert (grown.outputs(new).argmax(1) == new.ill).mean() > reference - 0.02


def test_depth_does_not_grow_the_vector():
    assert forest_of(147, 5, rounds=16).release().size <= LARGEST_SIZE


@pytest.mark.parametrize("settings", [{"trees": 0}, {"rounds": 10**9}, {"bins": 1}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(WardsumError, match="Forest"):
        forest_of(16, 2, **settings)


def test_too_wide_a_forest_is_refused():
    assert "fewer trees" in forest_of(16, 2, trees=1000, bins=256).problems()[0]


@given(st.floats(1e-300, 1e300))
def test_the_portable_logarithm_is_the_usual_one(value):
    assert arithmetic.log(np.array([value])) == pytest.approx(np.log(value), rel=1e-14, abs=1e-15)
