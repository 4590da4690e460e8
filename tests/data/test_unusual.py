import numpy as np
import pytest

from jaxft.data.table import Table
from jaxft.data.unusual import find_usual_ranges


def find_ranges(x, *, categorical=False):
    return find_usual_ranges(Table(x, np.zeros(len(x)), np.full(x.shape[1], categorical)))


@pytest.mark.parametrize("distribution", ["normal", "exponential", "lognormal"])
def test_fresh_values_from_training_distribution_are_rarely_unusual(distribution):
    sample = getattr(np.random.default_rng(0), distribution)
    low, high = find_ranges(sample(size=(150, 200))).T
    fresh = sample(size=(5000, 200))
    assert np.mean((fresh < low) | (fresh > high)) < 3e-4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([20, 55, 90, np.nan], [-85, 195]),
        ([0, 0, 0, 8], [-2, 32]),
        ([5, 5], [5, 5]),
        ([1, 2, 3, np.inf], [-2, np.inf]),
        ([-1e308, 0, 1e308], [-np.inf, np.inf]),
        ([np.nan, np.nan], [np.nan, np.nan]),
    ],
)
def test_usual_range_follows_each_tail(values, expected):
    np.testing.assert_array_equal(find_ranges(np.array(values, float)[:, None]), [expected])


def test_usual_range_of_category_spans_its_codes():
    ranges = find_ranges(np.array([[0.0], [1], [4]]), categorical=True)
    np.testing.assert_array_equal(ranges, [[0, 4]])
