"""Views with derived columns, and their samples of a large context."""

import numpy as np
import pytest

from jaxft import Table
from jaxft.data.derived import fit_category_ranks
from jaxft.data.preprocessing import DEFAULT_OPTIONS, View

VIEWS = DEFAULT_OPTIONS.list_untuned_views()


def make_table(row_count=200, feature_count=4, seed=0):
    """The last column is a category, and the label depends on it and on the first two."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, feature_count))
    x[:, -1] = rng.integers(4, size=row_count)
    y = x[:, 0] - x[:, 1] + np.array([3, -1, 1, -3])[x[:, -1].astype(int)] > 0
    return Table(x, y.astype(int), np.arange(feature_count) == feature_count - 1)


def test_categories_are_ranked_by_target_only_if_they_have_enough_rows():
    [rank] = fit_category_ranks(make_table(400)).values()
    # Code 7 is unseen.
    assert rank(np.array([3.0, 1, 2, 0, 7])).tolist() == [0, 1, 2, 3, 1.5]
    assert not fit_category_ranks(make_table(40))


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_view_transforms_each_query_alone(view):
    table = make_table()
    queries = make_table(5, seed=1).x
    queries[0] = 1e300, np.nan, -np.inf, 9
    context, transform = view.fit(table)
    assert context.shape == (len(table), view.count_features(table)) == (200, 8)
    assert np.isfinite(context).all()
    np.testing.assert_allclose(transform(queries)[1:], transform(queries[1:]), atol=1e-6)


@pytest.mark.parametrize("is_categorical", [False, True])
@pytest.mark.parametrize("value", [1.0, np.nan])
@pytest.mark.parametrize("y", [[0, 1, 2], [2.5, 2.5, 2.5], [0]], ids=str)
def test_views_accept_tables_without_information(y, value, is_categorical):
    table = Table(np.full((len(y), 4), value), np.array(y), np.full(4, is_categorical))
    for view in VIEWS:
        context, transform = view.fit(table)
        assert context.shape[1] <= view.count_features(table)
        np.testing.assert_allclose(transform(table.x), context, atol=1e-6)


def test_derived_views_keep_their_meaning():
    """Saved runs store only a view's number."""
    table = make_table()
    outputs = [view.fit(table).transform(np.array([[0.5, -1, 2, 1]]))[0] for view in VIEWS]
    assert [view.number for view in VIEWS] == [300, 301, 302, 303]
    np.testing.assert_allclose(
        np.array(outputs) @ np.arange(1, 9), [21.96970, 19.36645, 24.99944, 21.89335], rtol=1e-5
    )


def test_views_sample_different_rows_and_every_class():
    table = make_table(1000)
    table.y[777] = 2
    samples = [View(index).sample_context(table, 200) for index in range(4)]
    assert all(len(set(sample)) == 200 and 777 in sample for sample in samples)
    assert len(np.unique(samples)) == 3 + 4 * 197
    np.testing.assert_array_equal(View(1).sample_context(table, 1000), np.arange(1000))
