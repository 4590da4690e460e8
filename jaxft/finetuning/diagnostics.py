"""The scores of a decision rule, and the points of the report's curves, as JSON values."""

from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from jaxft.data.table import Probabilities, RowMask, Table, Values, take_optional
from jaxft.finetuning.decision import Decision
from jaxft.finetuning.evaluation import count_calibration_bins, serialize_interval
from jaxft.metrics import CDF, MEAN, Predictions, compute_proportion_interval

MAX_CURVE_POINTS = 200
# Of the interval between the default quantiles of `predict`.
NOMINAL_COVERAGE = 0.9


def compute_diagnostics(
    predictions: Predictions, table: Table, decision: Decision | None
) -> dict[str, Any]:
    """Return a classifier's "decision" and "curves", or a regressor's "coverage" and "curves"."""
    if decision is None:
        return _diagnose_regressor(predictions, table)
    scores = predictions[:, decision.positive_index]
    is_positive = table.y == decision.positive_index
    has_both_classes = 0 < is_positive.sum() < len(table)
    return {
        "decision": score_decision(predictions, table, decision),
        "curves": _compute_curves(scores, is_positive, table) if has_both_classes else None,
    }


def score_decision(
    probabilities: Probabilities, table: Table, decision: Decision
) -> dict[str, Any]:
    """Compute the rates of `decision`, and its confusion matrix, with a row for each true class."""
    predicted = decision.predict_classes(probabilities)
    is_positive = table.y == decision.positive_index
    is_flagged = predicted == decision.positive_index
    labels = np.arange(probabilities.shape[1])
    return decision._asdict() | {
        "sensitivity": _compute_rate(is_flagged, is_positive, table),
        "specificity": _compute_rate(~is_flagged, ~is_positive, table),
        "precision": _compute_rate(is_positive, is_flagged, table),
        "accuracy": _compute_rate(predicted == table.y, np.ones(len(table), bool), table),
        "confusion_matrix": confusion_matrix(table.y, predicted, labels=labels).tolist(),
    }


def _compute_rate(is_hit: RowMask, is_counted: RowMask, table: Table) -> dict[str, float | None]:
    """Return the fraction of hits among the counted rows, with its interval."""
    indices = np.flatnonzero(is_counted)
    hits = is_hit[indices].astype(float)
    groups = take_optional(table.groups, indices)
    return serialize_interval(compute_proportion_interval(hits, groups))


def _compute_curves(scores: Values, is_positive: RowMask, table: Table) -> dict[str, Any]:
    false_positive_rates, true_positive_rates, _ = roc_curve(is_positive, scores)
    precisions, recalls, _ = precision_recall_curve(is_positive, scores, drop_intermediate=True)
    quantiles = np.linspace(0, 1, count_calibration_bins(len(table)) + 1)[1:-1]
    bins = np.searchsorted(np.quantile(scores, quantiles), scores)
    return {
        "roc": _thin_points(false_positive_rates, true_positive_rates),
        # The last point is a convention, not a threshold.
        "precision_recall": _thin_points(recalls[:-1], precisions[:-1]),
        "risk": [
            {"predicted": float(scores[bins == index].mean())}
            | _compute_rate(is_positive, bins == index, table)
            for index in np.unique(bins)
        ],
    }


def _diagnose_regressor(predictions: Predictions, table: Table) -> dict[str, Any]:
    is_covered = np.abs(2 * predictions[:, CDF] - 1) <= NOMINAL_COVERAGE
    order = np.argsort(predictions[:, MEAN])
    means = predictions[order, MEAN]
    coverage = _compute_rate(is_covered, np.ones(len(table), bool), table)
    return {
        "coverage": {"nominal": NOMINAL_COVERAGE} | coverage,
        "curves": {"residuals": _thin_points(means, table.y[order] - means)},
    }


def _thin_points(x: np.ndarray, y: np.ndarray) -> dict[str, list[float]]:
    """Keep up to `MAX_CURVE_POINTS` evenly spaced points, among them the first and the last."""
    indices = np.linspace(0, len(x) - 1, min(len(x), MAX_CURVE_POINTS)).round().astype(int)
    return {"x": x[indices].tolist(), "y": y[indices].tolist()}
