"""Conversion of predicted quantiles to a histogram, the one form of a regressor's distribution.

An ensemble is then a mixture whose density is linear in its members', as selection requires.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

from jaxft.data.histogram import HistogramDistribution
from jaxft.data.table import Probabilities, Values

Quantiles = Float[np.ndarray, "rows quantiles"]

# As z-scores, to ±122. A bin is 0.003 wide at 0, and 0.008 at ±3. Saved models store these edges,
# so they must never change.
BIN_EDGES = np.sinh(np.linspace(-5.5, 5.5, 4097)).astype(np.float32)
BIN_MEANS = HistogramDistribution(BIN_EDGES.astype(float), center=0.0, scale=1.0).bin_means
# The spacing of the CDF's knots in log odds, which is 2.5% of the mass at the median. The gaps
# between adjacent quantiles are too noisy for a density.
KNOT_SPACING = 0.1
# The fraction of the quantiles, on each side, that determines the scale of the tail.
TAIL_FRACTION = 0.02
MIN_TAIL_SCALE = 0.01
# The log odds at which the tails end.
MAX_LOG_ODDS = 40.0
# Bounds the log-loss of an outlier, whose probability would round to 0.
MIN_BIN_PROBABILITY = 1e-12
# The largest relative change of a bin's probability that corrects the mean.
MAX_TILT = 0.5


def get_quantile_levels(quantile_count: int) -> Float[np.ndarray, " quantiles"]:
    """Return the evenly spaced levels of a network's outputs: 0.001 to 0.999 for 999 of them."""
    return np.arange(1, quantile_count + 1) / (quantile_count + 1)


def convert_quantiles_to_probabilities(quantiles: Quantiles) -> Probabilities:
    """Return the probabilities of the bins between `BIN_EDGES`, of shape (rows, bins).

    The log odds of the CDF are piecewise linear, so the tails are exponential. A row's mean is the
    mean of its quantiles, unless nearly all of them are in one bin or beyond the edges.

    Args:
        quantiles: At least two z-scores for each row, at `get_quantile_levels`. They may cross.
    """
    knots, log_odds = _compute_knots(np.sort(quantiles, axis=1))
    cdf = np.zeros((len(quantiles), len(BIN_EDGES)))
    cdf[:, -1] = 1
    inner_edges = BIN_EDGES[1:-1].astype(float)
    for row_cdf, row_knots in zip(cdf, knots, strict=True):
        row_cdf[1:-1] = expit(np.interp(inner_edges, row_knots, log_odds))
    return _tilt_to_means(cdf, quantiles.mean(axis=1))


def _compute_knots(
    quantiles: Quantiles,
) -> tuple[Float[np.ndarray, "rows knots"], Float[np.ndarray, " knots"]]:
    """Return a subset of the sorted `quantiles` and the ends of the tails, with their log odds."""
    count = quantiles.shape[1]
    log_odds = logit(get_quantile_levels(count))
    _, lower = np.unique(log_odds[: (count + 1) // 2] // KNOT_SPACING, return_index=True)
    indices = np.union1d(lower, count - 1 - lower)

    offset = max(1, round(TAIL_FRACTION * count))
    widths = quantiles[:, [offset, -1]] - quantiles[:, [0, -1 - offset]]
    scales = np.maximum(widths / (log_odds[offset] - log_odds[0]), MIN_TAIL_SCALE)
    left, right = (MAX_LOG_ODDS - log_odds[-1]) * scales.T
    return (
        np.column_stack([quantiles[:, 0] - left, quantiles[:, indices], quantiles[:, -1] + right]),
        np.concatenate([[-MAX_LOG_ODDS], log_odds[indices], [MAX_LOG_ODDS]]),
    )


def _tilt_to_means(cdf: Float[np.ndarray, "rows bin_edges"], means: Values) -> Probabilities:
    """Reweight the bins linearly in their rank, to undo what tails and bins change in the mean."""
    probabilities = np.maximum(np.diff(cdf), MIN_BIN_PROBABILITY)
    # Each row sums to 0, and no entry exceeds its bin's probability in magnitude.
    tilt = probabilities * (cdf[:, 1:] + cdf[:, :-1] - 1)
    errors = means - probabilities @ BIN_MEANS
    factors = errors / np.maximum(tilt @ BIN_MEANS, MIN_BIN_PROBABILITY)
    return probabilities + np.clip(factors, -MAX_TILT, MAX_TILT)[:, None] * tilt
