"""How the nodes of a causal model appear as the columns of a table."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from experiments.pretrain.mechanisms import Nodes, sample_log_uniform, standardize
from jaxft.data.table import Features

MAX_CATEGORIES = 12
MAX_RARE_CATEGORIES = 50

Column = Float[np.ndarray, " rows"]


class Observation(NamedTuple):
    x: Features
    categorical: Bool[np.ndarray, " features"]
    # The standardized values through which the columns affect the target.
    causes: Nodes


def observe_nodes(nodes: Nodes, rng: np.random.Generator) -> Observation:
    """Discretize some nodes into categories, and distort the others."""
    categorical = rng.random(nodes.shape[1]) < rng.uniform(-0.8, 1.3)
    max_categories = sample_log_uniform(3, MAX_CATEGORIES, rng) + 0.49
    concentration = sample_log_uniform(1, 30, rng)
    ordinal_probability = rng.uniform(-0.3, 0.7)
    # In some tables the distorted values affect the target, and in others the nodes do.
    is_observed_cause = rng.random() < 0.5
    # Some sources, such as sequences, give every column the same alphabet.
    shared_count = rng.integers(2, 6) if rng.random() < 0.15 else None
    columns = []
    causes = []
    for node, is_categorical in zip(nodes.T, categorical, strict=True):
        if is_categorical:
            limit = MAX_RARE_CATEGORIES if rng.random() < 0.05 else max_categories
            count = shared_count or round(sample_log_uniform(2, limit, rng))
            fractions = rng.dirichlet(np.full(count, concentration))
            codes = np.searchsorted(compute_thresholds(node, fractions), node)
            is_ordinal = rng.random() < ordinal_probability
            columns.append(codes if is_ordinal else rng.permutation(count)[codes])
            causes.append(codes)
        else:
            columns.append(distort_column(node, rng))
            causes.append(columns[-1] if is_observed_cause else node)
    x = np.column_stack(columns).astype(float)
    return Observation(x, categorical, standardize(np.column_stack(causes)))


def distort_column(values: Column, rng: np.random.Generator) -> Column:
    """A monotonic transform, which may skew, flatten, floor or round the values."""
    if rng.random() < 0.3:
        values = np.exp(rng.normal(0.4, 0.5) * np.clip(values, -5, 5))
    elif rng.random() < 0.12:
        values = np.unique(values, return_inverse=True)[1].astype(float)
    if rng.random() < 0.1:
        values = np.maximum(values, np.sort(values)[int(0.9 * rng.random() * len(values))])
    if rng.random() < 0.2:
        values = np.round(values / (values.std() + 1e-9) * sample_log_uniform(1, 5, rng))
    return values


def compute_thresholds(values: Column, fractions: Column) -> Column:
    """The boundaries between ranges that hold these fractions of the values."""
    return np.sort(values)[(fractions.cumsum()[:-1] * (len(values) - 1)).astype(int)]


def add_missing_values(x: Features, rng: np.random.Generator) -> Features:
    """At random, or more often where the value is large."""
    rates = rng.uniform(0, 0.4, x.shape[1]) * (rng.random(x.shape[1]) < 0.5)
    if rng.random() < 0.3:
        rates = rates * (1 + np.tanh(standardize(x) * rng.normal(0, 2, x.shape[1])))
    return np.where(rng.random(x.shape) < rates, np.nan, x)


def add_outliers(x: Features, categorical: np.ndarray, rng: np.random.Generator) -> Features:
    """Move a few numeric cells by up to 1,000 standard deviations, as typing errors would."""
    cell_count = round(sample_log_uniform(1, 2 + 0.03 * len(x), rng))
    rows = rng.integers(len(x), size=cell_count)
    columns = rng.choice(rng.integers(x.shape[1], size=rng.integers(1, 4)), cell_count)
    distances = rng.normal(size=cell_count) * sample_log_uniform(4, 1000, rng)
    x = x.copy()
    x[rows, columns] += distances * x.std(axis=0)[columns] * ~categorical[columns]
    return x
