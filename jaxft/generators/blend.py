"""A weighted mixture of generators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxft.data.table import Table
from jaxft.errors import InputError
from jaxft.generators.base import FitRequest, Generator, Sampler, get_counts, get_evidence


@dataclass(frozen=True)
class Blend:
    """Takes each episode from one of `generators`.

    Attributes:
        generators: The components.
        weights: Their relative probabilities. Default: equal.
    """

    generators: Sequence[Generator]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        weights = self._get_weights()
        is_positive = all(0 < weight < math.inf for weight in weights)
        if not is_positive or not 0 < len(weights) == len(self.generators):
            raise InputError(
                f"A blend needs a positive weight for each of its {len(self.generators)} "
                f"generators, not {list(weights)}."
            )

    def fit(self, table: Table, request: FitRequest) -> BlendSampler:
        """Fit every component on `table`."""
        samplers = tuple(generator.fit(table, request) for generator in self.generators)
        counts = {
            f"{type(generator).__name__.lower()}_{name}": count
            for generator, sampler in zip(self.generators, samplers, strict=True)
            for name, count in get_counts(sampler).items()
        }
        weights = self._get_weights()
        return BlendSampler(samplers, tuple(weight / sum(weights) for weight in weights), counts)

    def _get_weights(self) -> Sequence[float]:
        return [1.0] * len(self.generators) if self.weights is None else self.weights


@dataclass(frozen=True, eq=False)
class BlendSampler:
    samplers: tuple[Sampler, ...]
    probabilities: tuple[float, ...]
    counts: dict[str, int]

    @property
    def evidence(self) -> float | None:
        return get_evidence(self.samplers)

    def sample(self, rng: np.random.Generator, rows: int) -> Table:
        """Return up to `rows` rows from one randomly chosen sampler."""
        index = rng.choice(len(self.samplers), p=self.probabilities)
        return self.samplers[index].sample(rng, rows)
