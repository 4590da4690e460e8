"""Scores: a ridge regression's cross-fitted predictions of the target, as columns for the network.

Saved runs store unprocessed rows, so the results of these functions must never change.
"""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import cdist
from scipy.special import chdtrc, log_softmax, softmax

from jaxft.data.derived import MAX_Z_SCORE, Targets, encode_targets
from jaxft.data.scalers import Matrix, MatrixTransform, compute_principal_axes, fit_standard_scaler
from jaxft.data.table import Table

MAX_SCORE_COUNT = 8
# The most frequent categories of the whole table get an indicator.
MAX_INDICATOR_COUNT = 500
LINEAR_PENALTIES = np.geomspace(0.1, 1e4, 11)
KERNEL_PENALTIES = np.geomspace(1e-3, 100, 11)
FOLD_COUNT = 10
# A kernel is approximated from this many rows (Nyström), so its time is linear in the context's.
MAX_LANDMARK_COUNT = 600
MIN_EIGENVALUE = 1e-6
RELEVANCE_BIN_COUNT = 6
# The expected number of useless columns that pass the test of relevance.
FALSE_RELEVANCE_COUNT = 0.2
# The factors from class scores to logits, among which a candidate's loss takes the best.
LOGIT_SCALES = np.geomspace(1, 32, 11)
# A regression's weight is its likelihood to this power. Near ties then give an average.
LIKELIHOOD_TEMPERING = 0.25
# The prior log odds of a kernel against the linear regression, whose scores saturate less.
KERNEL_LOG_ODDS = -2


class Kernel(NamedTuple):
    """`exp(-gamma * distance / mean distance)`, over columns weighted by their relevance."""

    metric: Literal["cityblock", "sqeuclidean"]
    gamma: float
    relevance_exponent: float


KERNELS = Kernel("cityblock", 1, 0.5), Kernel("sqeuclidean", 0.25, 0)


class FeatureMap(NamedTuple):
    """The features are `transform(rows) @ basis`. For queries, the coefficients absorb `basis`."""

    transform: MatrixTransform
    basis: Matrix


class Scores(NamedTuple):
    """The scores of a context's rows, and the function that gives those of queries."""

    # Out of fold, so that they are no more accurate for the context than for a query.
    context: Matrix
    predict: MatrixTransform


def count_scores(context: Table) -> int:
    """Return the number of columns in the `Scores` of `context`."""
    class_count = 2 if context.is_regression else len(np.unique(context.y))
    return min(max(1, class_count - 1), MAX_SCORE_COUNT)


def fit_scores(context: Table, seed: int) -> Scores:
    """Average a linear and two kernel regressions. `seed` draws the folds and the landmarks."""
    encode = _fit_one_hot_encoder(context)
    x = encode(context.x)
    targets = encode_targets(context)
    sample_indices = _index_samples(context)
    sample_count = sample_indices.max() + 1
    # NumPy's legacy generator gives the same stream in every release.
    rng = np.random.RandomState(seed)
    fold_indices = rng.permutation(sample_count)[sample_indices] % FOLD_COUNT
    fit_ridge = partial(_fit_ridge, x, targets, fold_indices)
    candidates = [fit_ridge(FeatureMap(lambda rows: rows, np.eye(x.shape[1])), LINEAR_PENALTIES)]
    # Beyond the context's times, a kernel is less accurate than its folds suggest.
    if context.times is None:
        relevance = _compute_relevance(x, targets, sample_count)
        landmarks = x[rng.permutation(len(x))[:MAX_LANDMARK_COUNT]]
        for kernel in KERNELS:
            feature_map = _fit_feature_map(kernel, landmarks, relevance)
            candidates.append(fit_ridge(feature_map, KERNEL_PENALTIES))
    weights = _weigh_candidates(candidates, targets, context)
    out_of_fold = np.average([candidate.context for candidate in candidates], 0, weights)
    # The predictions for C classes span C - 1 dimensions.
    projection = compute_principal_axes(out_of_fold, count_scores(context)).T

    def predict(queries: Matrix) -> Matrix:
        rows = encode(queries)
        scores = [candidate.predict(rows) for candidate in candidates]
        return np.average(scores, 0, weights) @ projection

    return Scores(out_of_fold @ projection, predict)


def _weigh_candidates(
    candidates: list[Scores], targets: Targets, context: Table
) -> Float[np.ndarray, " candidates"]:
    losses = np.array([_compute_loss(each.context, targets, context) for each in candidates])
    log_priors = KERNEL_LOG_ODDS * (np.arange(len(candidates)) > 0)
    return softmax(log_priors - LIKELIHOOD_TEMPERING * context.count_samples() * losses)


def _compute_loss(scores: Matrix, targets: Targets, context: Table) -> float:
    """Return a log-loss. The squared error would penalize a line that separates the classes."""
    if context.is_regression:
        return np.log(np.square(scores - targets).mean() + np.finfo(float).eps) / 2
    _, classes, counts = np.unique(context.y, return_inverse=True, return_counts=True)
    estimates = scores + counts / len(context)
    return min(
        -log_softmax(scale * estimates, axis=1)[np.arange(len(context)), classes].mean()
        for scale in LOGIT_SCALES
    )


