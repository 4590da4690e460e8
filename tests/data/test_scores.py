"""The cross-fitted scores of the derived views."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

from jaxft import Table
from jaxft.data.scores import fit_scores
from tests.data.test_derived import make_table


def make_ring_table(row_count, seed):
    """No line separates the classes."""
    x = np.random.default_rng(seed).normal(size=(row_count, 2))
    return Table(x, (np.linalg.norm(x, axis=1) > 1.2).astype(int), np.zeros(2, bool))


def compute_correlation(scores, y):
    return abs(np.corrcoef(scores[:, 0], y)[0, 1])


def test_scores_predict_new_rows():
    queries = make_table(seed=1)
    scores = fit_scores(make_table(), 0)
    assert compute_correlation(scores.predict(queries.x), queries.y) > 0.8


def test_context_scores_do_not_reveal_random_labels():
    table = make_table(300, 150)
    table = replace(table, y=np.random.default_rng(1).permutation(table.y))
    scores = fit_scores(table, 0)
    assert compute_correlation(scores.predict(table.x), table.y) > 0.5
    assert compute_correlation(scores.context, table.y) < 3 / np.sqrt(len(table))


def test_equal_rows_get_equal_scores_whatever_their_labels():
    table = make_table(60)
    doubled = table.concatenate_rows(replace(table, y=np.roll(table.y, 1)))
    np.testing.assert_allclose(*np.split(fit_scores(doubled, 0).context, 2), atol=1e-12)


def test_context_scores_do_not_reveal_the_label_of_a_group():
    rng = np.random.default_rng(0)
    groups = np.arange(600) // 6
    x = rng.normal(size=(100, 120))[groups] + rng.normal(0, 0.01, (600, 120))
    table = Table(x, rng.integers(2, size=100)[groups], np.zeros(120, bool))
    assert compute_correlation(fit_scores(table, 0).context, table.y) > 0.9
    scores = fit_scores(replace(table, groups=groups), 0)
    assert compute_correlation(scores.context, table.y) < 3 / np.sqrt(100)


@pytest.mark.parametrize("row_count", [200, 1500])
def test_scores_follow_a_nonlinear_boundary_unless_the_rows_have_times(row_count):
    table = make_ring_table(row_count, 0)
    queries = make_ring_table(500, 1)
    scores = fit_scores(table, 0)
    assert compute_correlation(scores.context, table.y) > 0.8
    assert compute_correlation(scores.predict(queries.x), queries.y) > 0.8
    scores = fit_scores(replace(table, times=np.arange(row_count)), 0)
    assert compute_correlation(scores.predict(queries.x), queries.y) < 0.2


def test_column_relevance_does_not_reveal_random_labels_of_a_wide_table():
    correlations = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        table = Table(rng.normal(size=(100, 500)), rng.integers(2, size=100), np.zeros(500, bool))
        correlations.append(compute_correlation(fit_scores(table, 0).context, table.y))
    # Weighting every column by its statistic gives about 0.4.
    assert np.mean(correlations) < 0.25


@pytest.mark.parametrize("feature_count", [2, 20])
def test_linear_scores_equal_those_of_refitted_ridge_regressions(feature_count, monkeypatch):
    monkeypatch.setattr("jaxft.data.scores.LINEAR_PENALTIES", [3.0])
    rng = np.random.default_rng(0)
    x = scale(rng.normal(size=(60, feature_count)))
    y = scale(x[:, 0] + rng.normal(size=60))
    folds = np.arange(60) % 10
    table = Table(x, y, np.zeros(feature_count, bool), groups=folds, times=np.arange(60))
    expected = cross_val_predict(Ridge(3, fit_intercept=False), x, y, cv=PredefinedSplit(folds))
    np.testing.assert_allclose(abs(fit_scores(table, 0).context[:, 0]), abs(expected), atol=1e-9)
