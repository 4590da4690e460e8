"""The baseline generator: episodes of real rows."""

from dataclasses import dataclass

from jaxft.data.table import Table
from jaxft.generators.base import FitRequest, TableSampler


@dataclass(frozen=True)
class Raw:
    """Samples the training rows unchanged."""

    def fit(self, table: Table, request: FitRequest) -> TableSampler:
        """Return a sampler of the rows of `table`."""
        return TableSampler((table,))
