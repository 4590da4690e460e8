"""Common steps of generators: standardization, Gaussian mixtures and matching the data support."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from jaxtyping import Float
from sklearn.neighbors import NearestNeighbors

from jaxft.data.splits import permute_with_class_coverage
from jaxft.data.table import Features, Labels, Table, compute_mean_and_std
from jaxft.errors import InputError, format_option
from jaxft.generators.base import FitRequest
from jaxft.generators.parallel import FIT_ERRORS, map_in_parallel
from jaxft.generators.search_spaces import sample_mixture_model

# A numeric column with at most this many distinct values is discrete.
MAX_DISCRETE_VALUES = 20
# The paper's limit on a table's size, which bounds the time to fit an ensemble.
MAX_FIT_ROWS = 1000
# Residuals are resampled from this fraction of the real rows on each side, ranked by prediction.
RESIDUAL_NEIGHBOR_FRACTION = 0.1
MAX_MIXTURE_ATTEMPTS = 50
NEIGHBOR_COUNT = 20
# The mean and standard deviation of the fraction of the distance that a row moves to a neighbor.
NEIGHBOR_FACTOR_MEAN_AND_STD = 0.15, 0.5
NEIGHBOR_SWAP_PROBABILITY = 0.4
MAX_RANDOM_SWAP_PROBABILITY = 0.3

Row = Float[np.ndarray, " features"]
Values = Float[np.ndarray, " _rows"]


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """The imputation and standardization that scikit-learn's models need.

    Attributes:
        table: The rows that the statistics come from: at most `MAX_FIT_ROWS`, untransformed.
        fill_values: The replacement of each feature's missing values.
        mean: The mean of each imputed feature.
        scale: The standard deviation of each imputed feature, or 1 if it is constant.
    """

    table: Table
    fill_values: Row
    mean: Row
    scale: Row

    @classmethod
    def from_table(cls, table: Table, rng: np.random.Generator) -> Preprocessor:
        """Compute the statistics on a random subset of `table` that has every class."""
        subset = table.take(permute_with_class_coverage(table.strata, rng)[:MAX_FIT_ROWS])
        x = subset.impute_missing().x
        scale = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)
        return cls(subset, subset.compute_fill_values(), x.mean(axis=0), scale)

    def standardize(self, x: Features) -> Features:
        """Impute the missing values of `x`, and convert it to z-scores."""
        return (np.where(np.isfinite(x), x, self.fill_values) - self.mean) / self.scale

    def encode_one_hot(self, x: Features) -> Features:
        """Return z-scores of the numeric columns, and indicators of the frequent categories."""
        z_scores = self.standardize(x)[:, ~self.table.categorical]
        indicators = [x[:, [index]] == codes for index, codes in self._frequent_codes.items()]
        return np.hstack([z_scores, *indicators], dtype=float)

    @cached_property
    def _frequent_codes(self) -> dict[int, Values]:
        codes = {}
        for index in np.flatnonzero(self.table.categorical).tolist():
            distinct, counts = np.unique(self.table.x[:, index], return_counts=True)
            codes[index] = distinct[np.argsort(-counts, kind="stable")[:MAX_DISCRETE_VALUES]]
        return codes

    def unstandardize(self, z_scores: Features) -> Features:
        """Convert `z_scores` to the features' original units."""
        return z_scores * self.scale + self.mean

    def standardize_target(self, y: Labels) -> Labels:
        """Convert a regression target to z-scores. Class labels are returned unchanged."""
        if not self.table.is_regression:
            return y
        mean, std = self._target_mean_and_std
        return (y - mean) / std

    def unstandardize_target(self, values: Values, *, match_support: bool) -> Labels:
        """Invert `standardize_target`; with `match_support`, project to the real support."""
        if not self.table.is_regression:
            return values.astype(int)
        mean, std = self._target_mean_and_std
        y = values * std + mean
        return _project_to_support(y, self.table.y, categorical=False) if match_support else y

    @cached_property
    def _target_mean_and_std(self) -> tuple[float, float]:
        mean, std = compute_mean_and_std(self.table.y)
        return mean, std or 1.0


def mix_neighbors(preprocessor: Preprocessor, row_count: int, rng: np.random.Generator) -> Features:
    """Make each row from a real one, with cells from its neighbors and a few from any row.

    A number moves towards or away from a neighbor's, by one factor for the whole row, which
    preserves the local correlations. A category is swapped for a neighbor's.
    """
    real = preprocessor.table
    x = np.where(np.isfinite(real.x), real.x, np.nan)
    search = NearestNeighbors(n_neighbors=min(NEIGHBOR_COUNT, len(real)))
    encoded = preprocessor.encode_one_hot(x)
    neighbors = search.fit(encoded).kneighbors(encoded, return_distance=False)
    indices = rng.integers(len(real), size=row_count)
    rows = x[indices]
    ranks = np.ones(row_count, int)
    for _ in range(2):
        # A row is its own nearest neighbor, and drawing it twice would copy it.
        ranks = np.maximum(rng.integers(neighbors.shape[1], size=row_count), ranks == 0)
        other = x[neighbors[indices, ranks]]
        factors = rng.normal(*NEIGHBOR_FACTOR_MEAN_AND_STD, (row_count, 1))
        swapped = np.where(rng.random(rows.shape) < NEIGHBOR_SWAP_PROBABILITY, other, rows)
        moved = rows + np.nan_to_num(factors * (other - rows))
        rows = np.where(real.categorical, swapped, moved)
    # Random cells break the small differences between collinear features, which regressors use.
    if not real.is_regression:
        random_cells = np.take_along_axis(x, rng.integers(len(real), size=rows.shape), axis=0)
        swap_probabilities = rng.uniform(0, MAX_RANDOM_SWAP_PROBABILITY, (row_count, 1))
        rows = np.where(rng.random(rows.shape) < swap_probabilities, random_cells, rows)
    return np.where(np.isnan(rows), np.nan, _project_columns(rows, real))


