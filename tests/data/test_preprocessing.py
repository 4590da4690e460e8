import numpy as np
import pytest

from jaxft.data.episodes import Episodes, EpisodeShape
from jaxft.data.preprocessing import View, fit_quantile_transform, fit_soft_clip_transform
from jaxft.data.table import Table
from jaxft.generators.base import TableSampler
from tests.tables import make_numeric_table

VIEWS = [View(number) for number in range(8)]


def test_view_numbers_are_stable_for_saved_runs():
    x = np.array([[0.0, 0, 0], [1, 1, 1], [10, 4, 2]])
    table = Table(x, np.arange(3), np.array([False, False, True]))
    middle_rows = [view.fit(table).transform(x)[1] for view in VIEWS[:4]]
    expected = [[0.1, 0.25, 0.5], [0.5, 0.5, 0.5], [0.5, 0.25, 0.1], [0.5, 0.5, 0.5]]
    np.testing.assert_allclose(middle_rows, expected, atol=1e-6)
    codes = [view.make_output_codes(3, 10)[0].codes.tolist() for view in VIEWS[:4]]
    assert codes == [[0, 1, 2], [2, 1, 0], [2, 0, 1], [0, 2, 1]]


def test_views_balance_binary_class_orders_for_each_transform():
    for views in (VIEWS[::2], VIEWS[1::2]):
        assert sum(view.make_output_codes(2, 10)[0].codes[0] for view in views) == 2


def test_quantile_transform_averages_ties_and_saturates_outside_observed_range():
    values = fit_quantile_transform(np.array([1.0, 1, 2, 100]))(np.array([-5, 1, 1.5, 2, 99]))
    np.testing.assert_allclose(values, [0.25, 0.25, 0.4375, 0.625, 0.8724], atol=1e-4)


def test_soft_clip_is_monotonic_and_reduces_outliers():
    observed = np.append(np.random.default_rng(0).normal(size=500), 1e6)
    clipped = fit_soft_clip_transform(observed)(np.array([0.0, 1, 1e3, 1e6]))
    assert clipped[1] - clipped[0] == pytest.approx(1, abs=0.05)
    assert 12 < clipped[2] < clipped[3] < 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("view", VIEWS)
def test_view_preserves_nonfinite_values_and_creates_none(view):
    table = make_numeric_table(200)
    table.x[::3, 0] = np.nan
    table.x[:, 1] = np.nan
    table.x[:, 2] = 7
    table.x[5, 3] = np.inf
    table.x[:2, 4] = 1.7e308
    features = view.fit(table).transform(table.x)
    assert (np.isnan(features).sum(), np.isinf(features).sum()) == (np.isnan(table.x).sum(), 1)


@pytest.mark.parametrize("view", VIEWS)
def test_episode_uses_same_class_codes_for_context_and_queries(view):
    y = np.arange(80) % 3
    table = Table(y[:, None] * 1.0, y, np.zeros(1, bool))
    shape = EpisodeShape(row_count=80, feature_count=1, class_count=10)
    episode = Episodes(TableSampler((table,)), shape, 0, view)(0)
    for x, codes in (
        (episode.x_context, episode.y_context),
        (episode.x_query, episode.y_query.argmax(1)),
    ):
        labels = (2 * x[:, 0]).round().astype(int)
        np.testing.assert_array_equal(codes, view.make_output_codes(3, 10)[0].codes[labels])


@pytest.mark.parametrize("view", VIEWS[:3])
@pytest.mark.parametrize("class_count", [11, 25, 100])
def test_output_codes_give_each_class_its_own_output_exactly_once(view, class_count):
    output_codes = view.make_output_codes(class_count, 10)
    assert (sum(output_code.class_mask for output_code in output_codes) == 1).all()
    for codes, class_mask in output_codes:
        assert set(codes) == set(range(class_mask.sum() + 1)) <= set(range(10))
        assert (np.bincount(codes)[codes[class_mask]] == 1).all()
