"""Columns that a view derives from the context: category ranks and principal components.

Saved runs store unprocessed rows, so the results of these functions must never change.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxft.data.scalers import Matrix, MatrixTransform, compute_principal_axes, fit_standard_scaler
from jaxft.data.table import Table, Values, compute_mean_and_std

# A query's z-scores are clipped to this, as a linear model extrapolates without bound.
MAX_Z_SCORE = 12
# With fewer rows for each category, their order would fit the noise of the context's targets.
MIN_ROWS_PER_CATEGORY = 15
# A category's mean target is shrunk as if it had this many more rows, at the overall mean.
PRIOR_ROW_COUNT = 5

Targets = Float[np.ndarray, "rows outputs"]


def fit_category_ranks(context: Table) -> dict[int, Callable[[Values], Values]]:
    """Return, by column index, maps from category codes to their ranks by mean target.

    The networks read codes as numbers, so similar categories should have adjacent codes.
    """
    targets = encode_targets(context)
    transforms = {}
    for index in np.flatnonzero(context.categorical).tolist():
        codes = _list_codes(context.x[:, index])
        if not 2 < len(codes) <= len(context) / MIN_ROWS_PER_CATEGORY:
            continue
        indicators = context.x[:, [index]] == codes
        counts = indicators.sum(axis=0)[:, None]
        means = indicators.T @ targets / (counts + PRIOR_ROW_COUNT)
        [axis] = compute_principal_axes(means * np.sqrt(counts), 1)
        # Rounded, so that rounding errors do not decide ties.
        ranks = (means @ axis).round(9).argsort(kind="stable").argsort()
        transforms[index] = _make_lookup(codes, ranks)
    return transforms


def fit_components(x: Matrix, count: int) -> MatrixTransform:
    """Return a transform to the first `count` principal components of the z-scores of `x`."""
    standardize = fit_standard_scaler(x)
    axes = compute_principal_axes(standardize(x), count)
    return lambda queries: standardize(queries).clip(-MAX_Z_SCORE, MAX_Z_SCORE) @ axes.T


def _make_lookup(codes: Values, ranks: Int[np.ndarray, " codes"]) -> Callable[[Values], Values]:
    """A code that is not in `codes` gets the middle rank."""
    return lambda values: np.where(
        np.isin(values, codes), np.interp(values, codes, ranks), (len(codes) - 1) / 2
    )


def _list_codes(column: Values) -> Values:
    return np.unique(column[np.isfinite(column)])


def encode_targets(context: Table) -> Targets:
    """Return centered class indicators, or z-scores."""
    if context.is_regression:
        mean, std = compute_mean_and_std(context.y)
        return (context.y[:, None] - mean) / (std or 1)
    indicators = context.y[:, None] == np.unique(context.y)
    return indicators - indicators.mean(axis=0)
