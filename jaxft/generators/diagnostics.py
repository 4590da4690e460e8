"""Fidelity diagnostics: histograms of real and synthetic columns, as JSON values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxft.data.table import Table
from jaxft.generators.augment import Augment
from jaxft.generators.base import Generator, Sampler
from jaxft.generators.blend import Blend, BlendSampler
from jaxft.generators.raw import Raw

SAMPLE_COUNT = 24
BIN_COUNT = 12
MAX_FEATURE_COUNT = 23

Values = Float[np.ndarray, " _rows"]


def compute_fidelity_diagnostics(
    generator: Generator, sampler: Sampler, real: Table, row_count: int, seed: int
) -> list[dict[str, Any]]:
    """Compare the distribution of each synthetic column with the real one.

    Args:
        generator: The generator, which may be a blend.
        sampler: The result of fitting it on `real`.
        real: The training rows.
        row_count: The number of rows in each sample.
        seed: The seed of the samples.

    Returns:
        One entry for each component that synthesizes the columns of `real`, with the keys
        `generator`, `target`, `features` and, for an SCM, `edge_frequencies`.
    """
    rng = np.random.default_rng(seed)
    entries = []
    for component, component_sampler in _iterate_components(generator, sampler):
        if isinstance(component, Raw | Augment):
            continue
        samples = [component_sampler.sample(rng, row_count) for _ in range(SAMPLE_COUNT)]
        if any(sample.x.shape[1] != real.x.shape[1] for sample in samples):
            continue
        entry = {"generator": type(component).__name__.lower()} | _compute_histograms(real, samples)
        frequencies = getattr(component_sampler, "edge_frequencies", None)
        if frequencies is not None:
            entry["edge_frequencies"] = np.round(frequencies, 3).tolist()
        entries.append(entry)
    return entries


def _iterate_components(
    generator: Generator, sampler: Sampler
) -> Iterator[tuple[Generator, Sampler]]:
    if isinstance(generator, Blend) and isinstance(sampler, BlendSampler):
        for pair in zip(generator.generators, sampler.samplers, strict=True):
            yield from _iterate_components(*pair)
    else:
        yield generator, sampler


def _compute_histograms(real: Table, samples: list[Table]) -> dict[str, Any]:
    x = np.vstack([sample.x for sample in samples])
    y = np.concatenate([sample.y for sample in samples])
    features = [
        _compute_histogram(real.x[:, index], x[:, index], categorical=bool(real.categorical[index]))
        for index in range(min(real.x.shape[1], MAX_FEATURE_COUNT))
    ]
    target = _compute_histogram(
        real.y.astype(float), y.astype(float), categorical=not real.is_regression
    )
    return {"target": target, "features": features}


def _compute_histogram(real: Values, synthetic: Values, *, categorical: bool) -> dict[str, Any]:
    """Return bin centers, and the fraction of the rows in each bin and then in none of them."""
    observed = real[np.isfinite(real)]
    centers, counts = np.unique(observed, return_counts=True)
    if not categorical and len(centers) > BIN_COUNT:
        low, high = np.quantile(observed, [0.01, 0.99])
        centers = np.unique(np.linspace(low, high, BIN_COUNT))
    bin_indices = np.arange(len(centers))
    if len(centers) > BIN_COUNT:
        bin_indices = np.sort(np.argsort(-counts, kind="stable")[:BIN_COUNT])

    def compute_fractions(values: Values) -> list[float]:
        nearest = np.searchsorted((centers[1:] + centers[:-1]) / 2, values[np.isfinite(values)])
        bin_counts = np.bincount(nearest, minlength=len(centers))[bin_indices]
        all_counts = np.append(bin_counts, len(values) - bin_counts.sum())
        return (all_counts / len(values)).round(4).tolist()

    return {
        "values": centers[bin_indices].tolist(),
        "real": compute_fractions(real),
        "synthetic": compute_fractions(synthetic),
    }
