from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.mixture import BayesianGaussianMixture

from jaxft.data.table import Table
from jaxft.generators.base import FitRequest
from jaxft.generators.mixed import Mixed
from jaxft.generators.search_spaces import SEARCH_SPACES, sample_classifier, sample_mixture_model
from tests.tables import encode_table, make_churn_frame, make_numeric_table

SMALL_MIXED = Mixed(mixtures=3, classifiers=6)
REQUEST = FitRequest(rows=100, jobs=1)


@pytest.mark.parametrize(
    "generator",
    [SMALL_MIXED, pytest.param(Mixed(), marks=pytest.mark.slow)],
    ids=["small", "default"],
)
def test_labels_follow_a_known_boundary_on_new_rows(generator):
    x = np.random.default_rng(0).normal(size=(300, 3)) * [1, 100, 1] + [0, 5000, 0]

    def compute_labels(x):
        return (x[:, 0] + (x[:, 1] - 5000) / 100 > 0).astype(int)

    sampler = generator.fit(Table(x, compute_labels(x), np.zeros(3, bool)), REQUEST)

    accuracies = [np.mean(table.y == compute_labels(table.x)) for table in sampler.tables]
    assert np.median(accuracies) > 0.9
    synthetic_x = np.vstack([table.x for table in sampler.tables])
    assert np.isin(synthetic_x[:, 0], x[:, 0]).mean() < 0.05
    np.testing.assert_allclose(synthetic_x.std(axis=0), x.std(axis=0), rtol=0.15)


def test_rows_match_the_data_support_only_if_requested():
    frame = make_churn_frame(200)
    real = encode_table(frame.drop(columns="churn"), frame.churn)
    spend, visits, plan = np.vstack([table.x for table in SMALL_MIXED.fit(real, REQUEST).tables]).T

    assert frame.spend.min() <= spend.min() <= spend.max() <= frame.spend.max()
    assert set(plan[~np.isnan(plan)]) == {0, 1, 2}
    assert np.nanmax(visits % 1) == 0
    assert np.isnan(visits).mean() == pytest.approx(frame.visits.isna().mean(), abs=0.04)

    generator = Mixed(mixtures=1, classifiers=1)
    [unprojected] = generator.fit(real.impute_missing(), replace(REQUEST, lifelike=False)).tables
    assert np.isfinite(unprojected.x).all()
    assert len(np.unique(unprojected.x[:, 2])) > 3


def test_failed_mixture_is_retried_and_counted(monkeypatch):
    # With collinear columns, the prior on a full covariance is singular.
    table = make_numeric_table(200, feature_count=4)
    table.x[:, 2:] = table.x[:, [1]]
    space = SEARCH_SPACES[BayesianGaussianMixture]
    monkeypatch.setitem(space, "reg_covar", (0.0, 1e-4))
    monkeypatch.setitem(space, "covariance_type", ("full",))
    monkeypatch.setitem(space, "n_init", (1,))
    monkeypatch.setitem(space, "max_iter", (20,))

    sampler = Mixed(mixtures=12, classifiers=2).fit(table, REQUEST)

    assert sampler.counts["mixtures_failed"] > 0
    assert all(np.isfinite(table.x).all() for table in sampler.tables)


@pytest.mark.filterwarnings("error")
def test_classifier_that_omits_a_class_is_retried_and_counted():
    table = replace(make_numeric_table(100), y=np.repeat([0, 1, 2], [60, 39, 1]))
    sampler = SMALL_MIXED.fit(table, REQUEST)
    assert sampler.counts["draws_that_lost_a_class"] > 0
    assert [set(table.y) for table in sampler.tables] == [{0, 1, 2}] * 6


def test_tables_depend_on_seed_but_not_on_jobs():
    def fit_tables(**changes):
        generator = Mixed(mixtures=2, classifiers=3)
        sampler = generator.fit(make_numeric_table(), replace(REQUEST, **changes))
        return [vars(table) for table in sampler.tables]

    expected = fit_tables()
    np.testing.assert_equal(fit_tables(jobs=2), expected)
    assert not np.array_equal(fit_tables(seed=1)[0]["x"], expected[0]["x"])


def test_sampled_hyperparameters_are_valid_and_cover_the_search_spaces():
    rng = np.random.default_rng(0)
    mixtures = [sample_mixture_model(rng) for _ in range(500)]
    classifiers = [sample_classifier(2, rng) for _ in range(500)]
    for model in mixtures + classifiers:
        model._validate_params()
    assert {mixture.n_components for mixture in mixtures} == set(range(1, 31))
    assert len({type(classifier) for classifier in classifiers}) == 5
    assert np.median([mixture.tol for mixture in mixtures]) == pytest.approx(1e-3, rel=0.6)


@pytest.mark.parametrize("class_count", [5, 6, 100])
def test_boosting_tree_count_does_not_grow_beyond_five_classes(class_count):
    rng = np.random.default_rng(0)
    models = [sample_classifier(class_count, rng) for _ in range(500)]
    max_iterations = max(
        model.max_iter for model in models if isinstance(model, HistGradientBoostingClassifier)
    )
    assert max_iterations * class_count == pytest.approx(5000, rel=0.1)
