"""The families of tables in the prior. Each is a function of a size, a task and a generator."""

import numpy as np
from scipy.special import softmax

from experiments.pretrain.feature_transforms import Observation, distort_column, observe_nodes
from experiments.pretrain.mechanisms import (
    Nodes,
    apply_random_mechanism,
    decorrelate,
    sample_log_uniform,
    standardize,
)
from experiments.pretrain.targets import (
    Target,
    sample_class_fractions,
    sample_target,
    sample_target_from_score,
)
from jaxft.config import Task
from jaxft.data.table import Table

MAX_LAYERS = 3
MAX_CLUSTERS_PER_CLASS = 3
MAX_LATENT_COUNT = 16
MAX_FACTOR_COUNT = 12


def sample_causal_table(
    row_count: int, feature_count: int, task: Task, rng: np.random.Generator
) -> Table:
    """The features are nodes of a causal model, and some of the nodes cause the target."""
    node_count = feature_count + int(rng.integers(3))
    roots = _sample_roots(row_count, _sample_root_count(node_count, rng), rng)
    nodes = _add_descendants(roots, node_count, rng)
    observation = observe_nodes(nodes[:, :feature_count], rng)
    # Some causes are never observed, and some features cause nothing.
    cause_count = max(
        rng.integers(node_count) + 1 if rng.random() < 0.5 else 2,
        round(sample_log_uniform(1, node_count + 0.49, rng)),
    )
    causes = np.c_[observation.causes, nodes[:, feature_count:]]
    causes = causes[:, rng.permutation(node_count)[:cause_count]]
    causes = decorrelate(causes) if rng.random() < 0.25 else causes
    return _make_table(observation, sample_target(causes, task, rng))


def sample_cluster_table(
    row_count: int, feature_count: int, task: Task, rng: np.random.Generator
) -> Table:
    """The class selects a cluster, which causes the features. For classification only."""
    node_count = feature_count + int(rng.integers(3))
    roots, target = _sample_clusters(row_count, _sample_root_count(node_count, rng), rng)
    nodes = _add_descendants(roots, node_count, rng)
    return _make_table(observe_nodes(nodes[:, :feature_count], rng), target)


def sample_latent_table(
    row_count: int, feature_count: int, task: Task, rng: np.random.Generator
) -> Table:
    """The features are noisy, correlated measurements of a few vectors of latent causes."""

    def sample_size() -> int:
        return round(sample_log_uniform(1.5, np.clip(feature_count, 3, MAX_LATENT_COUNT), rng))

    def add_noise(nodes: Nodes) -> Nodes:
        stds = sample_log_uniform(0.02, 0.6, rng) * rng.lognormal(0, 0.5, nodes.shape[1])
        return nodes + stds * rng.normal(size=nodes.shape)

    def sample_parents() -> Nodes:
        return np.hstack([latents[i] for i in rng.permutation(len(latents))[: rng.integers(1, 3)]])

    latents = [standardize(_sample_roots(row_count, sample_size(), rng))]
    for _ in range(rng.integers(4)):
        latents.append(add_noise(apply_random_mechanism(sample_parents(), sample_size(), rng)))
    blocks = []
    sizes = rng.multinomial(feature_count, rng.dirichlet(np.ones(len(latents) + 1)))
    for size in sizes[sizes > 0]:
        parents = sample_parents()
        is_direct = size <= parents.shape[1] and rng.random() < 0.5
        block = parents[:, :size] if is_direct else apply_random_mechanism(parents, size, rng)
        blocks.append(add_noise(block))
    nodes = rng.permutation(standardize(np.hstack(blocks)), axis=1)
    return _make_table(observe_nodes(nodes, rng), sample_target(sample_parents(), task, rng))


def sample_gaussian_table(
    row_count: int, feature_count: int, task: Task, rng: np.random.Generator
) -> Table:
    """Gaussian classes with their own covariances, mixed into correlated features.

    For classification only.
    """
    fractions = sample_class_fractions(rng)
    rank = rng.integers(1, min(feature_count, MAX_LATENT_COUNT) + 1)
    means = rng.normal(0, sample_log_uniform(0.7, 5, rng) / np.sqrt(rank), (len(fractions), rank))
    # Triangular, so that a determinant is the product of a diagonal.
    difference = sample_log_uniform(0.03, 0.7, rng)
    scales = np.tril(
        rng.normal(0, difference * (2 / rank) ** 0.5, (len(fractions), rank, rank)), -1
    )
    log_diagonals = rng.normal(0, difference, (len(fractions), rank))
    scales += np.exp(log_diagonals)[..., None] * np.eye(rank)
    y = rng.choice(len(fractions), row_count, p=fractions)
    latents = (rng.normal(size=(row_count, rank)) @ scales.mT)[y, np.arange(row_count)] + means[y]
    residuals = (latents - means[:, None]) @ np.linalg.inv(scales).mT
    logits = np.log(fractions) - log_diagonals.sum(axis=1) - (residuals**2).sum(axis=2).T / 2

    nodes = np.c_[standardize(latents), rng.normal(size=(row_count, feature_count - rank))]
    # A decaying spectrum hides the class in directions of low variance.
    spectrum = rng.permutation(np.arange(1, feature_count + 1)) ** -rng.uniform(0, 1.5)
    mixing = rng.normal(size=(feature_count, feature_count))
    nodes = standardize(
        nodes @ (mixing * spectrum @ rng.normal(size=mixing.shape) + 0.3 * mixing.T)
    )
    if rng.random() < 0.5:
        nodes = np.column_stack([distort_column(node, rng) for node in nodes.T])
    return Table(nodes, y, np.zeros(feature_count, bool), softmax(logits, axis=1))