def sample_from_mixtures(
    preprocessor: Preprocessor,
    mixture_count: int,
    row_count: int,
    request: FitRequest,
    rng: np.random.Generator,
) -> tuple[list[Features], int]:
    """Fit Gaussian mixtures with random hyperparameters to `preprocessor.table`, and sample them.

    Returns:
        `mixture_count` arrays of shape (row_count, features), in the original units, and the
        number of fits that failed and were retried.
    """
    functions = [partial(_sample_from_mixture, preprocessor, row_count)] * mixture_count
    results = map_in_parallel(functions, rng, request.jobs)
    blocks = [x for x, _ in results]
    if request.lifelike:
        blocks = [match_data_support(x, preprocessor.table, rng) for x in blocks]
    return blocks, sum(failure_count for _, failure_count in results)


def _sample_from_mixture(
    preprocessor: Preprocessor, row_count: int, rng: np.random.Generator
) -> tuple[Features, int]:
    real_x = preprocessor.standardize(preprocessor.table.x)
    last_error = None
    for failure_count in range(MAX_MIXTURE_ATTEMPTS):
        try:
            z_scores, _ = sample_mixture_model(rng).fit(real_x).sample(row_count)
        except FIT_ERRORS as error:
            last_error = error
        else:
            # scikit-learn returns the samples sorted by component.
            return preprocessor.unstandardize(rng.permutation(z_scores)), failure_count
    raise InputError(
        f"No Gaussian mixture fits the training rows ({last_error}). "
        f"Try {format_option('generator', 'raw')}."
    )


def match_data_support(x: Features, real: Table, rng: np.random.Generator) -> Features:
    """Project each column of `x` to its support in `real`, and copy real rows' missing masks."""
    x = _project_columns(x, real)
    x[~np.isfinite(real.x)[rng.integers(len(real), size=len(x))]] = np.nan
    return x


def _project_columns(x: Features, real: Table) -> Features:
    x = x.copy()
    for values, real_values, categorical in zip(x.T, real.x.T, real.categorical, strict=True):
        values[:] = _project_to_support(values, real_values, categorical=categorical)
    return x


def _project_to_support(values: Values, real_values: Values, *, categorical: bool) -> Values:
    support = np.unique(real_values[np.isfinite(real_values)])
    if len(support) == 0:
        return values
    if categorical or len(support) <= MAX_DISCRETE_VALUES:
        return support[np.searchsorted((support[1:] + support[:-1]) / 2, values)]
    is_integer = (support % 1 == 0).all()
    return np.clip(values.round() if is_integer else values, support[0], support[-1])


def add_resampled_residuals(
    means: Values, real_means: Values, real_y: Values, rng: np.random.Generator
) -> Values:
    """Add to each mean the residual of a real row with a similar prediction.

    This preserves heteroscedastic noise.

    Args:
        means: Predictions for the synthetic rows, of shape (rows,).
        real_means: Predictions for the real rows, of shape (real rows,).
        real_y: Targets of the real rows, of the same shape.
        rng: Selects the neighbors.
    """
    order = np.argsort(real_means)
    radius = math.ceil(RESIDUAL_NEIGHBOR_FRACTION * len(real_y))
    ranks = np.searchsorted(real_means[order], means)
    neighbors = rng.integers(np.maximum(ranks - radius, 0), np.minimum(ranks + radius, len(order)))
    return means + (real_y - real_means)[order[neighbors]]


def discretize(values: Values, class_count: int, *, categorical: bool) -> Labels:
    """Convert `values` to at most `class_count` codes from 0, and at least two if they differ.

    A discrete column keeps its most frequent values and merges the rest into one class. Any other
    column is binned at its quantiles.
    """
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= class_count:
        return codes
    if categorical or len(distinct) <= MAX_DISCRETE_VALUES:
        by_frequency = np.argsort(-counts, kind="stable")
        bins = np.arange(len(distinct))
        bins[by_frequency[class_count:]] = by_frequency[class_count - 1]
    else:
        # Bin by mid-rank, so that the bin of one dominant value does not take all the others.
        bins = ((counts.cumsum() - counts / 2) * class_count / len(values)).astype(int)
    return np.unique(bins, return_inverse=True)[1][codes]
