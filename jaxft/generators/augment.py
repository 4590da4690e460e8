"""The paper's TableAugmentation: real rows, a subset of their columns, and a new target."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from jaxtyping import Bool

from jaxft.data.splits import permute_with_class_coverage
from jaxft.data.table import Table
from jaxft.errors import InputError, format_items
from jaxft.generators.base import FitRequest
from jaxft.generators.sampling import discretize

Rule = Literal["always", "sometimes", "never"]
MAX_NEW_CLASS_COUNT = 10
MAX_SAMPLE_ATTEMPTS = 100


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Predicts a random column from a random subset of the others.

    Under the rule "sometimes", the original target is treated like any other column.

    Attributes:
        include_target: Whether the original target is among the sampled columns.
        reuse_target: Whether the original target is the new target.
    """

    include_target: Rule = "sometimes"
    reuse_target: Rule = "sometimes"

    def fit(self, table: Table, request: FitRequest) -> AugmentSampler:
        """Check the rules against `table`, and return a sampler of its rows."""
        for name, rule in vars(self).items():
            if rule not in get_args(Rule):
                raise InputError(
                    f"{name} of augment must be one of {format_items(get_args(Rule))}, "
                    f"not {rule!r}."
                )
        if self.include_target == "never" and self.reuse_target == "always":
            raise InputError(
                "augment cannot combine include_target='never' with reuse_target='always'."
            )
        if self.include_target == "never" and table.x.shape[1] < 2:
            raise InputError("With include_target='never', augment needs at least two features.")
        return AugmentSampler(table, self)


@dataclass(frozen=True, eq=False)
class AugmentSampler:
    """Samples from `real`. Column indices cover the features, then the original target."""

    real: Table
    rules: Augment

    @property
    def is_categorical(self) -> Bool[np.ndarray, " columns"]:
        return np.append(self.real.categorical, not self.real.is_regression)

    @property
    def is_valid_target(self) -> Bool[np.ndarray, " columns"]:
        return ~(self.is_categorical & self.real.is_regression)

    def sample(self, rng: np.random.Generator, rows: int) -> Table:
        """Return up to `rows` rows whose new target has at least two distinct values."""
        for _ in range(MAX_SAMPLE_ATTEMPTS):
            row_count = min(rows, _sample_subset_size(len(self.real), rng))
            subset = self.real.take(permute_with_class_coverage(self.real.strata, rng)[:row_count])
            target_index, feature_indices = self._sample_columns(rng)
            if target_index is None:
                continue
            values = np.c_[subset.x, subset.y]
            observed = np.flatnonzero(np.isfinite(values[:, target_index]))
            y = values[observed, target_index]
            if not self.real.is_regression:
                class_count = int(rng.integers(2, MAX_NEW_CLASS_COUNT + 1))
                y = discretize(y, class_count, categorical=self.is_categorical[target_index])
            if len(np.unique(y)) > 1:
                return replace(
                    subset.take(observed),
                    x=values[observed][:, feature_indices],
                    y=y,
                    categorical=self.is_categorical[feature_indices],
                )
        raise InputError("augment found no column that varies enough to be a target.")

    def _sample_columns(self, rng: np.random.Generator) -> tuple[int | None, list[int]]:
        """Return the new target's index (None if no column is valid) and the features' indices."""
        include = self.rules.include_target
        reuse = self.rules.reuse_target
        original_index = self.real.x.shape[1]
        column_count = original_index if include == "never" else original_index + 1
        indices = rng.permutation(column_count).tolist()
        if "always" in (include, reuse):
            indices.remove(original_index)
            indices.insert(0, original_index)
        selected = indices[: max(2, _sample_subset_size(column_count, rng))]
        is_valid = self.is_valid_target
        if reuse == "never":
            is_valid[original_index] = False
        candidates = [index for index in selected if is_valid[index]]
        if not candidates:
            return None, []
        target_index = original_index if reuse == "always" else int(rng.choice(candidates))
        return target_index, sorted(set(selected) - {target_index})


def _sample_subset_size(count: int, rng: np.random.Generator) -> int:
    return int(rng.integers(math.ceil(count / 2), count + 1))
