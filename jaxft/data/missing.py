"""Inference of whether a word such as `NA` is a missing value or the name of a category."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxft.data.values import (
    AMBIGUOUS_NA_VALUES,
    format_cell_location,
    is_text,
    normalize_values,
    parse_numbers,
    parse_text,
)
from jaxft.errors import InputError, format_items, format_option

# Beside one of these labels, NA is North America.
REGION_NAME = re.compile(
    r"eur?|europe|emea|apac|apj|asia|latam|mena|anz|africa|oceania|oce?", re.IGNORECASE
)
UPPERCASE_CODE = re.compile(r"[A-Z]{2,5}")
# Uppercase labels that are answers or grades, not codes like NA.
ANSWER_WORD = re.compile(r"YES|NO|TRUE|FALSE|POS|NEG|PASS|FAIL|OK|GOOD|BAD|LOW|HIGH|MALE|ON|OFF")
# With more distinct numbers than this, the labels are a regression target.
MAX_NUMERIC_CLASSES = 10


def find_na_words(values: Iterable[object]) -> tuple[str, ...]:
    """Return the entries of `AMBIGUOUS_NA_VALUES` that occur in `values`."""
    distinct = values.drop_duplicates() if isinstance(values, pd.Series) else values
    words = {value.strip() for value in distinct if isinstance(value, str)}
    return tuple(word for word in AMBIGUOUS_NA_VALUES if word in words)


def infer_na_classes(
    labels: pd.Series, features: pd.DataFrame, is_declared: bool
) -> tuple[str, ...]:
    """Return the words in `labels` that name a class although they usually mean a missing value.

    `is_declared` is true if the `categorical` option lists the target. Undeclared, only `NA` can be
    a class, and only among region names or uppercase codes.
    """
    words = find_na_words(labels)
    if not words:
        return ()
    class_counts = normalize_values(labels).value_counts()
    classes = class_counts.index.to_series()
    if is_declared or isinstance(labels.dtype, pd.CategoricalDtype):
        is_numeric = np.isfinite(parse_numbers(classes)).all()
        return () if is_numeric and len(classes) > MAX_NUMERIC_CLASSES else words
    if "NA" not in words or classes.empty:
        return ()

    is_na = parse_text(labels, ["NA"]).isin(["NA"]).to_numpy(bool)
    numeric_column = _find_numeric_column_with_na(features)
    if any(REGION_NAME.fullmatch(name) for name in classes):
        if numeric_column is not None:
            raise InputError(
                f"The label {format_cell_location(labels, is_na.argmax())} may be a class beside "
                f"{format_items(classes)}, but NA is a missing number in column "
                f"{numeric_column!r}. Pass {_format_categorical_option(labels)} if it is a class, "
                f"or {format_option('missing', ['NA'])} if it is not."
            )
        return ("NA",)
    are_codes = all(
        UPPERCASE_CODE.fullmatch(name) and not ANSWER_WORD.fullmatch(name) for name in classes
    )
    if numeric_column is not None or not are_codes:
        return ()
    has_other_missing_values = class_counts.sum() + is_na.sum() < len(labels)
    is_as_frequent_as_a_class = 2 * is_na.sum() >= class_counts.median()
    return ("NA",) if has_other_missing_values or is_as_frequent_as_a_class else ()


def describe_na_labels(labels: pd.Series, na_classes: tuple[str, ...]) -> list[str]:
    """Return messages on how the ambiguous words in `labels` were read, with the override."""
    if na_classes:
        return [
            f"Read the label {format_items(na_classes)} as a class. If it means a missing value, "
            f"pass {format_option('missing', list(na_classes))}."
        ]
    words = find_na_words(labels)
    if not words or parse_text(labels).str.contains(r"\d").all():
        return []
    return [
        f"Read the label {format_items(words)} as a missing value. If it is a class, pass "
        f"{_format_categorical_option(labels)}."
    ]


def _format_categorical_option(labels: pd.Series) -> str:
    return format_option("categorical", [str(labels.name or "y")])


def _find_numeric_column_with_na(features: pd.DataFrame) -> str | None:
    """Find evidence that the program that wrote the table, often R, uses NA for missing values."""
    for name, values in features.items():
        if is_text(values) and "NA" in find_na_words(values):
            present = parse_text(values).dropna()
            if len(present) and not np.isnan(parse_numbers(present)).any():
                return str(name)
    return None
