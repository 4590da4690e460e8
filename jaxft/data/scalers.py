"""The feature scalers that the backbones require. Every statistic comes from the context rows.

Saved runs store unprocessed rows, so the results of these functions must never change.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

Matrix = Float[np.ndarray, "_rows _features"]
FeatureMask = Bool[np.ndarray, " features"]
MatrixTransform = Callable[[Matrix], Matrix]
# Takes the context's features and the mask of categorical features.
ScalerFactory = Callable[[Matrix, FeatureMask], MatrixTransform]

# Far above the clipping threshold of any network, and far below float32 overflow.
MAX_SCALED_VALUE = 1e6
TABICL_MISSING_CATEGORY = -1
TABICL_MAX_Z_SCORE = 100
# Beyond these z-scores, a value grows only logarithmically.
TABICL_SOFT_CLIP_Z_SCORE = 4


def fit_min_max_scaler(context: Matrix, categorical: FeatureMask | None = None) -> MatrixTransform:
    """Return an affine transform that maps each column of `context` to [0, 1].

    A network that standardizes its input is invariant to it. It preserves what a direct cast to
    float32 would lose, such as differences between timestamps. `categorical` is ignored.
    """
    # Halved, so that no difference overflows.
    context = np.asarray(context, np.float64) / 2
    is_finite = np.isfinite(context)
    low = context.min(axis=0, where=is_finite, initial=np.inf)
    span = context.max(axis=0, where=is_finite, initial=-np.inf) - low

    def scale(x: Matrix) -> Matrix:
        scaled = (x / 2 - np.where(span >= 0, low, 0)) / np.where(span > 0, span, 0.5)
        limit = MAX_SCALED_VALUE
        return np.clip(scaled, -limit, limit, out=scaled, where=np.isfinite(x))

    return scale


def fit_tabicl_scaler(context: Matrix, categorical: FeatureMask) -> MatrixTransform:
    """Return a transform to softly clipped z-scores of the columns that vary in `context`.

    The `categorical` columns come first in its output.
    """

    def fill_categories(x: Matrix) -> Matrix:
        return np.where(categorical & np.isnan(x), TABICL_MISSING_CATEGORY, x)

    standardize = fit_standard_scaler(fill_categories(context))

    def compute_z_scores(x: Matrix) -> Matrix:
        return standardize(fill_categories(x)).clip(-TABICL_MAX_Z_SCORE, TABICL_MAX_Z_SCORE)

    z_context = compute_z_scores(context)
    order = np.argsort(~categorical, kind="stable")
    selected_columns = order[_select_columns(z_context[:, order].any(axis=0))]
    mean = 0
    threshold = np.inf
    ddof = min(1, len(context) - 1)
    # Outliers inflate the standard deviation, so a second pass estimates it without them.
    for _ in range(2):
        inlier_mask = np.abs(z_context - mean) <= threshold
        mean = z_context.mean(axis=0, where=inlier_mask)
        std = z_context.std(axis=0, where=inlier_mask, ddof=ddof)
        threshold = TABICL_SOFT_CLIP_Z_SCORE * std.clip(1e-6)

    def scale(x: Matrix) -> Matrix:
        z = compute_z_scores(x)
        z = np.maximum(z, mean - threshold - np.log1p(np.abs(z)))
        return np.minimum(z, mean + threshold + np.log1p(np.abs(z)))[:, selected_columns]

    return scale


def fit_tabdpt_scaler(
    context: Matrix, categorical: FeatureMask, *, max_features: int
) -> MatrixTransform:
    """Return a transform to z-scores of the columns that are not empty in `context`.

    If they exceed `max_features`, it returns that many principal components instead.
    `categorical` is ignored.
    """
    standardize = fit_standard_scaler(context)
    selected_columns = _select_columns(np.isfinite(context).any(axis=0))
    if len(selected_columns) <= max_features:
        return lambda x: standardize(x)[:, selected_columns]
    axes = compute_principal_axes(standardize(context), max_features)
    return lambda x: standardize(x) @ axes.T


def compute_principal_axes(centered: Matrix, count: int) -> Matrix:
    """Return up to `count` principal axes of the rows of `centered`, one in each row."""
    axes = np.linalg.svd(centered, full_matrices=False).Vh[:count]
    # LAPACK's signs are arbitrary. Unequal weights avoid ties that rounding errors would decide.
    axes[axes @ np.sqrt(1 + np.arange(axes.shape[1])) < 0] *= -1
    return axes


def fit_standard_scaler(context: Matrix) -> MatrixTransform:
    """Return a transform to z-scores, which are 0 for missing and infinite values."""
    rescale = fit_min_max_scaler(context)
    is_finite = np.isfinite(context)
    mean = rescale(context).sum(axis=0, where=is_finite) / np.maximum(is_finite.sum(axis=0), 1)

    def subtract_mean(x: Matrix) -> Matrix:
        return np.where(np.isfinite(x), rescale(x) - mean, 0)

    std = subtract_mean(context).std(axis=0)
    return lambda x: subtract_mean(x) / np.where(std > 0, std, 1)


def _select_columns(mask: FeatureMask | np.bool) -> Int[np.ndarray, " selected"]:
    """Return the indices where `mask` is true, or else column 0, as a network needs one."""
    return np.flatnonzero(mask) if mask.any() else np.zeros(1, int)
