"""Splits of a table's rows. No split divides a group or tests on rows earlier than it trains on."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Real

from jaxft.data.table import Labels, RowIndices, RowMask, Table, Values
from jaxft.errors import InputError

VALIDATION_FRACTION = 0.25
# With a single fold. Further rows are worth more in training.
MAX_VALIDATION_ROWS = 2500
# The folds of a table with times test on consecutive periods of this latest fraction of the rows.
TEMPORAL_TEST_FRACTION = 0.5

SortKeys = Real[np.ndarray, " rows"]


class Split(NamedTuple):
    """Disjoint row indices. In a table with times, some rows can be in neither array."""

    train_indices: RowIndices
    test_indices: RowIndices


def make_holdout_split(
    table: Table, fraction: float, rng: np.random.Generator, *, require_every_class: bool = True
) -> Split:
    """Hold out about `fraction` of the rows: the latest, or else a stratified sample.

    Args:
        table: The rows, with their groups and times.
        fraction: The requested fraction of test rows.
        rng: The source of randomness.
        require_every_class: Whether a split in time must train on every class. Others always do.
    """
    if table.times is not None:
        return _make_temporal_splits(table, table.times, [fraction], rng, require_every_class)[0]
    strata = table.strata
    if table.groups is not None:
        positions = _sample_group_positions(strata, table.groups, rng)
        required_groups = table.groups[_find_first_rows(strata, positions)]
        positions[np.isin(table.groups, required_groups)] = -1
        return _split_by_mask(positions > _find_threshold(positions, fraction))
    is_test = np.zeros(len(table), bool)
    for stratum in np.unique(strata):
        indices = rng.permutation(np.flatnonzero(strata == stratum))
        test_count = min(round(fraction * len(indices)), len(indices) - 1)
        is_test[indices[:test_count]] = True
    return _split_by_mask(is_test)


def make_kfold_splits(
    table: Table, fold_count: int, rng: np.random.Generator, *, require_every_class: bool = True
) -> list[Split]:
    """Return `fold_count` splits with disjoint test rows.

    With too few groups or times, some splits have no test rows. If `require_every_class` is true,
    the training rows of each split contain every class.
    """
    if table.times is not None:
        fractions = np.linspace(TEMPORAL_TEST_FRACTION, 0, fold_count, endpoint=False).tolist()
        return _make_temporal_splits(table, table.times, fractions, rng, require_every_class)
    strata = table.strata
    groups = np.arange(len(table)) if table.groups is None else table.groups
    fold_indices = _assign_groups_to_folds(strata, groups, fold_count, rng)
    if require_every_class:
        for stratum in np.unique(strata):
            is_member = strata == stratum
            # Of a class that lies within one fold, one group is never tested.
            if np.ptp(fold_indices[is_member]) == 0:
                fold_indices[groups == groups[is_member][0]] = -1
    return [_split_by_mask(fold_indices == index) for index in range(fold_count)]


def permute_with_class_coverage(
    y: Labels, rng: np.random.Generator | np.random.RandomState
) -> RowIndices:
    """Return a random permutation of the rows that starts with one row of each class."""
    order = rng.permutation(len(y))
    _, first_indices = np.unique(y[order], return_index=True)
    return np.concatenate([order[first_indices], np.delete(order, first_indices)])


@dataclass(frozen=True, eq=False)
class Folds:
    """A table, and each fold's training and validation rows. Each fold trains on every class."""

    table: Table
    splits: tuple[Split, ...]

    @classmethod
    def from_table(cls, table: Table, fold_count: int, rng: np.random.Generator) -> Self:
        """Split `table` into `fold_count` folds. A single fold holds out `VALIDATION_FRACTION`."""
        if fold_count == 1:
            fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_ROWS / len(table))
            return cls(table, (make_holdout_split(table, fraction, rng),))
        splits = make_kfold_splits(table, fold_count, rng)
        if not all(len(split.test_indices) for split in splits):
            raise InputError(f"{table.describe_rows()} are too few for {fold_count} folds.")
        return cls(table, tuple(splits))

    @classmethod
    def from_tables(cls, training: Table, validation: Table, fold_count: int) -> Self:
        """Create `fold_count` equal folds that train on `training` and validate on `validation`."""
        table = training.concatenate_rows(validation)
        split = Split(np.arange(len(training)), np.arange(len(training), len(table)))
        return cls(table, (split,) * fold_count)

    @cached_property
    def validation_indices(self) -> RowIndices:
        """The sorted indices of the rows that any fold validates on."""
        return np.unique(np.concatenate([split.test_indices for split in self.splits]))

    @cached_property
    def validation(self) -> Table:
        """The rows at `validation_indices`."""
        return self.table.take(self.validation_indices)

    @property
    def min_training_row_count(self) -> int:
        return min(len(split.train_indices) for split in self.splits)


