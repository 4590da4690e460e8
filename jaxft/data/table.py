"""The numeric table, and padding to shapes that share compiled code."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int, Integer, Real
from scipy import linalg

Features = Float[np.ndarray, "rows features"]
# Integers are class indices, and floats are regression targets.
Labels = Real[np.ndarray, " rows"]
Probabilities = Float[np.ndarray, "rows classes"]
RowIndices = Int[np.ndarray, " selected"]
RowMask = Bool[np.ndarray, " rows"]
Values = Float[np.ndarray, " rows"]


@dataclass(frozen=True, eq=False)
class Table:
    """Labeled rows as NumPy arrays.

    Attributes:
        x: Numbers in their original units, categories as codes from 0, and NaN where missing.
        y: Integer class indices from 0, or float regression targets.
        categorical: Whether each feature is categorical.
        probabilities: Soft labels. If present, they replace `y` as the target of query rows.
        groups: Each row's group. No split divides a group.
        times: Each row's time. A split's test rows are later than its training rows.
    """

    x: Features
    y: Labels
    categorical: Bool[np.ndarray, " features"]
    probabilities: Probabilities | None = None
    groups: Integer[np.ndarray, " rows"] | None = None
    times: Values | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def is_regression(self) -> bool:
        return is_regression_target(self.y)

    @property
    def strata(self) -> Labels:
        """Each row's class. In a regression: 1 if its target differs from a majority value."""
        if not self.is_regression:
            return self.y
        differs_from_median = self.y != np.sort(self.y)[len(self) // 2]
        if 2 * differs_from_median.sum() < len(self):
            return differs_from_median.astype(int)
        return np.zeros(len(self), int)

    def count_samples(self) -> int:
        """Count the groups, whose rows may be perfectly correlated, or else the rows."""
        return len(self) if self.groups is None else len(np.unique(self.groups))

    def describe_rows(self) -> str:
        """Format the counts of rows, groups and times for a message."""
        groups = "" if self.groups is None else f" in {len(np.unique(self.groups))} groups"
        times = "" if self.times is None else f" at {len(np.unique(self.times))} times"
        return f"{len(self)} rows{groups}{times}"

    def take(self, rows: RowIndices) -> Table:
        """Return the rows at the integer indices `rows`, in that order."""
        return Table(
            self.x[rows],
            self.y[rows],
            self.categorical,
            take_optional(self.probabilities, rows),
            take_optional(self.groups, rows),
            take_optional(self.times, rows),
        )

    def concatenate_rows(self, other: Table) -> Table:
        """Append the rows of `other`. The result has groups or times only if both tables do."""
        probabilities = self.probabilities
        if probabilities is not None:
            class_count = probabilities.shape[1]
            probabilities = np.vstack([probabilities, other.get_target_probabilities(class_count)])
        return Table(
            np.concatenate([self.x, other.x]),
            np.concatenate([self.y, other.y]),
            self.categorical,
            probabilities,
            _concatenate_optional(self.groups, other.groups),
            _concatenate_optional(self.times, other.times),
        )

    def get_target_probabilities(self, class_count: int) -> Probabilities:
        """Return the soft labels or, without any, `y` one-hot encoded in `class_count` columns."""
        return np.eye(class_count)[self.y] if self.probabilities is None else self.probabilities

    def compute_fill_values(self) -> Float[np.ndarray, " features"]:
        """Return each numeric column's mean and each categorical column's mode; 0 if empty."""
        fill_values = np.zeros(self.x.shape[1])
        for index, column in enumerate(self.x.T):
            observed = column[np.isfinite(column)]
            if len(observed) == 0:
                continue
            if self.categorical[index]:
                fill_values[index] = np.bincount(observed.astype(int)).argmax()
            else:
                fill_values[index] = observed.mean()
        return fill_values

    def impute_missing(self) -> Table:
        """Replace missing and infinite features by their column's fill value."""
        return replace(self, x=np.where(np.isfinite(self.x), self.x, self.compute_fill_values()))


def take_optional(array: np.ndarray | None, indices: RowIndices) -> np.ndarray | None:
    """Return `array[indices]`, or None if `array` is None."""
    return None if array is None else array[indices]


def _concatenate_optional(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return None if first is None or second is None else np.concatenate([first, second])


def is_regression_target(y: Labels) -> bool:
    """Return whether `y` holds floats rather than class indices."""
    return y.dtype.kind == "f"


def compute_mean_and_std(values: Values) -> tuple[float, float]:
    """Return the mean and population standard deviation, without overflow on huge values."""
    mean = float((values / len(values)).sum())
    return mean, float(linalg.norm((values - mean) / np.sqrt(len(values))))


def round_up_to_bucket(row_count: int) -> int:
    """Round `row_count` up to a multiple of 32, and beyond 1,024 by at most a sixteenth."""
    step = max(32, 2 ** (row_count.bit_length() - 5))
    return row_count + -row_count % step


def pad_to_shape(array: np.ndarray, *shape: int) -> np.ndarray:
    """Return a copy of `array` with zeros appended along each axis up to `shape`."""
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
