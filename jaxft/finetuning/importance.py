"""Permutation importance of the input columns, with confidence intervals over the rows."""

import math
from typing import Any

import numpy as np
import pandas as pd

from jaxft.data.schema import Schema
from jaxft.data.splits import permute_with_class_coverage
from jaxft.data.table import Features, Labels, Table
from jaxft.errors import InputError
from jaxft.finetuning.ensemble import Predictor
from jaxft.metrics import Interval, compute_mean_interval, compute_row_losses, compute_row_rmses
from jaxft.progress import track_progress

# The default number of predictions for each column: a sample of the rows, or several permutations.
PREDICTIONS_PER_COLUMN = 1000
MAX_REPEAT_COUNT = 5


def compute_importance(
    predictor: Predictor,
    schema: Schema,
    table: Table,
    seed: int,
    max_rows: int = PREDICTIONS_PER_COLUMN,
) -> pd.DataFrame:
    """Compute the increase in log-loss or RMSE on `table` when a column's values are permuted.

    Returns:
        A row for each column of `schema`, by name and in decreasing importance, with the columns
        `importance`, `low` and `high`. A column that is not a feature has zeros.
    """
    # Imported here, as sklearn.inspection is slow to import and only this function needs it.
    from sklearn.dummy import DummyRegressor
    from sklearn.inspection import permutation_importance

    if min(len(table), max_rows) < 2:
        raise InputError(f"Importance needs at least 2 rows, not {min(len(table), max_rows)}.")
    order = permute_with_class_coverage(table.strata, np.random.default_rng(seed))
    table = table.take(order[:max_rows])
    repeat_count = min(math.ceil(PREDICTIONS_PER_COLUMN / len(table)), MAX_REPEAT_COUNT)
    compute_losses = compute_row_rmses if table.is_regression else compute_row_losses
    progress = track_progress(range(1 + repeat_count * len(schema.features)), "permutations")

    def score_rows(_: object, x: Features, y: Labels) -> dict[str, float]:
        """Each row is a metric of its own, so that the interval can be paired by row."""
        next(progress, None)
        losses = compute_losses(predictor.predict_points(x).reshape(len(x), -1), y)
        return {str(index): -loss for index, loss in enumerate(losses)}

    # The scorer predicts, so the estimator is a placeholder.
    results: Any = permutation_importance(
        DummyRegressor(),
        table.x,
        table.y,
        scoring=score_rows,
        n_repeats=repeat_count,
        n_jobs=1,
        random_state=seed % 2**32,
    )
    next(progress, None)
    increases = iter(np.column_stack([result.importances_mean for result in results.values()]))
    intervals = [
        compute_mean_interval(next(increases), table.groups)
        if column.is_feature
        else Interval(0.0, 0.0, 0.0)
        for column in schema.columns
    ]
    names = [column.name for column in schema.columns]
    index = pd.Index(names if schema.named else range(len(names)), name="column")
    frame = pd.DataFrame(list(map(tuple, intervals)), index, ["importance", "low", "high"])
    return frame.sort_values("importance", ascending=False, kind="stable")
