"""Selecting, fitting and sampling DoWhy's causal mechanisms.

DoWhy takes seconds to import, so only the worker processes do, and mechanisms stay pickled.
"""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxft.generators.parallel import FIT_ERRORS
from jaxft.generators.sampling import Preprocessor
from jaxft.generators.scm.discovery import Nodes

# With DoWhy's default of five folds, model selection would take most of the time of a fit.
SELECTION_FOLD_COUNT = 2


class MechanismKey(NamedTuple):
    """Identifies a mechanism, which is fitted once for all the graphs that use it."""

    node: int
    parents: tuple[int, ...]
    quality: str


class NodeData(NamedTuple):
    values: Nodes
    categorical: Bool[np.ndarray, " nodes"]

    @classmethod
    def from_preprocessor(cls, preprocessor: Preprocessor) -> NodeData:
        """Impute the features and append the target. Only numeric columns are standardized."""
        real = preprocessor.table
        x = np.where(real.categorical, real.impute_missing().x, preprocessor.standardize(real.x))
        values = np.c_[x, preprocessor.standardize_target(real.y)]
        return cls(values, np.append(real.categorical, not real.is_regression))

    def to_dowhy_array(self, nodes: tuple[int, ...]) -> np.ndarray:
        """Return the columns `nodes`, with categories as strings, by which DoWhy detects them."""
        columns = self.values[:, nodes].astype(object)
        is_categorical = self.categorical[list(nodes)]
        columns[:, is_categorical] = columns[:, is_categorical].astype(int).astype(str)
        return columns if is_categorical.any() else columns.astype(float)


def fit_mechanisms(
    data: NodeData, keys: list[MechanismKey], rng: np.random.Generator
) -> dict[MechanismKey, bytes]:
    """Fit and pickle a mechanism for each of `keys`, which have the same node and quality.

    The type of model is selected once, on the parents of the first key.
    """
    from dowhy import gcm

    node, parents, quality = keys[0]
    y = data.to_dowhy_array((node,))
    is_categorical = data.categorical[node]
    mechanism_type = gcm.ClassifierFCM if is_categorical else gcm.AdditiveNoiseModel
    mechanisms = {}
    with _seed_global_generators(rng):
        model = _select_model(data.to_dowhy_array(parents), y, quality, is_categorical)
        for key in keys:
            mechanism = mechanism_type(model.clone())
            mechanism.fit(data.to_dowhy_array(key.parents), y)
            mechanisms[key] = pickle.dumps(mechanism)
    return mechanisms


def _select_model(x: np.ndarray, y: np.ndarray, quality: str, is_categorical: bool) -> Any:
    """Return DoWhy's best prediction model, or a linear one if its selection fails."""
    from dowhy.gcm import auto, ml

    if quality == "BEST":
        return auto.select_model(x, y, auto.AssignmentQuality.BEST)[0]
    model_type = "CLASSIFIERS" if is_categorical else "REGRESSORS"
    candidates = getattr(auto, f"_LIST_OF_POTENTIAL_{model_type}_{quality}")
    if is_categorical:
        # DoWhy's scoring raises when a fold lacks a category.
        _, codes, counts = np.unique(y[:, 0], return_inverse=True, return_counts=True)
        is_frequent = counts[codes] >= SELECTION_FOLD_COUNT
        x = x[is_frequent]
        y = y[is_frequent]
    try:
        create_model = auto.find_best_model(
            candidates, x, y, model_selection_splits=SELECTION_FOLD_COUNT, n_jobs=1
        )[0]
        return create_model()
    except FIT_ERRORS:
        if is_categorical:
            return ml.create_logistic_regression_classifier()
        return ml.create_linear_regressor()


def sample_nodes(
    data: NodeData, mechanisms: dict[MechanismKey, bytes], row_count: int, rng: np.random.Generator
) -> Nodes:
    """Return `row_count` rows by ancestral sampling from `mechanisms`, in topological order.

    A node without a mechanism is resampled from its values in `data`.
    """
    row_indices = rng.integers(len(data.values), size=(row_count, data.values.shape[1]))
    sample = data._replace(values=np.take_along_axis(data.values, row_indices, axis=0))
    unpickled = {key: pickle.loads(mechanism) for key, mechanism in mechanisms.items()}
    with _seed_global_generators(rng):
        for key, mechanism in unpickled.items():
            values = mechanism.draw_samples(sample.to_dowhy_array(key.parents))
            sample.values[:, key.node] = values.ravel().astype(float)
    return sample.values


@contextmanager
def _seed_global_generators(rng: np.random.Generator) -> Iterator[None]:
    """Seed NumPy's global generator for DoWhy. Restore it and Python's, which DoWhy reseeds."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    np.random.seed(rng.integers(2**32))  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
