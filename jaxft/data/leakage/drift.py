"""Detection of a date column along which the target drifts."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from jaxft.data.table import Table

Times = Float[np.ndarray, " rows"]
Responses = Float[np.ndarray, "rows responses"]

# A birth date is an age, which new rows do not exceed.
BIRTH_DATE_NAME = re.compile(r"birth|born|(?<![a-z])dob(?![a-z])", re.IGNORECASE)
# Times of day are parsed as 1900-01-01.
FIRST_DATE_SECONDS = pd.Timestamp("1900-01-02", tz="UTC").timestamp()
# Fewer cannot be divided among test rows, validation rows, queries and context.
MIN_TIME_COUNT = 5
MIN_ROW_COUNT = 30
SIGNIFICANCE_LEVEL = 1e-3
MIN_EXPLAINED_VARIANCE = 0.02
# A few long periods show a trend, and many short ones an autocorrelation.
MIN_PERIOD_COUNT = 4
MIN_ROWS_PER_PERIOD = 5
MIN_ROWS_PER_COEFFICIENT = 5


def find_drift_column(table: Table, date_indices: dict[str, int]) -> str | None:
    """Find the date column that explains most of the target's variance, if any explains some.

    Args:
        table: Encoded rows. Of each group only one row is used, as the others are not independent.
        date_indices: The index in `table.x` of each date column, by name.
    """
    if not date_indices:
        return None
    if table.groups is not None and len(np.unique(table.groups)) >= MIN_ROW_COUNT:
        # Shuffled, since each group's first row in a sorted file may have the same date.
        table = table.take(np.random.default_rng(0).permutation(len(table)))
        table = table.take(np.unique(np.asarray(table.groups), return_index=True)[1])
    responses = _make_responses(table, list(date_indices.values()))
    explained_variances = {
        name: _measure_drift(table.x[:, index], responses)
        for name, index in date_indices.items()
        if not BIRTH_DATE_NAME.search(name)
    }
    name = max(explained_variances, key=explained_variances.__getitem__, default=None)
    return name if name and explained_variances[name] >= MIN_EXPLAINED_VARIANCE else None


def _make_responses(table: Table, date_indices: list[int]) -> Responses:
    """Return the target and its linear residuals, in which strong features cannot hide a drift."""
    if table.is_regression:
        targets = stats.rankdata(table.y)[:, None]
    else:
        targets = np.eye(table.y.max() + 1)[table.y]
    ranks = stats.rankdata(np.delete(table.impute_missing().x, date_indices, axis=1), axis=0)
    design = np.c_[np.ones(len(table)), ranks]
    if len(table) < MIN_ROWS_PER_COEFFICIENT * design.shape[1]:
        return targets
    return np.c_[targets, targets - design @ np.linalg.lstsq(design, targets)[0]]


def _measure_drift(times: Times, responses: Responses) -> float:
    """Return the largest significant fraction of a response's variance between periods, or 0."""
    is_observed = np.isfinite(times)
    if is_observed.sum() < max(MIN_ROW_COUNT, len(times) / 2):
        return 0.0
    times = times[is_observed]
    if len(np.unique(times)) < MIN_TIME_COUNT or times.max() < FIRST_DATE_SECONDS:
        return 0.0
    row_count = len(times)
    responses = responses[is_observed]
    # The chi-squared approximation fails for a class with a few rows.
    is_usable = (responses != np.median(responses, axis=0)).sum(axis=0) >= MIN_ROW_COUNT / 3
    scores = np.asarray(stats.zscore(responses[:, is_usable]))
    positions = (stats.rankdata(times, method="min") - 1) / row_count
    period_counts = MIN_PERIOD_COUNT, np.sqrt(row_count), row_count / MIN_ROWS_PER_PERIOD
    largest = 0.0
    for period_count in period_counts:
        periods = pd.DataFrame(scores).groupby((positions * int(period_count)).astype(int))
        sums_of_squares = (periods.sum() ** 2).div(periods.size(), axis=0).sum().to_numpy()
        degrees = periods.ngroups - 1
        p_values = stats.chi2.sf(sums_of_squares, degrees) * len(period_counts) * scores.shape[1]
        explained = (sums_of_squares - degrees)[p_values < SIGNIFICANCE_LEVEL] / (
            row_count - degrees
        )
        largest = max(largest, explained.max(initial=0))
    return float(largest)
