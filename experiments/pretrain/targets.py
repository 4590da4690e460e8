"""Targets as random functions of their causes.

A classification target comes with the true probabilities of its labels. Training on those has the
same optimum as training on the sampled labels, and less noise.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from experiments.pretrain.feature_transforms import Column, compute_thresholds, distort_column
from experiments.pretrain.mechanisms import (
    Nodes,
    apply_random_mechanism,
    sample_log_uniform,
    standardize,
)
from jaxft.config import Task
from jaxft.data.table import Labels, Probabilities

MAX_CLASSES = 10


class Target(NamedTuple):
    y: Labels
    probabilities: Probabilities | None = None


def sample_class_fractions(rng: np.random.Generator) -> Column:
    is_binary = rng.random() < 0.4
    count = 2 if is_binary else round(sample_log_uniform(2.5, MAX_CLASSES + 0.49, rng))
    return rng.dirichlet(np.full(count, sample_log_uniform(1, 20, rng)))


def sample_target(causes: Nodes, task: Task, rng: np.random.Generator) -> Target:
    """Classes either have a score each, or are ranges of one score."""
    noise_std = sample_log_uniform(0.03, 1.4, rng)
    fractions = sample_class_fractions(rng)
    if task == "classification" and len(fractions) > 2 and rng.random() < 0.55:
        logits = apply_random_mechanism(causes, len(fractions), rng) / noise_std
        return _sample_labels(softmax(logits + np.log(fractions), axis=1), rng)
    score, log_std = apply_random_mechanism(causes, 2, rng).T
    if rng.random() < 0.3:
        # A weaker effect of another kind.
        score = (
            score + sample_log_uniform(0.2, 1, rng) * apply_random_mechanism(causes, 1, rng)[:, 0]
        )
    std = noise_std * np.exp(0.3 * rng.random() * np.clip(log_std, -3, 3))
    return sample_target_from_score(score, std, fractions, task, rng)


def sample_target_from_score(
    score: Column, noise_std: Column, fractions: Column, task: Task, rng: np.random.Generator
) -> Target:
    """Add noise to `score`, and for classification split it into ranges of these `fractions`."""
    if task == "regression":
        has_heavy_tails = rng.random() < 0.3
        noise = rng.standard_t(4, len(score)) if has_heavy_tails else rng.normal(size=len(score))
        sign = 1 if rng.random() < 0.7 else -1
        return Target(sign * distort_column(standardize(score + noise_std * noise), rng))
    thresholds = compute_thresholds(rng.normal(score, noise_std), fractions)
    cumulative = ndtr((thresholds - score[:, None]) / noise_std[:, None])
    probabilities = np.diff(cumulative, prepend=0, append=1).clip(0)
    is_ordinal = rng.random() < 0.2
    return _sample_labels(probabilities if is_ordinal else rng.permutation(probabilities, 1), rng)


def _sample_labels(probabilities: Probabilities, rng: np.random.Generator) -> Target:
    uniform = rng.random((len(probabilities), 1))
    return Target((probabilities.cumsum(axis=1)[:, :-1] < uniform).sum(axis=1), probabilities)
