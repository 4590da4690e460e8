"""Columns whose values reveal the target: row counters and relabelings of the target."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from jaxft.config import FinetuneConfig, Task
from jaxft.data.columns import Column
from jaxft.data.frames import has_column
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.schema import Schema
from jaxft.data.table import Labels, Table, Values, is_regression_target

# In fewer rows, an ordinary column can match either pattern by chance.
MIN_ROW_COUNT = 20
COUNTER_SIGNIFICANCE_LEVEL = 1e-4
# Fractions of the rows that may break the pattern, as typing errors do.
MAX_REPEATED_FRACTION = 0.02
MAX_MISMATCH_FRACTION = 0.01
# Of a change of units, after rounding.
MIN_CORRELATION = 0.9999


def encode_without_leaks(
    rows: LabeledFrame, config: FinetuneConfig, task: Task
) -> tuple[Schema, Table]:
    """Infer a schema that drops the columns that reveal the target, and encode `rows` with it.

    No such column is dropped if `config.detect_leakage` is false or `config.include` lists it.
    """
    schema = Schema.infer(rows, config, task)
    table = schema.encode(rows)
    if not config.detect_leakage:
        return schema, table
    target_name = re.escape(schema.target.name)
    target_name_pattern = re.compile(rf"(?<![a-z]){target_name}(?![a-z])", re.IGNORECASE)
    leaks = {}
    for column, values in zip(schema.features, table.x.T, strict=True):
        if has_column([*config.include, config.time_column], column.name):
            continue
        is_unitless_number = column.kind == "number" and not column.unit
        has_target_name = bool(target_name_pattern.search(column.name))
        # In an array without names, `y = 2 * X[:, 0]` is a simulation and not a change of units.
        is_simulated = table.is_regression and not (schema.named or np.array_equal(values, table.y))
        may_be_copy = column.kind != "date" and not is_simulated
        if may_be_copy and is_target_relabeling(values, table.y, has_target_name):
            leaks[column.name] = Column(column.name, "target copy")
        elif is_unitless_number and is_row_counter(values, table, rows.x.index):
            leaks[column.name] = Column(column.name, "counter")
    is_selected = np.array([column.name not in leaks for column in schema.features])
    # A table of nothing but such columns is a function that the user means to learn.
    if not is_selected.any():
        return schema, table
    columns = tuple(leaks.get(column.name, column) for column in schema.columns)
    table = replace(table, x=table.x[:, is_selected], categorical=table.categorical[is_selected])
    return replace(schema, columns=columns), table


def is_row_counter(values: Values, table: Table, index: pd.Index) -> bool:
    """Return whether `values` numbers the rows of `table`, or its groups, in any order."""
    if _is_counter(values):
        return True
    # A sample of a long table is too sparse for that test, but its index has the line numbers.
    if index.dtype.kind == "i" and index.nunique() >= MIN_ROW_COUNT:
        offsets = np.unique(values - index.to_numpy())
        if len(offsets) == 1 and offsets[0].is_integer():
            return True
    if table.groups is None:
        return False
    # Copies of a row repeat its number.
    pairs = pd.DataFrame({"group": table.groups, "value": values}).drop_duplicates()
    return _is_counter(pairs["value"].to_numpy())


def _is_counter(values: Values) -> bool:
    """Detect integers that are too dense in their range to be distinct by chance."""
    observed = values[np.isfinite(values)]
    if len(observed) < max(MIN_ROW_COUNT, len(values) / 2) or (observed % 1).any():
        return False
    distinct = np.unique(observed)
    repeated_count = len(observed) - len(distinct)
    if repeated_count > MAX_REPEATED_FRACTION * len(observed) or np.ptp(distinct) > 2**53:
        return False
    # Trimmed, so that a jump between two runs of numbers does not hide them.
    increments = np.diff(distinct).astype(np.int64)
    mean_increment = stats.trim_mean(increments / np.gcd.reduce(increments), 0.05)
    expected_repeats = len(distinct) / (2 * mean_increment)
    return bool(stats.poisson.cdf(repeated_count, expected_repeats) < COUNTER_SIGNIFICANCE_LEVEL)


def is_target_relabeling(values: Values, y: Labels, has_target_name: bool) -> bool:
    """Return whether `values` has one code for each class, or is the number `y` in other units.

    A nonlinear function of `y` may be the cause of a noiseless target, so it counts only if the
    column `has_target_name`, as "log_price" has for "price".
    """
    is_observed = ~np.isnan(values)
    is_mostly_observed = is_observed.sum() >= max(MIN_ROW_COUNT, len(y) / 2)
    if is_regression_target(y):
        observed = values[is_observed]
        if not (is_mostly_observed and _is_monotonic(observed, y[is_observed])):
            return False
        return has_target_name or abs(np.corrcoef(observed, y[is_observed])[0, 1]) > MIN_CORRELATION
    # A missing value is either missing at random or the code of one class.
    if is_mostly_observed and _is_one_to_one(values[is_observed], y[is_observed], y.max() + 1):
        return True
    return len(y) >= MIN_ROW_COUNT and _is_one_to_one(values, y, y.max() + 1)


def _is_one_to_one(values: Values, y: Labels, class_count: int) -> bool:
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) != class_count:
        return False
    counts = np.bincount(y * class_count + codes, minlength=class_count**2).reshape(class_count, -1)
    is_pure = counts.max(axis=1) >= (1 - MAX_MISMATCH_FRACTION) * np.maximum(counts.sum(axis=1), 1)
    return bool(is_pure.all()) and len(set(counts.argmax(axis=1))) == class_count


def _is_monotonic(values: Values, y: Labels) -> bool:
    """Either may be rounded more coarsely, but a few steps are a category with a large effect."""
    if 2 * len(np.unique(values)) <= len(np.unique(y)) or len(np.unique(y)) < MIN_ROW_COUNT / 2:
        return False
    for signed in (values, -values):
        ordered = signed[np.lexsort((signed, y))]
        if (ordered[1:] >= ordered[:-1]).all():
            return True
    return False
