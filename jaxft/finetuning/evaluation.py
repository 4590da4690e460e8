"""Scores of the selected predictor, the untuned one and the baselines, as JSON values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxft.data.columns import Target
from jaxft.data.table import Labels, Table, is_regression_target
from jaxft.metrics import (
    CDF,
    MEAN,
    Interval,
    Predictions,
    compute_metric_interval,
    compute_paired_interval,
    compute_row_accuracies,
    get_metric_functions,
)

MAX_CALIBRATION_BINS = 10
ROWS_PER_CALIBRATION_BIN = 20
# The nominal coverages of the central prediction intervals in a regressor's calibration curve.
COVERAGE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def blend_predictions(
    untuned: Predictions, tuned: Predictions | None, tuned_weight: float
) -> Predictions:
    """Return the weighted mean of the two predictions, or `untuned` if `tuned` is None."""
    return untuned if tuned is None else (1 - tuned_weight) * untuned + tuned_weight * tuned


def compare_predictions(
    untuned: Predictions,
    tuned: Predictions | None,
    tuned_weight: float,
    table: Table,
    target: Target,
    *,
    floor: float,
    used_for_selection: bool,
    baselines: Mapping[str, Predictions] | None = None,
) -> dict[str, Any]:
    """Score the untuned predictor, the tuned members and the selected ensemble of both.

    Args:
        untuned: The untuned predictor's predictions for `table`.
        tuned: The predictions of the tuned members alone, if there are any.
        tuned_weight: The weight of `tuned` in the selected ensemble.
        table: The labeled rows.
        target: Gives the names of the classes.
        floor: The least mean that a regression predicts.
        used_for_selection: Whether `table` selected the model, which biases its scores.
        baselines: The predictions of further models to score, by name.

    Returns:
        The value of "validation" or "test" in a run's verdict.
    """
    selected = blend_predictions(untuned, tuned, tuned_weight)
    models = {"untuned": untuned, "tuned": tuned, "kept": selected}
    return score_models(models, table, target, floor, baselines) | {
        "used_for_selection": used_for_selection,
        "change": compute_changes(bound_means(selected, floor), bound_means(untuned, floor), table),
        "calibration": {
            "untuned": compute_calibration(untuned, table.y),
            "kept": compute_calibration(selected, table.y),
        },
    }


def score_models(
    models: Mapping[str, Predictions | None],
    table: Table,
    target: Target,
    floor: float,
    baselines: Mapping[str, Predictions] | None = None,
) -> dict[str, Any]:
    """Count the rows of `table`, and compute each model's metrics and their intervals.

    Args:
        models: Predictions by name. With `baselines`, one name must be "kept".
        table: The labeled rows.
        target: Gives the names of the classes.
        floor: The least mean that a regression predicts. It applies after blending.
        baselines: Further predictions by name, from which the change to "kept" is computed too.
    """
    y = table.y
    baselines = baselines or {}
    bounded = {
        model: bound_means(predictions, floor)
        for model, predictions in {**models, **baselines}.items()
        if predictions is not None
    }
    scores: dict[str, Any] = {"rows": len(y), "unscored_classes": list_unscored_classes(y, target)}
    if target.classes is not None:
        counts = np.bincount(y, minlength=len(target.classes)).tolist()
        scores["class_counts"] = dict(zip(target.column.levels, counts, strict=True))
    scores |= dict.fromkeys(models) | {"intervals": {}}
    for model, predictions in bounded.items():
        intervals = {
            name: serialize_interval(compute_metric_interval(name, predictions, y, table.groups))
            for name in get_metric_functions(y)
        }
        scores[model] = {name: interval.pop("mean") for name, interval in intervals.items()}
        scores["intervals"][model] = intervals
    for model in baselines:
        scores[f"change_from_{model}"] = compute_changes(bounded["kept"], bounded[model], table)
    return scores


def compute_changes(
    predictions: Predictions, reference: Predictions, table: Table
) -> dict[str, dict[str, float | None]]:
    """Compute each metric of `predictions` minus that of `reference`, with a paired interval."""
    y = table.y
    return {
        name: serialize_interval(
            compute_paired_interval(score(predictions, y), score(reference, y), groups=table.groups)
        )
        for name, score in get_metric_functions(y).items()
    }


def serialize_interval(interval: Interval) -> dict[str, float | None]:
    """Return `mean`, `low` and `high`, each of which is None if undefined."""
    return _replace_nan(interval._asdict())


def count_calibration_bins(row_count: int) -> int:
    """Return the number of points in a calibration curve of `row_count` rows."""
    return min(max(row_count // ROWS_PER_CALIBRATION_BIN, 1), MAX_CALIBRATION_BINS)


def list_unscored_classes(y: Labels, target: Target) -> list[str]:
    """List the classes of `target` that have no row in `y`."""
    return [] if target.classes is None else list(map(str, np.delete(target.classes, np.unique(y))))


def compute_mean_scores(predictions: Predictions, y: Labels) -> dict[str, float | None]:
    """Compute each metric, by name. An undefined metric is None."""
    return _replace_nan(
        {name: score(predictions, y).mean() for name, score in get_metric_functions(y).items()}
    )


def bound_means(predictions: Predictions, floor: float) -> Predictions:
    """Raise a regression's means to `floor`, which is minus infinity in a classification."""
    bounded = predictions.copy()
    bounded[:, MEAN] = np.maximum(bounded[:, MEAN], floor)
    return bounded


def compute_calibration(predictions: Predictions, y: Labels) -> dict[str, list[float]]:
    """Compute the coverage of central intervals, or the accuracy in bins of confidence."""
    if is_regression_target(y):
        is_covered = np.abs(2 * predictions[:, [CDF]] - 1) <= COVERAGE_LEVELS
        return {"confidence": list(COVERAGE_LEVELS), "accuracy": is_covered.mean(axis=0).tolist()}
    # Imported here: it imports much of scikit-learn, which would delay the first train step.
    from sklearn.calibration import calibration_curve

    accuracy, confidence = calibration_curve(
        compute_row_accuracies(predictions, y),
        np.minimum(predictions.max(axis=1), 1),
        pos_label=1,
        n_bins=count_calibration_bins(len(y)),  # pyright: ignore[reportArgumentType]
        strategy="quantile",
    )
    return {"confidence": confidence.tolist(), "accuracy": accuracy.tolist()}


def _replace_nan(values: dict[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else float(value) for name, value in values.items()}
