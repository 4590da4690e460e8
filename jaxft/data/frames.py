"""Conversion of array-like inputs to pandas objects, and column lookup by name."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxft.errors import InputError, format_items

# Several messages use scikit-learn's phrases, which its estimator checks match.


def to_frame(x: Any) -> pd.DataFrame:
    """Convert a pandas, polars or pyarrow table, records or a 2-D array-like to a DataFrame."""
    if sparse.issparse(x):
        raise InputError("X is sparse, but must be a DataFrame or a dense array.")
    frame = _convert_from_records(_convert_from_arrow(x))
    if not isinstance(frame, pd.DataFrame):
        array = np.asarray(frame, object if isinstance(frame, list) else None)
        if array.ndim != 2:
            raise InputError(f"Reshape your data: X has shape {array.shape}, not (rows, features).")
        frame = pd.DataFrame(array).infer_objects()
    if frame.shape[1] == 0:
        raise InputError(
            f"X has 0 feature(s) (shape={frame.shape}) while a minimum of 1 is required."
        )
    if any(dtype.kind == "c" for dtype in frame.dtypes):
        raise InputError("Complex data not supported.")
    return frame


def to_series(values: Any, name: str) -> pd.Series:
    """Convert `values`, of shape (rows,) or (rows, 1), to a Series. Errors call it `name`."""
    if values is None:
        raise InputError(f"jaxft requires {name} to be passed, but the target {name} is None.")
    values = _convert_from_arrow(values)
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pd.Categorical):
        return pd.Series(values)
    if not isinstance(values, pd.DataFrame):
        values = np.asarray(values, object if isinstance(values, list) else None)
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise InputError(f"{name} must have one value for each row, not shape {values.shape}.")
    if values.ndim == 2:
        # Imported here, so that a command rejects an invalid file without loading scikit-learn.
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    return pd.DataFrame(values).infer_objects().iloc[:, 0]


def has_names(frame: pd.DataFrame) -> bool:
    """Return whether any column label of `frame` is a string."""
    return any(isinstance(name, str) for name in frame.columns)


def find_columns(names: Iterable[object], requested: Sequence[object]) -> list[int]:
    """Return the index in `names` of each name in `requested`.

    Without an exact match, case and surrounding whitespace are ignored, and an underscore equals a
    space. Raises `InputError` for a name that matches no column, or several.
    """
    exact_names = [str(name) for name in names]
    normalized_names = list(map(_normalize_name, exact_names))
    exact_counts = Counter(exact_names)
    normalized_counts = Counter(normalized_names)
    indices = []
    missing_names = []
    for name in map(str, requested):
        normalized = _normalize_name(name)
        match_count = exact_counts[name] or normalized_counts[normalized]
        if match_count > 1:
            raise InputError(f"{match_count} columns are named {name!r}. Names must be unique.")
        if match_count == 0:
            missing_names.append(name)
        elif name in exact_counts:
            indices.append(exact_names.index(name))
        else:
            indices.append(normalized_names.index(normalized))
    if missing_names:
        raise InputError(
            f"No column is named {format_items(missing_names)}. "
            f"The columns are {format_items(exact_names)}."
        )
    return indices


def has_column(names: Iterable[object], name: object) -> bool:
    """Return whether `names` contains `name`, as `find_columns` matches it."""
    return _normalize_name(name) in map(_normalize_name, names)


def _normalize_name(name: object) -> str:
    return str(name).strip().casefold().replace("_", " ")


def _convert_from_records(data: Any) -> Any:
    """Convert one record, a sequence of records, or a mapping from names to columns."""
    if isinstance(data, Mapping):
        if any(map(pd.api.types.is_list_like, data.values())):
            try:
                return pd.DataFrame(dict(data))
            except ValueError as error:
                raise InputError(f"The values of X are not columns of a table: {error}") from None
        data = [data]
    if isinstance(data, list | tuple) and any(isinstance(row, Mapping) for row in data):
        if not all(isinstance(row, Mapping) for row in data):
            raise InputError("Some rows of X are dictionaries, so all of them must be.")
        return pd.DataFrame(list(map(dict, data)))
    return data


def _convert_from_arrow(data: Any) -> Any:
    """Use the `to_pandas` method of polars and pyarrow objects, which preserves column types."""
    return data.to_pandas() if hasattr(type(data), "to_pandas") else data