def sample_factorial_table(
    row_count: int, feature_count: int, task: Task, rng: np.random.Generator
) -> Table:
    """Independent categories, whose effects combine in a tree of sums, minima and products."""
    level_counts = rng.integers(2, rng.integers(3, 8), feature_count)
    x = rng.integers(level_counts, size=(row_count, feature_count))
    factor_count = round(sample_log_uniform(2, MAX_FACTOR_COUNT, rng))
    is_ordinal = rng.random() < 0.3
    terms = []
    for column in rng.permutation(feature_count)[:factor_count]:
        effects = rng.normal(size=level_counts[column])
        terms.append((np.sort(effects) if is_ordinal else effects)[x[:, column]])
    while len(terms) > 1:
        left = standardize(terms.pop(rng.integers(len(terms))))
        right = standardize(terms.pop(rng.integers(len(terms)))) * rng.lognormal(0, 0.5)
        combinations = left + right, np.minimum(left, right), (left + 1.5) * (right + 1.5)
        terms.append(combinations[rng.choice(3, p=[0.5, 0.3, 0.2])])
    noise_std = np.full(row_count, sample_log_uniform(0.01, 0.7, rng))
    fractions = sample_class_fractions(rng)
    target = sample_target_from_score(standardize(terms[0]), noise_std, fractions, task, rng)
    return Table(x.astype(float), target.y, np.ones(feature_count, bool), target.probabilities)


def _make_table(observation: Observation, target: Target) -> Table:
    return Table(observation.x, target.y, observation.categorical, target.probabilities)


def _sample_root_count(node_count: int, rng: np.random.Generator) -> int:
    return node_count if rng.random() < 0.35 else int(rng.integers(node_count)) + 1


def _sample_roots(row_count: int, root_count: int, rng: np.random.Generator) -> Nodes:
    if rng.random() < 0.25:
        return _sample_clusters(row_count, root_count, rng)[0]
    roots = (rng.uniform if rng.random() < 0.3 else rng.normal)(size=(row_count, root_count))
    if rng.random() < 0.15:
        # Repeated measurements: the rows of one subject share some of their roots.
        subject_count = 2 + int(row_count // sample_log_uniform(2, 40, rng))
        subjects = rng.integers(subject_count, size=row_count)
        roots = np.where(rng.random(root_count) < rng.uniform(0.4, 1), roots[subjects], roots)
    return roots


def _sample_clusters(
    row_count: int, root_count: int, rng: np.random.Generator
) -> tuple[Nodes, Target]:
    """A Gaussian mixture with a few clusters for each class."""
    fractions = sample_class_fractions(rng)
    per_class = round(sample_log_uniform(0.6, MAX_CLUSTERS_PER_CLASS + 0.49, rng))
    weights = (fractions[:, None] * rng.dirichlet(np.full(per_class, 2), len(fractions))).ravel()
    importances = rng.lognormal(0, rng.uniform(0, 2), root_count)
    scale = sample_log_uniform(1, 6, rng) * importances / np.linalg.norm(importances)
    means = np.repeat(rng.normal(size=(len(fractions), root_count)), per_class, axis=0)
    means = scale * (means + rng.uniform(0, 1.5) * rng.normal(size=means.shape))
    stds = rng.lognormal(0, rng.random() * np.minimum(0.5, scale), means.shape)
    clusters = rng.choice(len(weights), row_count, p=weights)
    nodes = rng.normal(means[clusters], stds[clusters])

    squares = nodes**2 @ stds.T**-2 - 2 * nodes @ (means / stds**2).T
    constants = np.log(weights) - (np.log(stds) + (means / stds) ** 2 / 2).sum(axis=1)
    posterior = softmax(constants - squares / 2, axis=1).reshape(row_count, -1, per_class)
    return nodes, Target(clusters // per_class, posterior.sum(axis=2))


def _add_descendants(roots: Nodes, node_count: int, rng: np.random.Generator) -> Nodes:
    """The roots and their effects, standardized and in random order."""
    nodes = standardize(roots)
    layers = np.array_split(np.arange(node_count - nodes.shape[1]), rng.integers(MAX_LAYERS) + 1)
    for size in filter(None, map(len, layers)):
        noise = rng.normal(0, sample_log_uniform(0.05, 1, rng), (len(nodes), size))
        nodes = np.c_[nodes, standardize(apply_random_mechanism(nodes, size, rng) + noise)]
    if rng.random() < 0.25:
        # A few factors, such as overall size, that move many measurements at once.
        factors = rng.normal(size=(len(nodes), rng.integers(1, 4)))
        loadings = rng.normal(size=(factors.shape[1], node_count)) * sample_log_uniform(0.3, 2, rng)
        nodes = standardize(nodes + factors @ loadings)
    return nodes[:, rng.permutation(node_count)]
