"""Detection of rows to predict that are unlike the training rows."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxft.data.frames import to_frame
from jaxft.data.schema import CellMask, Schema
from jaxft.data.table import Features, Table, Values
from jaxft.errors import UnusualInputWarning, format_items

# A value is out of range if it exceeds a training extreme by this multiple of that extreme's
# distance from the median. A long tail, where new extremes are common, thus gets a wide margin.
TAIL_MARGIN = 3
# As a fraction of the training range, for a side on which the median is near the extreme.
MIN_RANGE_MARGIN = 0.25
# A warning points at the first caller outside this directory.
PACKAGE_DIRECTORY = str(Path(__file__).parents[1])

Ranges = Float[np.ndarray, "features 2"]


class UnusualValues(NamedTuple):
    """The values of a table for which a prediction is an extrapolation."""

    # Of the features.
    names: np.ndarray
    is_out_of_range: CellMask
    is_unseen: CellMask

    def format_message(self) -> str:
        """Count the rows and name the columns, or return "" if no value is unusual."""
        is_unusual = (self.is_out_of_range | self.is_unseen).any(axis=1)
        if not is_unusual.any():
            return ""
        causes = [
            f"{mask.any(axis=1).sum()} with {cause} in {format_items(self.names[mask.any(axis=0)])}"
            for cause, mask in (
                ("a value far outside the training range", self.is_out_of_range),
                ("an unseen category, which counts as missing,", self.is_unseen),
            )
            if mask.any()
        ]
        return (
            f"The predictions for {is_unusual.sum()} of {len(is_unusual)} rows are unreliable: "
            f"{'; '.join(causes)}."
        )

    def format_rows(self) -> np.ndarray:
        """Return a string for each row that names its unusual values, or is empty."""
        descriptions = np.full(len(self.is_unseen), "", object)
        masks = {"out of range": self.is_out_of_range, "unseen category": self.is_unseen}
        for cause, mask in masks.items():
            for index in np.flatnonzero(mask.any(axis=0)):
                descriptions[mask[:, index]] += f"; {cause}: {self.names[index]}"
        return np.array([text.removeprefix("; ") for text in descriptions], object)

    def warn(self) -> None:
        """Issue an `UnusualInputWarning` if any value is unusual."""
        if message := self.format_message():
            warnings.warn(message, UnusualInputWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))


def find_usual_ranges(table: Table) -> Ranges:
    """Return each feature's lowest and highest usual value. Those of a category span its codes."""
    low_margin, high_margin = np.transpose(
        [
            (0.0, 0.0) if is_categorical else _compute_margins(column)
            for column, is_categorical in zip(table.x.T, table.categorical, strict=True)
        ]
    )
    # An infinite training value, or an overflow, leaves its side unbounded.
    with np.errstate(over="ignore"):
        extremes = np.fmin.reduce(table.x) - low_margin, np.fmax.reduce(table.x) + high_margin
    return np.column_stack(extremes)


def _compute_margins(values: Values) -> tuple[float, float]:
    """Return how far below and above its finite `values` a feature's usual range extends."""
    finite = np.sort(values[np.isfinite(values)])
    if len(finite) == 0:
        return 0.0, 0.0
    # Python's floats overflow to infinity without a warning.
    low, median, high = finite[[0, len(finite) // 2, -1]].tolist()
    min_margin = MIN_RANGE_MARGIN * (high - low)
    return (
        max(TAIL_MARGIN * (median - low), min_margin),
        max(TAIL_MARGIN * (high - median), min_margin),
    )


def find_unusual_values(
    frame: pd.DataFrame, encoded: Features, schema: Schema, ranges: Ranges
) -> UnusualValues:
    """Find the unusual values of `frame`, which `schema` encodes as `encoded`."""
    return UnusualValues(
        np.array([column.name for column in schema.features], object),
        (encoded < ranges[:, 0]) | (encoded > ranges[:, 1]),
        schema.find_unseen_categories(frame, encoded),
    )


def encode_new_rows(x: object, schema: Schema, ranges: Ranges) -> tuple[Features, UnusualValues]:
    """Encode `x`, which `to_frame` accepts, and find its unusual values."""
    frame = to_frame(x)
    encoded = schema.encode_features(frame)
    return encoded, find_unusual_values(frame, encoded, schema, ranges)
