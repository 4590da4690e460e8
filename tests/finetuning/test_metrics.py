"""Metrics and their confidence intervals, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from jaxft.metrics import (
    compute_metric_interval,
    compute_paired_interval,
    compute_proportion_interval,
    compute_row_aucs,
)


def test_auc_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 200, p=[0.6, 0.3, 0.1])
    probabilities = softmax(np.eye(3)[y] + rng.integers(3, size=(200, 3)), axis=1)
    assert compute_row_aucs(probabilities, y).mean() == pytest.approx(
        roc_auc_score(y, probabilities, multi_class="ovr")
    )
    assert np.isnan(compute_row_aucs(probabilities, np.zeros(200, int))).all()


def test_paired_interval_matches_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 12))
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert compute_paired_interval(first, second)[1:] == pytest.approx(expected)


def test_auc_difference_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    # Two unit normal distributions whose means differ by d have an AUC of Phi(d / sqrt 2).
    true_difference = stats.norm.cdf(1.5 / np.sqrt(2)) - stats.norm.cdf(1 / np.sqrt(2))

    def is_covered():
        y = (rng.random(200) < 0.25).astype(int)
        noise = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 200).T
        better, worse = (np.c_[-scores, scores] for scores in noise + np.outer([1.5, 1], y))
        interval = compute_paired_interval(compute_row_aucs(better, y), compute_row_aucs(worse, y))
        return interval.low < true_difference < interval.high

    assert 0.92 < np.mean([is_covered() for _ in range(500)]) < 0.98


def test_paired_interval_is_unchanged_by_duplicates_within_groups():
    first, second = np.random.default_rng(0).normal(size=(2, 12))
    actual = compute_paired_interval(first.repeat(5), second.repeat(5), groups=np.arange(60) // 5)
    assert actual == pytest.approx(compute_paired_interval(first, second))


@pytest.mark.parametrize("hit_count", [0, 30, 197, 200])
def test_proportion_interval_matches_wilson(hit_count):
    hits = (np.arange(200) < hit_count).astype(float)
    expected = stats.binomtest(hit_count, 200).proportion_ci(method="wilson")
    assert compute_proportion_interval(hits)[1:] == pytest.approx(expected, abs=1e-3)


def test_repeated_rows_in_groups_do_not_narrow_a_proportion_interval():
    hits = (np.arange(40) < 30).astype(float)
    grouped = compute_proportion_interval(np.tile(hits, 5), np.tile(np.arange(40), 5))
    assert grouped == pytest.approx(compute_proportion_interval(hits))


def test_auc_interval_has_nominal_coverage_with_few_positive_rows():
    rng = np.random.default_rng(0)
    y = (np.arange(120) < 17).astype(int)
    true_auc = stats.norm.cdf(1.5 / np.sqrt(2))
    covered_count = 0
    for _ in range(400):
        scores = rng.normal(1.5 * y)
        _, low, high = compute_metric_interval("auc", np.column_stack([-scores, scores]), y)
        covered_count += low < true_auc < high
    assert covered_count / 400 == pytest.approx(0.95, abs=0.035)
