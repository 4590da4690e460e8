"""The estimators within scikit-learn: its checks, pipelines, searches and cross-validation."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxft import FinetunedClassifier, FinetunedRegressor, load_model
from tests.tables import make_churn_frame, make_price_data

UNTUNED_OPTIONS = {"generator": "raw", "steps": 0, "verbose": False}
ESTIMATORS = [
    estimator_type("mini", **UNTUNED_OPTIONS)
    for estimator_type in (FinetunedClassifier, FinetunedRegressor)
]
load_cached_model = cache(load_model)


@parametrize_with_checks(ESTIMATORS)
def test_estimator_checks_pass_with_linear_network(estimator, check, linear_network, monkeypatch):
    monkeypatch.setattr("jaxft.finetuning.inputs.load_model", load_cached_model)
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(ESTIMATORS)
def test_estimator_checks_pass_with_real_network(estimator, check, request):
    # Only the checks of a score need pre-trained weights.
    if not check.func.__name__.endswith(("_train", "_classes")):
        request.getfixturevalue("stub_models")
    check(estimator)


@pytest.fixture(params=["classifier", pytest.param("regressor", marks=pytest.mark.slow)])
def estimator_and_data(request, tiny_checkpoint, tiny_regressor):
    options = UNTUNED_OPTIONS | {"steps": 40, "learning_rate": 5e-3}
    if request.param == "regressor":
        return FinetunedRegressor(tiny_regressor, **options), *make_price_data(180)
    x = make_churn_frame(180).drop(columns="churn")
    return FinetunedClassifier(tiny_checkpoint, **options), x, x.spend > 20


@pytest.mark.slow
def test_grid_search_over_pipeline_selects_tuning(estimator_and_data):
    estimator, x, y = estimator_and_data
    pipeline = make_pipeline(SimpleImputer(strategy="constant"), estimator)
    parameter_name = f"{pipeline.steps[-1][0]}__steps"
    search = GridSearchCV(
        pipeline, {parameter_name: np.array([0, 40])}, cv=3, error_score="raise", refit=False
    )
    search.fit(x.fillna({"plan": "none given"}).fillna(0), y)
    assert search.best_params_ == {parameter_name: 40}
    assert search.best_score_ > 0.4


def test_cross_validation_accepts_polars_and_routes_groups(estimator_and_data):
    estimator, x, y = estimator_and_data
    groups = np.arange(180) // 3
    options = {"cv": GroupKFold(3), "error_score": "raise"}
    estimator.set_params(steps=10, groups="shop")
    expected = cross_val_score(estimator, x.assign(shop=groups), y, groups=groups, **options)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator.set_params(groups=None).set_fit_request(groups=True)
        x = pl.from_pandas(x)
        y = pl.from_pandas(pd.Series(y))
        scores = cross_val_score(estimator, x, y, params={"groups": groups}, **options)
    np.testing.assert_allclose(scores, expected)
