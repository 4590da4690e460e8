"""Random functions from some nodes of a causal model to new ones."""

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist
from scipy.special import softmax

Nodes = Float[np.ndarray, "rows _nodes"]

ACTIVATIONS = (np.tanh, np.abs, np.square, np.sin, np.sign, lambda z: np.maximum(z, 0))
MAX_TREES = 8
MAX_DEPTH = 4
MAX_RULES = 5
MAX_PROTOTYPES = 24
MAX_PRODUCTS = 6
FOURIER_FEATURE_COUNT = 32


def standardize(nodes: Nodes) -> Nodes:
    centered = nodes - nodes.mean(axis=0)
    return centered / (np.sqrt((centered * centered).mean(axis=0)) + 1e-9)


def decorrelate(nodes: Nodes) -> Nodes:
    """Whiten `nodes`, so that small differences between correlated ones can matter."""
    variances, axes = np.linalg.eigh(nodes.T @ nodes / len(nodes))
    return nodes @ (axes / np.sqrt(variances + 0.01)) @ axes.T


def sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return low * (high / low) ** rng.random()


def sample_key[Key](probabilities: dict[Key, float], rng: np.random.Generator) -> Key:
    """Sample a key in proportion to its value."""
    cumulative = np.cumsum(list(probabilities.values()))
    return list(probabilities)[cumulative.searchsorted(cumulative[-1] * rng.random())]


def apply_random_mechanism(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    return standardize(sample_key(MECHANISMS, rng)(parents, output_count, rng))


def apply_linear(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    weights = rng.normal(size=(parents.shape[1], output_count))
    return parents @ (weights * _sample_importances(parents, rng))


def apply_additive(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    """Each parent acts alone, through a curve or a step function of its own."""
    shape = parents.shape[1], 3
    inputs = rng.lognormal(0.5, 1, shape) * (parents[..., None] - rng.normal(size=shape))
    weights = rng.normal(size=(*shape, output_count)) * _sample_importances(parents, rng)[..., None]
    return np.tensordot(np.tanh(inputs), weights, 2)


def apply_mlp(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    hidden = standardize(apply_linear(parents, round(sample_log_uniform(2, 32, rng)), rng))
    inputs = sample_log_uniform(0.5, 2, rng) * hidden + rng.normal(0, 0.5, hidden.shape[1])
    activations = ACTIVATIONS[rng.integers(len(ACTIVATIONS))](inputs)
    return activations @ rng.normal(size=(hidden.shape[1], output_count))


def apply_trees(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    """A sum of oblivious trees, which have one split for each depth."""
    tree_count = rng.integers(1, MAX_TREES + 1)
    depth = rng.integers(1, MAX_DEPTH + 1)
    columns = _sample_columns(parents, (tree_count, depth), rng)
    thresholds = parents[rng.integers(len(parents), size=columns.shape), columns]
    leaves = (parents[:, columns] > thresholds) @ 2 ** np.arange(depth)
    values = rng.normal(size=(tree_count, 2**depth, output_count))
    return values[np.arange(tree_count), leaves].sum(axis=1)


def apply_rules(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    """A sum of soft conjunctions, each the minimum of its conditions."""
    shape = rng.integers(1, MAX_RULES + 1), rng.integers(2, MAX_DEPTH + 1)
    inputs = parents[:, rng.integers(parents.shape[1], size=shape)] * rng.choice([-1, 1], shape)
    conditions = np.tanh(sample_log_uniform(0.5, 10, rng) * (inputs + rng.normal(0.4, 0.7, shape)))
    return conditions.min(axis=2) @ rng.normal(size=(shape[0], output_count))


def apply_prototypes(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    """A row takes the values of its nearest prototypes."""
    points = parents * _sample_importances(parents, rng).T
    centers = points[rng.integers(len(points), size=rng.integers(3, MAX_PROTOTYPES + 1))]
    distances = cdist(points, centers, "sqeuclidean")
    logits = -sample_log_uniform(3, 30, rng) * distances / (distances.mean() + 1e-9)
    return softmax(logits, axis=1) @ rng.normal(size=(len(centers), output_count))


def apply_fourier(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    """A sample of a Gaussian process whose spectrum has a heavy tail, as a Matérn kernel's has."""
    importances = _sample_importances(parents, rng)
    directions = rng.normal(size=(len(importances), FOURIER_FEATURE_COUNT)) * importances
    frequencies = rng.lognormal(rng.uniform(-0.8, 0.9), rng.random(), FOURIER_FEATURE_COUNT)
    phases = rng.uniform(0, 2 * np.pi, FOURIER_FEATURE_COUNT)
    angles = parents @ (directions * frequencies / np.linalg.norm(importances)) + phases
    amplitudes = rng.normal(size=(FOURIER_FEATURE_COUNT, output_count)) / (1 + frequencies[:, None])
    return np.cos(angles.astype(np.float32)) @ amplitudes


def apply_products(parents: Nodes, output_count: int, rng: np.random.Generator) -> Nodes:
    """A sum of products, ratios, minima or distances of pairs of parents."""
    shape = 2, rng.integers(1, MAX_PRODUCTS + 1)
    pairs = parents[:, _sample_columns(parents, shape, rng)] + rng.normal(size=shape)
    left, right = pairs.swapaxes(0, 1)
    match rng.integers(5):
        case 0:
            terms = np.logaddexp(0, left) / (0.3 + np.logaddexp(0, right))
        case 1:
            terms = np.minimum(left, right)
        case 2:
            terms = np.abs(left - right)
        case _:
            terms = left * right
    return apply_linear(standardize(terms), output_count, rng)


def _sample_importances(parents: Nodes, rng: np.random.Generator) -> Float[np.ndarray, "parents 1"]:
    """From nearly uniform to a few parents that dominate."""
    return rng.lognormal(0, rng.uniform(0, 2), (parents.shape[1], 1))


def _sample_columns(parents: Nodes, shape: tuple, rng: np.random.Generator) -> np.ndarray:
    importances = _sample_importances(parents, rng)[:, 0]
    return rng.choice(len(importances), shape, p=importances / importances.sum())


MECHANISMS = {
    apply_linear: 0.26,
    apply_additive: 0.13,
    apply_mlp: 0.15,
    apply_trees: 0.13,
    apply_rules: 0.07,
    apply_prototypes: 0.06,
    apply_fourier: 0.12,
    apply_products: 0.08,
}