def _split_by_mask(is_test: RowMask) -> Split:
    return Split(np.flatnonzero(~is_test), np.flatnonzero(is_test))


def _assign_groups_to_folds(
    strata: Labels, groups: Labels, fold_count: int, rng: np.random.Generator
) -> Labels:
    """Return each row's fold. In order of class, each group goes to the smallest fold."""
    _, first_indices, group_indices, group_sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    order = rng.permutation(len(first_indices))
    group_folds = np.empty(len(first_indices), int)
    fold_sizes = np.zeros(fold_count, int)
    for group in order[np.argsort(strata[first_indices][order], kind="stable")]:
        group_folds[group] = fold_sizes.argmin()
        fold_sizes[group_folds[group]] += group_sizes[group]
    return group_folds[group_indices]


def _sample_group_positions(strata: Labels, groups: Labels, rng: np.random.Generator) -> Values:
    """Give each group a random position in [0, 1), evenly spaced within each class."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_strata = strata[first_indices]
    positions = np.empty(len(first_indices))
    for stratum in np.unique(group_strata):
        is_member = group_strata == stratum
        group_count = is_member.sum()
        positions[is_member] = (rng.permutation(group_count) + rng.random()) / group_count
    return positions[group_indices]


def _make_temporal_splits(
    table: Table,
    times: SortKeys,
    fractions: list[float],
    rng: np.random.Generator,
    require_every_class: bool,
) -> list[Split]:
    """Split i trains on all but the latest `fractions[i]`, and tests up to split i + 1."""
    strata = table.strata if require_every_class else np.zeros(len(table))
    required_rows = _find_first_rows(strata, times)
    min_cutoff = times[required_rows].max()
    cutoffs = [max(_find_threshold(times, fraction), min_cutoff) for fraction in fractions]
    splits = []
    for start, end in zip(cutoffs, [*cutoffs[1:], np.inf], strict=True):
        is_train = times <= start
        is_test = (start < times) & (times <= end)
        if table.groups is not None:
            in_test_group = _sample_test_groups(table.groups, is_train, is_test, required_rows, rng)
            is_train &= ~in_test_group
            is_test &= in_test_group
        splits.append(Split(np.flatnonzero(is_train), np.flatnonzero(is_test)))
    return splits


def _sample_test_groups(
    groups: Labels,
    is_train: RowMask,
    is_test: RowMask,
    required_rows: RowIndices,
    rng: np.random.Generator,
) -> RowMask:
    """Assign each group to one side, with a probability proportional to its rows on that side.

    The groups of `required_rows` are training groups. Returns a mask of the test groups' rows.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    train_counts = np.bincount(group_indices, is_train)
    test_counts = np.bincount(group_indices, is_test)
    test_thresholds = rng.random(len(test_counts)) * (train_counts + test_counts)
    test_counts[group_indices[required_rows]] = 0
    is_test_group = test_thresholds < test_counts
    if test_counts.any() and not is_test_group.any():
        is_test_group[rng.choice(len(test_counts), p=test_counts / test_counts.sum())] = True
    return is_test_group[group_indices]


def _find_threshold(keys: SortKeys, fraction: float) -> float:
    """Return the key that the closest to `fraction` of the rows exceed, and some if possible."""
    distinct, counts = np.unique(keys, return_counts=True)
    errors = np.abs(counts.cumsum() - (1 - fraction) * len(keys))
    return distinct[errors[: max(1, len(distinct) - 1)].argmin()]


def _find_first_rows(strata: Labels, keys: SortKeys) -> RowIndices:
    """Return the index of the row with the smallest key in each stratum."""
    order = np.argsort(keys, kind="stable")
    return order[np.unique(strata[order], return_index=True)[1]]
