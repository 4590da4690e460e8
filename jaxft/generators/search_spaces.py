"""The hyperparameter spaces of Bühler et al. (2025), tables 2 and 3."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.mixture import BayesianGaussianMixture
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor


@dataclass(frozen=True)
class Uniform:
    """A uniform or log-uniform distribution on [low, high], over integers if `low` is one."""

    low: float
    high: float
    log: bool = False

    def sample(self, rng: np.random.Generator) -> float:
        """Return one random value."""
        is_integer = isinstance(self.low, int)
        bounds = np.array([self.low, self.high + 1 if is_integer else self.high])
        value = np.exp(rng.uniform(*np.log(bounds))) if self.log else rng.uniform(*bounds)
        return int(value) if is_integer else float(value)


BOOLEANS = (True, False)
CRITERIA = ("gini", "entropy", "log_loss")

SEARCH_SPACES: dict[type, dict[str, Uniform | tuple]] = {
    BayesianGaussianMixture: {
        "n_components": Uniform(1, 30),
        "covariance_type": ("full", "tied", "diag", "spherical"),
        "tol": Uniform(1e-5, 1e-1, log=True),
        "reg_covar": Uniform(1e-7, 1e-4, log=True),
        "max_iter": Uniform(100, 1000),
        "n_init": Uniform(1, 10),
        "init_params": ("kmeans", "random", "random_from_data", "k-means++"),
        "weight_concentration_prior_type": ("dirichlet_process", "dirichlet_distribution"),
        "mean_precision_prior": Uniform(0.1, 10.0),
        "warm_start": BOOLEANS,
    },
    RandomForestClassifier: {
        "n_estimators": Uniform(10, 500, log=True),
        "criterion": CRITERIA,
        "max_depth": Uniform(10, 100, log=True),
        "min_samples_split": Uniform(2, 20),
        "min_samples_leaf": Uniform(1, 10),
        "max_leaf_nodes": Uniform(10, 100),
        "bootstrap": BOOLEANS,
    },
    DecisionTreeClassifier: {
        "criterion": CRITERIA,
        "splitter": ("best", "random"),
        "max_depth": Uniform(5, 100, log=True),
        "min_samples_split": Uniform(2, 20),
        "min_samples_leaf": Uniform(1, 10),
        "max_features": (0.1, 0.25, 0.5, 0.75, 1.0, "sqrt", "log2", None),
    },
    MLPClassifier: {
        "hidden_layer_sizes": Uniform(1, 100),
        "activation": ("relu", "logistic", "tanh"),
        "solver": ("adam", "sgd", "lbfgs"),
        "alpha": Uniform(1e-4, 0.1),
        "batch_size": ("auto", 32, 64, 128),
        "learning_rate": ("constant", "invscaling", "adaptive"),
        "learning_rate_init": Uniform(1e-4, 0.01),
        "max_iter": Uniform(100, 1000),
        "momentum": Uniform(0.5, 0.95),
        "nesterovs_momentum": BOOLEANS,
        "early_stopping": BOOLEANS,
    },
    # Without the paper's `probability`: it changes no predicted label, and is deprecated.
    SVC: {
        "kernel": ("linear", "rbf", "poly", "sigmoid"),
        "C": Uniform(1e-6, 1e6, log=True),
        "degree": Uniform(1, 5),
        "gamma": ("scale", "auto"),
        "coef0": Uniform(-1.0, 1.0),
        "shrinking": BOOLEANS,
        "tol": Uniform(1e-5, 1e-2, log=True),
        "cache_size": Uniform(200.0, 1000.0),
        "class_weight": (None, "balanced"),
        "max_iter": Uniform(100, 1000),
        "break_ties": BOOLEANS,
    },
    HistGradientBoostingClassifier: {
        "learning_rate": Uniform(0.01, 1.0),
        "max_iter": Uniform(50, 1000),
        "max_leaf_nodes": Uniform(5, 100),
        "max_depth": Uniform(3, 15),
        "min_samples_leaf": Uniform(5, 100),
        "l2_regularization": Uniform(0.0, 1.0),
        "max_bins": Uniform(10, 255),
    },
}
# The paper has no regression, so each regressor uses the corresponding classifier's space.
REGRESSORS = {
    RandomForestClassifier: RandomForestRegressor,
    DecisionTreeClassifier: DecisionTreeRegressor,
    MLPClassifier: MLPRegressor,
    SVC: SVR,
    HistGradientBoostingClassifier: HistGradientBoostingRegressor,
}
CLASSIFIERS = tuple(REGRESSORS)
CLASSIFIER_ONLY_PARAMETERS = ("criterion", "class_weight", "break_ties")
# Maximum number of hyperparameter samples to try for one ensemble member.
MAX_FIT_ATTEMPTS = 8
# Boosting fits one tree per class in each iteration, so `max_iter` is reduced for more classes.
MAX_FULLY_BOOSTED_CLASSES = 5


def choose_option[Option](options: Sequence[Option], rng: np.random.Generator) -> Option:
    """Return a random element of `options`. Unlike `rng.choice`, this preserves its type."""
    return options[int(rng.integers(len(options)))]


def sample_mixture_model(rng: np.random.Generator) -> Any:
    """Return an unfitted Gaussian mixture with random hyperparameters."""
    return BayesianGaussianMixture(**_sample_hyperparameters(BayesianGaussianMixture, rng))


def sample_classifier(class_count: int, rng: np.random.Generator) -> Any:
    """Return an unfitted scikit-learn classifier of a random type, with random hyperparameters."""
    classifier_type = choose_option(CLASSIFIERS, rng)
    parameters = _sample_hyperparameters(classifier_type, rng)
    is_boosting = classifier_type is HistGradientBoostingClassifier
    if is_boosting and class_count > MAX_FULLY_BOOSTED_CLASSES:
        tree_count = parameters["max_iter"] * MAX_FULLY_BOOSTED_CLASSES
        parameters["max_iter"] = math.ceil(tree_count / class_count)
    return classifier_type(**parameters)


def sample_regressor(rng: np.random.Generator) -> Any:
    """Return an unfitted scikit-learn regressor of a random type, with random hyperparameters."""
    classifier_type = choose_option(CLASSIFIERS, rng)
    regressor = REGRESSORS[classifier_type]()
    supported_names = regressor.get_params().keys() - CLASSIFIER_ONLY_PARAMETERS
    parameters = _sample_hyperparameters(classifier_type, rng)
    return regressor.set_params(
        **{name: value for name, value in parameters.items() if name in supported_names}
    )


def _sample_hyperparameters(model_type: type, rng: np.random.Generator) -> dict[str, Any]:
    parameters = {
        name: space.sample(rng) if isinstance(space, Uniform) else choose_option(space, rng)
        for name, space in SEARCH_SPACES[model_type].items()
    }
    return parameters | {"random_state": int(rng.integers(2**32))}
