"""The histogram of predicted quantiles, against distributions that are known exactly."""

import numpy as np
import pytest
from scipy import stats

from jaxft.data.histogram import HistogramDistribution
from jaxft.data.quantiles import BIN_EDGES, convert_quantiles_to_probabilities, get_quantile_levels

LEVELS = get_quantile_levels(999)
HISTOGRAM = HistogramDistribution(BIN_EDGES.astype(float), center=0.0, scale=1.0)


def compute_density_and_cdf(quantiles, y):
    probabilities = convert_quantiles_to_probabilities(quantiles[None])
    return HISTOGRAM.compute_density_and_cdf(np.repeat(probabilities, len(y), axis=0), y)


@pytest.mark.parametrize(
    "distribution",
    [
        stats.norm(),
        stats.norm(2, 0.05),
        stats.t(3),
        stats.lognorm(1, -1, 0.5),
        stats.uniform(-9, 3),
    ],
)
def test_histogram_matches_distribution_of_quantiles(distribution):
    quantiles = distribution.ppf(LEVELS)
    levels = np.linspace(0.005, 0.995, 100)
    y = distribution.ppf(levels)

    probabilities = convert_quantiles_to_probabilities(quantiles[None])
    density, cdf = compute_density_and_cdf(quantiles, y)

    assert probabilities.sum() == pytest.approx(1, abs=1e-8)
    assert HISTOGRAM.mean(probabilities) == pytest.approx(quantiles.mean(), abs=1e-8)
    np.testing.assert_allclose(cdf, levels, atol=0.005)
    assert np.log(density).mean() == pytest.approx(distribution.logpdf(y).mean(), abs=0.01)


def test_density_is_smooth_although_quantiles_cross():
    quantiles = stats.norm.ppf(LEVELS) + np.random.default_rng(0).normal(0, 0.02, len(LEVELS))
    y = np.linspace(-1.5, 1.5, 200)
    density, _ = compute_density_and_cdf(quantiles, y)
    # The gaps between adjacent sorted quantiles would give about 0.7.
    assert np.log(density / stats.norm.pdf(y)).std() < 0.2


def test_tails_decay_and_keep_outliers_finite():
    y = np.array([3.0, 4, 6, 100])
    for sign in (-1, 1):
        density, _ = compute_density_and_cdf(stats.norm.ppf(LEVELS), sign * y)
        assert (np.diff(density) < 0).all()
        assert density[-1] > 1e-13


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [2, 9, 999])
def test_tied_and_extreme_quantiles_give_a_distribution(count):
    levels = get_quantile_levels(count)
    quantiles = np.stack([np.full(count, 0.7), np.maximum(levels - 0.6, 0), 1e6 + levels])
    probabilities = convert_quantiles_to_probabilities(quantiles)
    assert probabilities.min() > 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-8)
    # Half the width of a bin.
    np.testing.assert_allclose(HISTOGRAM.mean(probabilities)[:2], quantiles[:2].mean(1), atol=0.002)


def test_nan_quantile_of_diverged_network_affects_only_its_row():
    quantiles = np.stack([LEVELS, LEVELS])
    quantiles[0, 5] = np.nan
    probabilities = convert_quantiles_to_probabilities(quantiles)
    assert np.isnan(probabilities[0]).all()
    assert np.isfinite(probabilities[1]).all()