def _fit_ridge(
    rows: Matrix,
    targets: Targets,
    fold_indices: Int[np.ndarray, " rows"],
    feature_map: FeatureMap,
    penalties: Float[np.ndarray, " penalties"],
) -> Scores:
    """Regress `targets` on the features of `rows`. Leave-one-out error selects the penalty."""
    transform, basis = feature_map
    transformed = transform(rows)
    mean = transformed.mean(axis=0)
    features = (transformed - mean) @ basis
    variances, axes = _decompose(features.T @ features)
    # In this basis, the Gram matrix is diagonal.
    x = features @ axes
    moments = x.T @ targets
    squares = np.square(x)

    def compute_leave_one_out_error(penalty: float) -> float:
        residuals = targets - x @ (moments / (variances + penalty)[:, None])
        leverages = squares @ (1 / (variances + penalty)) + 1 / len(x)
        return np.square(residuals / np.maximum(1 - leverages, 1e-9)[:, None]).sum()

    diagonal = variances + min(penalties, key=compute_leave_one_out_error)
    out_of_fold = np.zeros_like(targets)
    for fold_index in np.unique(fold_indices):
        mask = fold_indices == fold_index
        held_out = x[mask]
        weights = (moments - held_out.T @ targets[mask]) / diagonal[:, None]
        if len(held_out) < len(diagonal):
            # By Woodbury's identity, the system has the size of the fold.
            system = np.eye(len(held_out)) - (held_out / diagonal) @ held_out.T
            out_of_fold[mask] = np.linalg.solve(system, held_out @ weights)
        else:
            system = np.eye(len(diagonal)) - held_out.T @ held_out / diagonal[:, None]
            out_of_fold[mask] = held_out @ np.linalg.solve(system, weights)
    coefficients = basis @ (axes @ (moments / diagonal[:, None]))
    return Scores(out_of_fold, lambda queries: (transform(queries) - mean) @ coefficients)


def _fit_feature_map(
    kernel: Kernel, landmarks: Matrix, relevance: Float[np.ndarray, " columns"]
) -> FeatureMap:
    """Return features whose inner products approximate `kernel`."""
    weights = relevance**kernel.relevance_exponent
    landmarks = landmarks * weights
    distances = cdist(landmarks, landmarks, kernel.metric)
    scale = kernel.gamma / (distances.mean() or 1)
    eigenvalues, eigenvectors = _decompose(np.exp(-scale * distances))
    return FeatureMap(
        lambda rows: np.exp(-scale * cdist(rows * weights, landmarks, kernel.metric)),
        eigenvectors / np.sqrt(eigenvalues),
    )


def _decompose(matrix: Matrix) -> tuple[Float[np.ndarray, " rank"], Matrix]:
    """Return the eigenvalues and eigenvectors of a Gram `matrix`, without its null space."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_kept = eigenvalues > MIN_EIGENVALUE
    return eigenvalues[is_kept], eigenvectors[:, is_kept]


def _compute_relevance(
    x: Matrix, targets: Targets, sample_count: int
) -> Float[np.ndarray, " columns"]:
    """Return each column's chi-squared statistic against `targets`, or its mean under chance.

    The statistics include every fold's targets. Those that chance explains would leak them.
    """
    relevance = np.zeros(x.shape[1])
    levels = np.linspace(0, 1, RELEVANCE_BIN_COUNT + 1)[1:-1]
    variance = (np.square(targets).sum() or 1) / sample_count
    for index, column in enumerate(x.T):
        edges = np.unique(column)
        if len(edges) > RELEVANCE_BIN_COUNT:
            edges = np.quantile(column, levels)
        bins = np.searchsorted(edges, column)
        indicators = bins == np.unique(bins)[:, None]
        sums = indicators @ targets
        statistic = (np.square(sums) / indicators.sum(axis=1, keepdims=True)).sum() / variance
        degrees_of_freedom = max(1, len(sums) - 1)
        is_significant = chdtrc(degrees_of_freedom, statistic) < FALSE_RELEVANCE_COUNT / x.shape[1]
        relevance[index] = statistic if is_significant else degrees_of_freedom
    return relevance


def _fit_one_hot_encoder(context: Table) -> MatrixTransform:
    """Return a transform to the z-scores of the numbers, and centered category indicators."""
    is_numeric = ~context.categorical
    standardize = fit_standard_scaler(context.x[:, is_numeric])
    categories = [
        (count, index, code)
        for index in np.flatnonzero(context.categorical)
        for code, count in zip(*np.unique(context.x[:, index], return_counts=True), strict=True)
        if np.isfinite(code)
    ]
    categories.sort(key=lambda category: -category[0])
    counts, indices, codes = np.reshape(categories[:MAX_INDICATOR_COUNT], (-1, 3)).T

    def encode(x: Matrix) -> Matrix:
        z_scores = standardize(x[:, is_numeric]).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        indicators = x[:, indices.astype(int)] == codes
        return np.hstack([z_scores, indicators - counts / len(context)])

    return encode


def _index_samples(context: Table) -> Int[np.ndarray, " rows"]:
    """A group's rows, or else equal rows, are one sample: each would reveal the others' label."""
    keys = np.nan_to_num(context.x) if context.groups is None else context.groups
    return np.unique(keys, axis=0, return_inverse=True)[1]
