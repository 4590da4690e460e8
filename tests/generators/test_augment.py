from collections import Counter

import numpy as np
import pytest

from jaxft import InputError, Table
from jaxft.generators.augment import Augment
from jaxft.generators.base import FitRequest
from jaxft.generators.sampling import discretize

ROW_COUNT = 200
FEATURE_COUNT = 7
# Feature j lies between j + 10 and j + 11, so a value identifies its column.
X = np.random.default_rng(0).random((ROW_COUNT, FEATURE_COUNT)) + np.arange(FEATURE_COUNT) + 10
TABLE = Table(X, np.arange(ROW_COUNT) % 3, np.zeros(FEATURE_COUNT, bool))
ROW_INDEX_BY_VALUE = {value: index for index in range(ROW_COUNT) for value in X[index]}


def make_samples(table=TABLE, **rules):
    sampler = Augment(**rules).fit(table, FitRequest(rows=ROW_COUNT))
    rng = np.random.default_rng(0)
    return [sampler.sample(rng, ROW_COUNT) for _ in range(400)]


def get_row_indices(sample):
    return [ROW_INDEX_BY_VALUE[value] for value in sample.x[:, 0]]


def get_original_target_role(sample):
    if sample.x[0, -1] < 10:
        return "feature"
    original_y = discretize(TABLE.y[get_row_indices(sample)], sample.y.max() + 1, categorical=True)
    return "target" if np.array_equal(sample.y, original_y) else "absent"


def test_sample_sizes_span_their_ranges():
    samples = make_samples()
    # Half to all of the eight columns, of which one becomes the target.
    assert {sample.x.shape[1] for sample in samples} == {3, 4, 5, 6, 7}
    assert {len(set(sample.y)) for sample in samples} == set(range(2, 11))
    assert ROW_COUNT / 2 <= min(map(len, samples)) < 0.6 * ROW_COUNT
    assert all(len(set(get_row_indices(sample))) == len(sample) for sample in samples)


def test_new_target_is_a_binned_column_that_is_not_a_feature():
    for sample in make_samples(include_target="never"):
        x = X[get_row_indices(sample)]
        feature_indices = set(sample.x[0].astype(int) - 10)
        monotonic_indices = [
            index
            for index in range(FEATURE_COUNT)
            if (np.diff(sample.y[x[:, index].argsort()]) >= 0).all()
        ]
        assert len(monotonic_indices) == 1
        assert monotonic_indices[0] not in feature_indices
        assert np.ptp(np.bincount(sample.y)) <= 1


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, {"feature", "target", "absent"}),
        ({"include_target": "always"}, {"feature", "target"}),
        ({"include_target": "never"}, {"absent"}),
        ({"reuse_target": "always"}, {"target"}),
        ({"reuse_target": "never"}, {"feature", "absent"}),
        ({"include_target": "always", "reuse_target": "never"}, {"feature"}),
    ],
)
def test_rules_set_the_role_of_the_original_target(rules, expected):
    assert set(map(get_original_target_role, make_samples(**rules))) == expected


def test_discretize_keeps_frequent_categories_and_merges_the_others():
    values = np.repeat([5.0, 6, 7, 8, 9], [1, 30, 2, 20, 3])
    codes = discretize(values, 3, categorical=True)
    assert sorted(Counter(codes).values()) == [6, 20, 30]
    assert len(set(codes[np.isin(values, [5, 7, 9])])) == 1


def test_discretize_splits_a_mostly_zero_column_into_two_classes():
    values = np.r_[np.zeros(900), np.arange(1, 101)]
    assert Counter(discretize(values, 2, categorical=False)) == {0: 900, 1: 100}


def test_new_target_has_no_missing_values_and_is_not_constant():
    x = X[:, :3].copy()
    x[::2, 1] = np.nan
    x[:, 2] = 12
    samples = make_samples(Table(x, TABLE.y, np.zeros(3, bool)))
    assert all(len(set(sample.y)) > 1 for sample in samples)
    assert min(map(len, samples)) < ROW_COUNT / 2


@pytest.mark.parametrize(
    "rules", [{"include_target": "never", "reuse_target": "always"}, {"reuse_target": "yes"}]
)
def test_fit_rejects_invalid_rules(rules):
    with pytest.raises(InputError, match="reuse_target"):
        make_samples(**rules)
