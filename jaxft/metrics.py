"""Metrics of predictions, and confidence intervals for them and for their differences.

Each metric is the mean of per-row scores, so one standard error applies to all of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import linalg, stats

from jaxft.data.histogram import HistogramDistribution
from jaxft.data.table import Labels, Probabilities, is_regression_target

RowScores = Float[np.ndarray, " rows"]
# Class probabilities, or the regression columns below. Both are linear in the predictive
# distribution, so an ensemble's predictions are the weighted mean of its members'.
Predictions = Float[np.ndarray, "rows columns"]
# The regression columns: the density and the CDF at the true target, and the predictive mean.
DENSITY, CDF, MEAN = 0, 1, -1
# Of a two-sided 95% interval.
NORMAL_CRITICAL_VALUE = 1.96


class Interval(NamedTuple):
    """A mean and the bounds of its confidence interval."""

    mean: float
    low: float
    high: float


def compute_predictive_statistics(
    distribution: HistogramDistribution, probabilities: Probabilities, y: Labels
) -> Predictions:
    """Reduce bin `probabilities` of shape (rows, bins) to the columns DENSITY, CDF and MEAN."""
    density, cdf = distribution.compute_density_and_cdf(probabilities, y)
    return np.column_stack([density, cdf, distribution.mean(probabilities)])


def convert_means_to_predictions(means: RowScores) -> Predictions:
    """Return the regression columns of a model without a density, whose log-loss is NaN."""
    return np.column_stack([np.full((len(means), 2), math.nan), means])


def get_metric_functions(y: Labels) -> dict[str, Callable[[Predictions, Labels], RowScores]]:
    """Return the per-row score function of each metric for the task of `y`, by metric name."""
    if is_regression_target(y):
        return {
            "rmse": compute_row_rmses,
            "mae": compute_row_errors,
            "log_loss": compute_row_losses,
        }
    return {
        "log_loss": compute_row_losses,
        "auc": compute_row_aucs,
        "accuracy": compute_row_accuracies,
    }


def compute_row_losses(predictions: Predictions, y: Labels) -> RowScores:
    """Compute each row's negative log-likelihood. Probabilities are clipped as in scikit-learn."""
    if is_regression_target(y):
        return -np.log(np.maximum(predictions[:, DENSITY], np.finfo(np.float64).tiny))
    return -np.log(np.maximum(predictions[np.arange(len(y)), y], np.finfo(np.float64).eps))


def log_loss(predictions: Predictions, y: Labels) -> float:
    """Compute the mean negative log-likelihood of `y`."""
    return float(compute_row_losses(predictions, y).mean())


def compute_row_errors(predictions: Predictions, y: Labels) -> RowScores:
    """Compute the absolute error of each row's predictive mean."""
    return np.abs(predictions[:, MEAN] - y)


def rmse(predictions: Predictions, y: Labels) -> float:
    """Compute the root mean squared error of the predictive mean, without overflow."""
    errors = compute_row_errors(predictions, y)
    return float(linalg.norm(errors, check_finite=False)) / math.sqrt(len(y))


def compute_row_rmses(predictions: Predictions, y: Labels) -> RowScores:
    """Compute per-row scores with mean `rmse` and the delta method's standard error."""
    total_rmse = rmse(predictions, y)
    return total_rmse * (1 + (compute_row_errors(predictions, y) / (total_rmse or 1)) ** 2) / 2


def compute_row_accuracies(probabilities: Probabilities, y: Labels) -> RowScores:
    """Return 1 for each row whose most probable class is its label, and otherwise 0."""
    return (probabilities.argmax(axis=1) == y).astype(float)


def compute_row_aucs(probabilities: Probabilities, y: Labels) -> RowScores:
    """Compute per-row scores whose mean is the AUC, with DeLong's standard error.

    The AUC is one-vs-rest, averaged over the classes in `y`. It is NaN if `y` has only one class.
    """
    classes = np.unique(y)
    if len(classes) < 2:
        return np.full(len(y), math.nan)
    aucs = [_compute_binary_row_aucs(probabilities[:, label], y == label) for label in classes]
    return np.mean(aucs, axis=0)


