"""The distribution of pre-training tables. NumPy only, so that many workers can feed a GPU."""

from dataclasses import dataclass, replace

import numpy as np

from experiments.pretrain import families
from experiments.pretrain.feature_transforms import (
    add_missing_values,
    add_outliers,
)
from experiments.pretrain.mechanisms import sample_key
from jaxft.config import Task
from jaxft.data.preprocessing import IDENTITY, View
from jaxft.data.table import Table

# One column, its copy and its score.
MIN_DERIVED_FEATURES = 3
FAMILIES = {
    "classification": {
        families.sample_causal_table: 0.43,
        families.sample_cluster_table: 0.15,
        families.sample_latent_table: 0.25,
        families.sample_gaussian_table: 0.1,
        families.sample_factorial_table: 0.07,
    },
    "regression": {
        families.sample_causal_table: 0.6,
        families.sample_latent_table: 0.35,
        families.sample_factorial_table: 0.05,
    },
}


@dataclass(frozen=True)
class Prior:
    """A sampler that returns a new table on every call.

    The bounds count the columns of `view`.
    """

    task: Task
    min_features: int
    max_features: int
    view: View = IDENTITY

    def __post_init__(self) -> None:
        if self.view.is_derived and self.max_features < MIN_DERIVED_FEATURES:
            raise ValueError(
                f"A derived view needs max_features >= {MIN_DERIVED_FEATURES}, "
                f"not {self.max_features}."
            )

    def sample(self, rng: np.random.Generator, rows: int) -> Table:
        # A derived view doubles the numeric columns, and adds scores.
        min_count = (
            max(1, self.min_features // 2 - 1) if self.view.is_derived else self.min_features
        )
        sample_table = sample_key(FAMILIES[self.task], rng)
        while True:
            feature_count = int(rng.integers(min_count, self.max_features + 1))
            table = sample_table(rows, feature_count, self.task, rng)
            if rng.random() < 0.05:
                table = _add_duplicate_rows(table, rng)
            column_count = self.view.count_features(table)
            if np.ptp(table.y) > 0 and self.min_features <= column_count <= self.max_features:
                break
        x = add_outliers(table.x, table.categorical, rng) if rng.random() < 0.1 else table.x
        return replace(table, x=add_missing_values(x, rng) if rng.random() < 0.2 else x)


def _add_duplicate_rows(table: Table, rng: np.random.Generator) -> Table:
    """A duplicate reveals its row's label, so the probabilities no longer apply."""
    is_duplicate = rng.random(len(table)) < rng.uniform(0.05, 0.4)
    sources = rng.integers(len(table), size=len(table))
    rows = np.where(is_duplicate, sources, np.arange(len(table)))
    return replace(table.take(rows), probabilities=None)
