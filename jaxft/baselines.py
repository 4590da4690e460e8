"""The classical baselines: a constant, a linear model and gradient boosting."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from jaxft.data.outliers import clip_features, clip_target, find_feature_bounds
from jaxft.data.scalers import fit_min_max_scaler
from jaxft.data.splits import permute_with_class_coverage
from jaxft.data.table import Features, Table, compute_mean_and_std
from jaxft.generators.parallel import limit_threads_and_warnings
from jaxft.metrics import Predictions, convert_means_to_predictions, log_loss, rmse

# Returns class probabilities, of shape (rows, classes), or means, of shape (rows, 1).
PredictFunction = Callable[[Features], np.ndarray]
ALPHAS = (100.0, 10.0, 1.0, 0.1, 0.01)
MAX_BOOSTING_ITERATIONS = 1000
MAX_BOOSTING_CATEGORIES = 255
# Of the linear model in a run's verdict. The penalty is scikit-learn's default.
VERDICT_ALPHA = 1.0
MAX_VERDICT_ROWS = 10_000


def predict_baselines(
    table: Table, splits: Sequence[tuple[Table, Features]]
) -> dict[str, Predictions]:
    """Predict with a verdict's two baselines. In a regression, they have no density.

    Args:
        table: Its class frequencies or its mean are the constant.
        splits: Pairs of training rows for the linear model, and rows to predict from them.

    Returns:
        "linear" and "constant", each with the rows of all the splits.
    """
    with limit_threads_and_warnings():
        linear = np.vstack([_predict_linear(training, x) for training, x in splits])
    if table.is_regression:
        constant = np.full(len(linear), compute_mean_and_std(table.y)[0])
        return {
            "linear": convert_means_to_predictions(linear[:, 0]),
            "constant": convert_means_to_predictions(constant),
        }
    return {"linear": linear, "constant": np.full(linear.shape, np.bincount(table.y) / len(table))}


def _predict_linear(training: Table, x: Features) -> np.ndarray:
    """Clip and rescale as for the network, so that an extreme value handicaps neither."""
    order = permute_with_class_coverage(training.strata, np.random.default_rng(0))
    training = training.take(order[:MAX_VERDICT_ROWS])
    bounds = find_feature_bounds(training)
    training_x = clip_features(training.x, bounds)
    rescale = fit_min_max_scaler(training_x)
    y = clip_target(training)
    mean, std = compute_mean_and_std(y) if training.is_regression else (0, 1)
    if training.is_regression:
        y = (y - mean) / (std or 1)
    predict = fit_penalized_linear_model(
        replace(training, x=rescale(training_x), y=y), VERDICT_ALPHA
    )
    return mean + std * predict(rescale(clip_features(x, bounds)))


def fit_linear_model(training: Table, validation: Table, seed: int) -> PredictFunction:
    """Select the L2 penalty on `validation`, then refit on both tables. `seed` has no effect."""
    loss_function = rmse if training.is_regression else log_loss

    def compute_validation_loss(alpha: float) -> float:
        predict = fit_penalized_linear_model(training, alpha)
        return loss_function(predict(validation.x), validation.y)

    best_alpha = min(ALPHAS, key=compute_validation_loss)
    return fit_penalized_linear_model(training.concatenate_rows(validation), best_alpha)


def fit_penalized_linear_model(table: Table, alpha: float) -> PredictFunction:
    """Fit ridge or logistic regression with the L2 penalty `alpha`, on one-hot categories."""
    numeric_pipeline = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    transformer = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), table.categorical),
        (numeric_pipeline, ~table.categorical),
    )
    model = Ridge() if table.is_regression else LogisticRegression(max_iter=5000)
    return _fit_model(make_pipeline(transformer, model.set_params(alpha=alpha)), table)


def fit_gradient_boosting(training: Table, validation: Table, seed: int) -> PredictFunction:
    """Select the number of iterations on `validation`, then refit on both tables."""
    is_low_cardinality = np.nan_to_num(training.x).max(axis=0) < MAX_BOOSTING_CATEGORIES
    model_type = (
        HistGradientBoostingRegressor if training.is_regression else HistGradientBoostingClassifier
    )
    model = model_type(random_state=seed)
    model.set_params(
        categorical_features=training.categorical & is_low_cardinality,
        max_iter=MAX_BOOSTING_ITERATIONS,
        early_stopping=True,
    )
    model.fit(
        _mask_infinite(training.x),
        training.y,
        X_val=_mask_infinite(validation.x),
        y_val=validation.y,
    )
    # Score 0 precedes the first iteration, so a score's index is its number of iterations.
    model.set_params(max_iter=max(1, np.argmax(model.validation_score_)), early_stopping=False)
    return _fit_model(model, training.concatenate_rows(validation))


def _fit_model(model: Any, table: Table) -> PredictFunction:
    model.fit(_mask_infinite(table.x), table.y)
    predict = model.predict if table.is_regression else model.predict_proba
    return lambda x: predict(_mask_infinite(x)).reshape(len(x), -1)


def _mask_infinite(x: Features) -> Features:
    return np.where(np.isinf(x), np.nan, x)


BASELINES = {
    "classification": {
        "logistic regression": fit_linear_model,
        "gradient boosting": fit_gradient_boosting,
    },
    "regression": {
        "ridge regression": fit_linear_model,
        "gradient boosting": fit_gradient_boosting,
    },
}