def _compute_binary_row_aucs(
    scores: RowScores, is_positive: Bool[np.ndarray, " rows"]
) -> RowScores:
    ranks = stats.rankdata(scores)
    row_aucs = np.empty(len(scores))
    for mask, sign in ((is_positive, 1), (~is_positive, -1)):
        # The fraction of the other class that has a lower score.
        fraction_below = (ranks[mask] - stats.rankdata(scores[mask])) / (~mask).sum()
        concordance = 0.5 + sign * (fraction_below - 0.5)
        auc = concordance.mean()
        row_aucs[mask] = auc + (concordance - auc) / mask.mean()
    return row_aucs


def compute_paired_interval(
    scores: RowScores,
    reference: RowScores,
    confidence: float = 0.95,
    groups: np.ndarray | None = None,
) -> Interval:
    """Compute the mean of `scores - reference` and its two-sided t-interval.

    Args:
        scores: Shape (rows,).
        reference: The scores of another model on the same rows.
        confidence: The coverage of the interval.
        groups: Shape (rows,). If given, the standard error is clustered by these values.

    Returns:
        The interval, whose bounds are NaN for fewer than two rows or groups.
    """
    differences = scores - reference
    mean = float(differences.mean())
    residuals = differences - mean
    if groups is not None:
        residuals = np.bincount(np.unique(groups, return_inverse=True)[1], residuals)
    cluster_count = len(residuals)
    if cluster_count < 2:
        return Interval(mean, math.nan, math.nan)
    correction = math.sqrt(cluster_count / (cluster_count - 1))
    sum_std = linalg.norm(residuals, check_finite=False) * correction
    critical_value = stats.t.ppf((1 + confidence) / 2, cluster_count - 1)
    margin = float(critical_value * sum_std / len(differences))
    return Interval(mean, mean - margin, mean + margin)


def compute_mean_interval(scores: RowScores, groups: np.ndarray | None = None) -> Interval:
    """Compute the mean of `scores` and its 95% t-interval, clustered by `groups`."""
    return compute_paired_interval(scores, np.zeros(len(scores)), groups=groups)


def compute_proportion_interval(
    scores: RowScores, groups: np.ndarray | None = None, sample_count: int | None = None
) -> Interval:
    """Compute Wilson's 95% interval of a mean between 0 and 1, at its effective sample size.

    Args:
        scores: Shape (rows,). Without any row, the result is NaN.
        groups: Shape (rows,). If given, the standard error is clustered by these values.
        sample_count: The sample size of equal scores. Default: the number of groups or rows.
    """
    if len(scores) == 0:
        return Interval(math.nan, math.nan, math.nan)
    mean, low, _ = compute_mean_interval(scores, groups)
    variance = mean * (1 - mean)
    # The squared critical value, divided by the sample size.
    if variance > 0 and np.ptp(scores) > 0:
        ratio = (mean - low) ** 2 / variance
    else:
        unit_count = len(scores) if groups is None else len(np.unique(groups))
        ratio = NORMAL_CRITICAL_VALUE**2 / min(unit_count, sample_count or unit_count)
    margin = math.sqrt(ratio * max(variance, 0) + ratio**2 / 4)
    bounds = (mean + ratio / 2 + np.array([-margin, margin])) / (1 + ratio)
    return Interval(mean, *np.clip(bounds, 0, 1).tolist())


def compute_metric_interval(
    name: str, predictions: Predictions, y: Labels, groups: np.ndarray | None = None
) -> Interval:
    """Compute the metric `name`, with a 95% interval that stays within its possible values."""
    scores = get_metric_functions(y)[name](predictions, y)
    if name == "accuracy":
        return compute_proportion_interval(scores, groups)
    if name == "auc":
        rarest_count = int(np.unique(y, return_counts=True)[1].min())
        return compute_proportion_interval(scores, groups, rarest_count)
    interval = compute_mean_interval(scores, groups)
    mean, low, _ = interval
    # The log-loss of a density can be negative.
    if (name == "log_loss" and is_regression_target(y)) or not mean > 0:
        return interval
    # Losses are skewed to the right, which an interval of their logarithm follows.
    factor = math.exp((mean - low) / mean)
    return Interval(mean, mean / factor, mean * factor)
