"""The Grain pipeline from a fitted generator to batches of fixed-shape episodes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int, Real

from jaxft.config import MAX_CLASSES
from jaxft.data.histogram import BinEdges, HistogramDistribution
from jaxft.data.preprocessing import IDENTITY, View
from jaxft.data.scalers import ScalerFactory, fit_min_max_scaler
from jaxft.data.splits import make_holdout_split, permute_with_class_coverage
from jaxft.data.table import Table, pad_to_shape, round_up_to_bucket
from jaxft.errors import InputError
from jaxft.host import preserve_host_state
from jaxft.signals import ignore_sigint

with preserve_host_state():
    import grain

Dataset = grain.MapDataset

QUERY_FRACTION = 0.2
# A split in time samples its fraction, as a fixed one would make all episodes of real rows equal.
MAX_TEMPORAL_QUERY_FRACTION = 0.6
# Enough to prepare the next call of the train step while the current one runs.
PREFETCH_BATCH_COUNT = 10


class Sampler(Protocol):
    """A fitted generator."""

    def sample(self, rng: np.random.Generator, rows: int) -> Table:
        """Return a table of at most `rows` rows. Must be fast, and a pure function of `rng`."""
        ...


class Episode(NamedTuple):
    """One in-context learning task, padded with zeros. A batch has one more leading axis.

    Attributes:
        x_context: The preprocessed features of the context rows.
        y_context: Consecutive class codes from 0 or, in a regression, z-scores.
        context_rows: The number of context rows before padding.
        features: The number of features before padding.
        x_query: The preprocessed features of the query rows.
        y_query: Each query's target distribution over `query_outputs`; zeros for padding.
        query_outputs: The indices of every class or, in a regression, of the target's bin.
    """

    x_context: Float[np.ndarray, "*batch context features"]
    y_context: Real[np.ndarray, "*batch context"]
    context_rows: Int[np.ndarray, " *batch"]
    features: Int[np.ndarray, " *batch"]
    x_query: Float[np.ndarray, "*batch queries features"]
    y_query: Float[np.ndarray, "*batch queries targets"]
    query_outputs: Int[np.ndarray, "*batch queries targets"]


@dataclass(frozen=True, kw_only=True)
class EpisodeShape:
    """The maximum size of an episode.

    Attributes:
        row_count: Context and query rows together, before padding.
        feature_count: Features after padding.
        class_count: The network's maximum number of classes; 0 in a regression.
        query_fraction: The fraction of `row_count` that are queries.
    """

    row_count: int
    feature_count: int
    class_count: int
    query_fraction: float = QUERY_FRACTION

    @property
    def query_row_count(self) -> int:
        return max(1, round(self.query_fraction * self.row_count))

    @property
    def context_row_count(self) -> int:
        return self.row_count - self.query_row_count

    @property
    def padded_context_row_count(self) -> int:
        return round_up_to_bucket(self.context_row_count)

    @property
    def padded_query_row_count(self) -> int:
        """The largest query count of any shape with the same padded context."""
        fraction = self.query_fraction
        return round(self.padded_context_row_count * fraction / (1 - fraction))


class _Targets(NamedTuple):
    """The target fields of an `Episode`, before padding."""

    y_context: Real[np.ndarray, " context"]
    y_query: Float[np.ndarray, "queries targets"]
    query_outputs: Int[np.ndarray, "queries targets"]


@dataclass(frozen=True, eq=False)
class Episodes:
    """An infinite sequence of episodes. Episode i is a pure function of these fields and i.

    Attributes:
        sampler: The source of each episode's rows.
        shape: The size to which episodes are padded.
        seed: Seeds the sampling and the division into context and queries.
        view: The column order, class order and feature transform.
        bin_edges: A regressor's bin edges; None for a classifier.
        scaling: Fits the backbone's feature scaler.
    """

    sampler: Sampler
    shape: EpisodeShape
    seed: int
    view: View = IDENTITY
    bin_edges: BinEdges | None = None
    scaling: ScalerFactory = fit_min_max_scaler

    def __call__(self, index: int) -> Episode:
        """Return episode `index`. Raises `InputError` if the sampler's table is invalid."""
        rng = np.random.default_rng([self.seed, index])
        shape = self.shape
        table = self.sampler.sample(rng, shape.row_count)
        _check_sample(table, shape)
        context, queries = _split_context_and_queries(table, shape, rng)

        x_context, transform = self.view.fit(context, self.scaling)
        feature_count = x_context.shape[1]
        if feature_count > shape.feature_count:
            raise InputError(
                f"A generator's sample must have up to {shape.feature_count} features, "
                f"not {feature_count}."
            )
        if self.bin_edges is None:
            targets = self._encode_classes(context, queries, rng)
        else:
            targets = _encode_regression_targets(context, queries, self.bin_edges)

        context_size = shape.padded_context_row_count
        query_size = shape.padded_query_row_count
        target_shape = (query_size, max(1, shape.class_count))
        return Episode(
            x_context=pad_to_shape(x_context, context_size, shape.feature_count),
            y_context=pad_to_shape(targets.y_context, context_size),
            context_rows=np.array(len(context), np.int32),
            features=np.array(feature_count, np.int32),
            x_query=pad_to_shape(transform(queries.x), query_size, shape.feature_count),
            y_query=pad_to_shape(targets.y_query.astype(np.float32), *target_shape),
            query_outputs=pad_to_shape(targets.query_outputs.astype(np.int32), *target_shape),
        )

    def to_dataset(self, batch_size: int) -> Dataset:
        """Return an infinite dataset of batches of `batch_size` consecutive episodes."""
        return make_endless_dataset(self, batch_size)

    def _encode_classes(self, context: Table, queries: Table, rng: np.random.Generator) -> _Targets:
        """Map classes to the view's codes. A query whose class the context lacks has weight 0."""
        classes, class_indices = np.unique(context.y, return_inverse=True)
        output_codes = self.view.make_output_codes(len(classes), self.shape.class_count)
        codes = output_codes[rng.integers(len(output_codes))].codes
        class_count = queries.y.max(initial=classes[-1]) + 1
        probabilities = queries.get_target_probabilities(class_count)[:, classes]
        y_query = probabilities @ np.eye(codes.max() + 1)[codes]
        y_query /= np.maximum(y_query.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        y_context = codes[class_indices].astype(np.int32)
        return _Targets(y_context, y_query, np.indices(y_query.shape)[1])


def make_endless_dataset(get_example: Callable[[int], object], batch_size: int) -> Dataset:
    """Create a dataset whose batch i stacks `get_example(j)` from j = `i * batch_size` on."""
    # When it mixes datasets, Grain treats only a repeated one as infinite.
    return grain.MapDataset.range(sys.maxsize // 2).map(get_example).batch(batch_size).repeat()


def zip_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Create a dataset whose element i is the tuple of element i of each of `datasets`."""
    return grain.experimental.ZipMapDataset(datasets)


def iterate_dataset(dataset: Dataset, start: int, worker_count: int) -> grain.DatasetIterator:
    """Iterate over `dataset` from index `start`, with prefetching.

    Elements are prepared in `worker_count` processes or, if that is 0, on one thread. They do not
    depend on `worker_count`.
    """
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCH_BATCH_COUNT)
    iterable = dataset[start:].to_iter_dataset(options)
    if worker_count:
        worker_options = grain.MultiprocessingOptions(worker_count, per_worker_buffer_size=2)
        iterable = iterable.mp_prefetch(worker_options, worker_init_fn=ignore_sigint)
    return iterable.__iter__()


def _split_context_and_queries(
    table: Table, shape: EpisodeShape, rng: np.random.Generator
) -> tuple[Table, Table]:
    """Split `table`. Unless it has times, the context contains every class."""
    table = table.take(permute_with_class_coverage(table.strata, rng))
    if table.times is not None:
        fraction = rng.uniform(shape.query_fraction, MAX_TEMPORAL_QUERY_FRACTION)
        context, queries = make_holdout_split(table, fraction, rng, require_every_class=False)
    elif table.groups is not None:
        context, queries = make_holdout_split(table, shape.query_fraction, rng)
    else:
        proportional_count = len(table) * shape.context_row_count // shape.row_count
        context_row_count = max(len(np.unique(table.strata)), proportional_count)
        context, queries = np.split(np.arange(len(table)), [context_row_count])
    return (
        table.take(context[: shape.context_row_count]),
        table.take(queries[: shape.query_row_count]),
    )


def _encode_regression_targets(context: Table, queries: Table, bin_edges: BinEdges) -> _Targets:
    distribution = HistogramDistribution.from_targets(context.y, bin_edges)
    y_context = distribution.standardize(context.y).astype(np.float32)
    bin_indices = distribution.get_bin_indices(queries.y)[:, None]
    return _Targets(y_context, np.ones(bin_indices.shape), bin_indices)


def _check_sample(table: object, shape: EpisodeShape) -> None:
    """Validate a custom generator's sample, as JAX raises no error for a label out of range."""
    if not isinstance(table, Table):
        raise InputError(
            f"A generator's sample must be a jaxft.Table, not a {type(table).__name__}."
        )
    x = table.x
    y = table.y
    if x.ndim != 2 or x.size == 0 or y.shape != x.shape[:1] or len(x) > shape.row_count:
        raise InputError(
            f"A generator's sample must have up to {shape.row_count} rows, each with features and "
            f"a label, but x has shape {x.shape} and y has shape {y.shape}."
        )
    if np.shape(table.categorical) != x.shape[1:]:
        raise InputError(
            "A generator's sample must specify for each feature whether it is categorical, but x "
            f"has shape {x.shape} and categorical has shape {np.shape(table.categorical)}."
        )
    if shape.class_count == 0:
        if not table.is_regression or not np.isfinite(y).all():
            raise InputError("In a regression, y of a generator's sample must be finite floats.")
    elif y.dtype.kind not in "iu" or y.min() < 0 or y.max() >= MAX_CLASSES:
        raise InputError(f"y of a generator's sample must be integers from 0 to {MAX_CLASSES - 1}.")
    probabilities = table.probabilities
    if probabilities is not None and (
        probabilities.ndim != 2
        or len(probabilities) != len(y)
        or probabilities.shape[1] <= y.max()
        or not (probabilities >= 0).all()
    ):
        raise InputError(
            "probabilities of a generator's sample must be non-negative, with shape "
            f"(rows, classes). Its shape is {probabilities.shape}."
        )
