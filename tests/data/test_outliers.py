import numpy as np
import pytest

from jaxft.data.outliers import FEATURE_FENCE, Bounds, clip_table, find_bounds
from jaxft.data.preprocessing import FIRST_ROBUST_VIEW, View
from jaxft.data.table import Table
from tests.tables import make_numeric_table

NORMAL = np.random.default_rng(0).normal(1000, 100, 60)
EXTREME_VALUES = {
    "one high": [999_999],
    "one low": [-99_999],
    "both sides": [999_999, -99_999],
    "two magnitudes": [999_999, 1e300],
    "frequent sentinel": [999_999] * 20,
    "beside missing and infinite": [999_999, np.nan, np.inf],
}


@pytest.mark.parametrize("pattern", EXTREME_VALUES)
@pytest.mark.parametrize("index", range(4))
def test_robust_view_preserves_range_of_inliers(pattern, index):
    x = np.r_[NORMAL, EXTREME_VALUES[pattern]][:, None]
    table = Table(x, np.zeros(len(x), int), np.zeros(1, bool))
    transformed = View(FIRST_ROBUST_VIEW + index).fit(table).transform(x)[:, 0]
    assert np.ptp(transformed[:60]) > 0.6 * np.ptp(transformed[np.isfinite(transformed)])
    np.testing.assert_array_equal(np.isfinite(transformed), np.isfinite(x[:, 0]))


@pytest.mark.parametrize("index", range(8))
def test_robust_view_equals_its_plain_view_without_extreme_values(index):
    table = make_numeric_table()
    robust = View(FIRST_ROBUST_VIEW + index)
    queries = 100 * table.x
    np.testing.assert_array_equal(
        robust.fit(table).transform(queries), View(index).fit(table).transform(queries)
    )
    np.testing.assert_array_equal(
        robust.make_output_codes(3, 10)[0].codes, View(index).make_output_codes(3, 10)[0].codes
    )


@pytest.mark.parametrize(
    "values",
    [
        [],
        [5],
        [0] * 99 + [1],
        [0] * 95 + [1, 2, 3, 4, 6],
        [0, 1] + [1000] * 10,
        [408, 415, 415, 510] * 9,
        [*range(1000), 7000],
        [-1e308, 0, 1e308],
    ],
)
def test_sparse_and_discrete_columns_are_unbounded(values):
    assert find_bounds(np.array(values, float), FEATURE_FENCE) == Bounds()


def test_bounds_are_stable_for_saved_runs():
    bounds = find_bounds(np.r_[np.arange(19.0), 1000], FEATURE_FENCE)
    assert bounds == (-np.inf, pytest.approx(22.25))


def test_clip_table_preserves_heavy_tail_and_clips_sentinel_in_target():
    y = np.random.default_rng(0).lognormal(0, 1.5, 500)
    table = Table(np.zeros((500, 1)), y, np.zeros(1, bool))
    np.testing.assert_array_equal(clip_table(table).y, y)
    y[0] = 999_999
    assert y[1:].max() < clip_table(table).y[0] < 2 * y[1:].max()
