"""The generator protocol, and the sampler that most generators return."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np

from jaxft.data.episodes import Sampler
from jaxft.data.splits import permute_with_class_coverage
from jaxft.data.table import Features, RowIndices, Table

# A synthetic table is this many episodes long, so that two episodes have few rows in common.
EPISODES_PER_TABLE = 4
# A larger table is first narrowed to this many rows, so that a sample's time is bounded.
MAX_POOL_ROWS = 10_000


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    """The arguments of `Generator.fit` other than the training rows.

    Attributes:
        rows: The number of rows in one episode.
        seed: The random seed.
        lifelike: Whether synthetic rows must match the table's categories, ranges and patterns of
            missing values.
        jobs: The number of processes for fitting, as joblib's `n_jobs`.
        backbone: The base model. `backbone(context, x)` returns the probabilities of the context's
            classes, of shape (rows, classes), or means, of shape (rows,). Valid only during `fit`.
    """

    rows: int
    seed: int = 0
    lifelike: bool = True
    jobs: int = -1
    backbone: Callable[[Table, Features], np.ndarray] | None = None


@runtime_checkable
class Generator(Protocol):
    def fit(self, table: Table, request: FitRequest) -> Sampler:
        """Do all the slow work, on the training rows `table`, and return a sampler."""
        ...


@dataclass(frozen=True, eq=False)
class TableSampler:
    """Samples rows from precomputed tables.

    Attributes:
        tables: The tables, of which each sample uses one.
        counts: Statistics of the fit, for the run's metrics.
        evidence: By how many nats, in cross-validation on the training rows, the labeling model
            beats the base model.
    """

    tables: tuple[Table, ...]
    counts: Mapping[str, int] = field(default_factory=dict)
    evidence: float | None = None

    def sample(self, rng: np.random.Generator, rows: int) -> Table:
        """Return up to `rows` rows of a random table, which cover each of its classes."""
        index = rng.integers(len(self.tables))
        table = self.tables[index]
        if len(table) > max(rows, MAX_POOL_ROWS):
            pool = rng.choice(len(table), max(rows, MAX_POOL_ROWS), replace=False)
            table = table.take(np.union1d(pool, self._class_examples[index]))
        return table.take(permute_with_class_coverage(table.strata, rng)[:rows])

    @cached_property
    def _class_examples(self) -> list[RowIndices]:
        return [np.unique(table.strata, return_index=True)[1] for table in self.tables]


def add_missing_classes(synthetic: Table, real: Table) -> Table:
    """Append to `synthetic` the `real` rows of the classes that it lacks."""
    if real.is_regression:
        return synthetic
    indices = np.flatnonzero(~np.isin(real.y, synthetic.y))
    if real.groups is not None or real.times is not None:
        # A class's only row is never a query, so it cannot leak across groups or time.
        indices = indices[np.unique(real.y[indices], return_index=True)[1]]
    return synthetic.concatenate_rows(real.take(indices))


def get_evidence(samplers: Iterable[Sampler]) -> float | None:
    """Return the mean of the optional `evidence` attributes of `samplers`, if any has one."""
    values = [getattr(sampler, "evidence", None) for sampler in samplers]
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def get_counts(sampler: Sampler) -> dict[str, int]:
    """Return the optional `counts` attribute of `sampler` as JSON values."""
    return {str(name): int(count) for name, count in getattr(sampler, "counts", {}).items()}
