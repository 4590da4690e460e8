"""A regressor's predictive distribution: a histogram whose outer bins are half-normal tails."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.special import erfc, erfcinv

from jaxft.data.table import Probabilities, RowMask, Values, compute_mean_and_std

BinEdges = Float[np.ndarray, " bin_edges"]
BinIndices = Int[np.ndarray, " rows"]

# Each tail is scaled so that half of its mass lies within the width of its bin.
HALF_NORMAL_MEDIAN = math.sqrt(2) * float(erfcinv(0.5))


@dataclass(frozen=True, eq=False)
class HistogramDistribution:
    """Maps bin probabilities of shape (rows, bins) to statistics in the target's units.

    Attributes:
        bin_edges: The increasing edges, as z-scores. There is one more edge than bins.
        center: The target value whose z-score is 0.
        scale: The target's standard deviation.
    """

    bin_edges: BinEdges
    center: float
    scale: float

    @classmethod
    def from_targets(cls, targets: Values, bin_edges: BinEdges) -> Self:
        """Take the center and the scale from the context's `targets`."""
        center, scale = compute_mean_and_std(targets)
        if np.ptp(targets) == 0:
            # The computed standard deviation of a constant is only rounding error.
            scale = abs(center) or 1.0
        return cls(np.asarray(bin_edges, np.float64), center, scale)

    def standardize(self, y: Values) -> Values:
        """Return the z-scores of `y`."""
        return (y - self.center) / self.scale

    def get_bin_indices(self, y: Values) -> BinIndices:
        """Return the index of the bin that contains each value of `y`."""
        return np.searchsorted(self.bin_edges[1:-1], self.standardize(y))

    @property
    def bin_means(self) -> Float[np.ndarray, " bins"]:
        """The mean z-score within each bin."""
        bin_means = (self.bin_edges[1:] + self.bin_edges[:-1]) / 2
        tail_edges, tail_scales = self._get_tails()
        bin_means[[0, -1]] = tail_edges + tail_scales * math.sqrt(2 / math.pi)
        return bin_means

    def mean(self, probabilities: Probabilities) -> Values:
        """Return the mean of each row's distribution."""
        return self.center + self.scale * (probabilities @ self.bin_means)

    def quantile(self, probabilities: Probabilities, level: float) -> Values:
        """Return each row's quantile at `level`, which is between 0 and 1."""
        cumulative = probabilities.cumsum(axis=1)
        bins = (cumulative[:, :-1] < level).sum(axis=1)
        mass = _select_bins(probabilities, bins)
        excess_mass = _select_bins(cumulative, bins) - level
        bin_fraction = np.clip(1 - excess_mass / np.maximum(mass, 1e-300), 0, 1)
        z = self.bin_edges[bins] + np.diff(self.bin_edges)[bins] * bin_fraction

        is_tail, tail_edge, tail_scale = self._select_tails(bins)
        survival = np.where(bins == 0, bin_fraction, 1 - bin_fraction)
        survival = np.maximum(survival, np.finfo(float).eps)
        z = np.where(is_tail, tail_edge + tail_scale * math.sqrt(2) * erfcinv(survival), z)
        return self.center + self.scale * z

    def compute_density_and_cdf(
        self, probabilities: Probabilities, y: Values
    ) -> tuple[Values, Values]:
        """Return each row's probability density and cumulative probability at its value of `y`."""
        z = self.standardize(y)
        bins = self.get_bin_indices(y)
        mass = _select_bins(probabilities, bins)
        width = np.diff(self.bin_edges)[bins]

        is_tail, tail_edge, tail_scale = self._select_tails(bins)
        # Beyond 100 standard deviations the density underflows to zero.
        distance = np.clip((z - tail_edge) / tail_scale, 0, 100)
        tail_density = (
            math.sqrt(2 / math.pi) * np.exp(-distance * distance / 2) / np.abs(tail_scale)
        )
        survival = erfc(distance / math.sqrt(2))
        tail_fraction = np.where(bins == 0, survival, 1 - survival)

        bin_fraction = np.where(is_tail, tail_fraction, (z - self.bin_edges[bins]) / width)
        density = mass * np.where(is_tail, tail_density, 1 / width) / self.scale
        return density, _select_bins(probabilities.cumsum(axis=1), bins) - mass * (1 - bin_fraction)

    def _get_tails(self) -> tuple[Float[np.ndarray, " 2"], Float[np.ndarray, " 2"]]:
        """Return the inner edges of both tails, and their scales, negative for the left."""
        edges = self.bin_edges[[1, -2]]
        return edges, (self.bin_edges[[0, -1]] - edges) / HALF_NORMAL_MEDIAN

    def _select_tails(self, bins: BinIndices) -> tuple[RowMask, Values, Values]:
        """Return whether each bin is a tail and, where it is, that tail's edge and scale."""
        edges, scales = self._get_tails()
        sides = np.sign(bins)
        return np.isin(bins, (0, len(self.bin_edges) - 2)), edges[sides], scales[sides]


def _select_bins(array: Probabilities, bins: BinIndices) -> Values:
    return array[np.arange(len(bins)), bins]
