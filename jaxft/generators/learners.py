"""Fixed scikit-learn models that fit in a fraction of a second, as candidates for a teacher."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import softmax
from sklearn.base import clone
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor

from jaxft.data.table import Features, Table
from jaxft.generators.sampling import Preprocessor

# Class probabilities, or the mean of a standardized regression target.
Predictions = Float[np.ndarray, "rows *classes"]
# `learner(training, x)` fits on `training`, and predicts `x` with a column for each class in it.
Learner = Callable[[Table, Features], Predictions]
Encoder = Callable[[Features], Features]

# Each kernel's gamma, times the number of columns, and its ridge penalty.
KERNELS = (
    ("rbf", 0.05, 0.01),
    ("rbf", 0.2, 0.03),
    ("rbf", 0.3, 1.0),
    ("laplacian", 0.3, 0.03),
    ("laplacian", 0.5, 0.5),
)
# Converts kernel ridge's one-hot estimates to logits. The teacher calibrates them.
KERNEL_LOGIT_SCALE = 6
FOREST_TREE_COUNT = 40
# Boosting fits a tree for each class in each iteration, so its iterations share this budget.
BOOSTED_TREE_COUNT = 80
MIN_BOOSTING_ITERATIONS = 15


def make_default_learners(preprocessor: Preprocessor, seed: int) -> list[Learner]:
    """Return a linear model, an MLP, kernel ridge regressions, a forest and boosting."""
    table = preprocessor.table
    output_count = 1 if table.is_regression else len(np.unique(table.y))
    iteration_count = BOOSTED_TREE_COUNT // (output_count if output_count > 2 else 1)
    if table.is_regression:
        linear = RidgeCV()
        types = MLPRegressor, ExtraTreesRegressor, HistGradientBoostingRegressor
    else:
        linear = LogisticRegression()
        types = MLPClassifier, ExtraTreesClassifier, HistGradientBoostingClassifier
    mlp_type, forest_type, boosting_type = types
    mlp = mlp_type(
        hidden_layer_sizes=(32,), solver="lbfgs", alpha=1.0, max_iter=60, random_state=seed
    )
    forest = forest_type(FOREST_TREE_COUNT, max_features=0.5, random_state=seed)  # pyright: ignore[reportArgumentType]
    boosting = boosting_type(
        learning_rate=6 / max(iteration_count, MIN_BOOSTING_ITERATIONS),
        max_iter=iteration_count,
        max_depth=4,
        min_samples_leaf=8,
        max_bins=64,
        random_state=seed,
    )
    trees = [forest, boosting] if iteration_count >= MIN_BOOSTING_ITERATIONS else [forest]
    encode = preprocessor.encode_one_hot
    return [
        *(partial(fit_and_predict, model, encode) for model in (linear, mlp)),
        *(partial(_predict_with_kernel, *kernel, encode) for kernel in KERNELS),
        *(partial(fit_and_predict, model, preprocessor.standardize) for model in trees),
    ]


def fit_and_predict(model: Any, encode: Encoder, training: Table, x: Features) -> Predictions:
    """Fit a copy of the scikit-learn `model` on the encoded `training` rows, and predict `x`."""
    model = clone(model)
    model.fit(encode(training.x), training.y)
    predict = model.predict if training.is_regression else model.predict_proba
    return predict(encode(x))


def _predict_with_kernel(
    kernel: str, gamma: float, penalty: float, encode: Encoder, training: Table, x: Features
) -> Predictions:
    y = training.y
    targets = y if training.is_regression else y[:, None] == np.unique(y)
    mean = targets.mean(axis=0)
    model = KernelRidge(penalty, kernel=kernel, gamma=gamma / x.shape[1])  # pyright: ignore[reportArgumentType]
    estimates = mean + model.fit(encode(training.x), targets - mean).predict(encode(x))
    return estimates if training.is_regression else softmax(KERNEL_LOGIT_SCALE * estimates, axis=1)
