"""Clipping of extreme values, which would compress the rest of a standardized column.

Saved runs keep their rows unclipped, so the bounds for given values must never change.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxft.data.table import Features, Labels, Table, Values, compute_mean_and_std

# The bulk is the shortest interval with this fraction of a column's distinct values. Counting
# distinct values also exposes a sentinel that fills many rows.
BULK_FRACTION = 0.9
# A value is extreme beyond this many widths of the bulk.
FEATURE_FENCE = 5
# For a target, whose heavy tail belongs in the predicted mean, and for values in more than
# `MAX_OUTLIER_FRACTION` of the rows, which are more often a code or a mode than an error.
WIDE_FENCE = 100
MAX_OUTLIER_FRACTION = 0.1
# Extreme values are clipped only if they multiply the standard deviation by more than this.
MIN_STD_RATIO = 2
# Extreme values move to this many widths beyond the last other value, and so stay distinguishable.
CLIP_MARGIN = 0.25


class Bounds(NamedTuple):
    """Clipping bounds, which are infinite on a side without extreme values."""

    low: float = -np.inf
    high: float = np.inf


def find_bounds(values: Values, fence: float) -> Bounds:
    """Find clipping bounds for the `values` that lie over `fence` bulk widths from the bulk.

    The bounds are infinite unless those values are a minority that inflates the standard deviation.
    """
    observed = values[np.isfinite(values)]
    bounds = _find_fence_bounds(observed, fence)
    if bounds == Bounds():
        return bounds
    if np.mean(np.clip(observed, *bounds) != observed) > MAX_OUTLIER_FRACTION:
        bounds = _find_fence_bounds(observed, WIDE_FENCE)
    clipped = np.clip(observed, *bounds)
    is_minority = np.mean(clipped != observed) < 0.5
    _, std = compute_mean_and_std(observed)
    _, clipped_std = compute_mean_and_std(clipped)
    return bounds if is_minority and std > MIN_STD_RATIO * clipped_std else Bounds()


def _find_fence_bounds(observed: Values, fence: float) -> Bounds:
    distinct = np.unique(observed)
    distinct_count = len(distinct)
    if distinct_count < 3:
        return Bounds()
    # Divided, so that no difference overflows.
    scale = 4 * fence
    scaled = distinct / scale
    bulk_size = max(
        distinct_count // 2 + 1, min(int(BULK_FRACTION * distinct_count), distinct_count - 2)
    )
    widths = scaled[bulk_size - 1 :] - scaled[: distinct_count - bulk_size + 1]
    start = int(widths.argmin())
    width = float(widths[start])
    is_low = scaled[start] - scaled > fence * width
    is_high = scaled - scaled[start + bulk_size - 1] > fence * width
    inliers = distinct[~(is_low | is_high)]
    margin = CLIP_MARGIN * width * scale
    return Bounds(
        float(inliers[0]) - margin if is_low.any() else -np.inf,
        float(inliers[-1]) + margin if is_high.any() else np.inf,
    )


def find_feature_bounds(table: Table) -> Float[np.ndarray, "features 2"]:
    """Find each feature's low and high bound. Categories are unbounded."""
    bounds = [
        Bounds() if is_categorical else find_bounds(column, FEATURE_FENCE)
        for column, is_categorical in zip(table.x.T, table.categorical, strict=True)
    ]
    return np.reshape(bounds, (-1, 2))


def clip_features(x: Features, bounds: Float[np.ndarray, "features 2"]) -> Features:
    """Clip the finite values of `x` to `bounds`. The networks flag infinite values themselves."""
    return np.where(np.isfinite(x), np.clip(x, *bounds.T), x)


def clip_target(table: Table) -> Labels:
    """Return `table.y`, with extreme values clipped if it is a regression target."""
    return np.clip(table.y, *find_bounds(table.y, WIDE_FENCE)) if table.is_regression else table.y


def clip_table(table: Table) -> Table:
    """Clip the extreme values of the features and of a regression's target."""
    x = clip_features(table.x, find_feature_bounds(table))
    return replace(table, x=x, y=clip_target(table))
