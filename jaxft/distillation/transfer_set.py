"""The synthetic rows on which a student learns its teacher's predictions."""

import numpy as np

from jaxft.data.outliers import clip_table
from jaxft.data.table import Features, Table
from jaxft.generators.sampling import Preprocessor, mix_neighbors

# Each block is mixed from another subset of a large table.
BLOCK_ROW_COUNT = 2048
# This fraction of the rows loses one value, so that the student learns what the teacher makes of a
# missing value or an unseen category even in a column that had none.
INCOMPLETE_FRACTION = 0.1


def generate_rows(table: Table, row_count: int, rng: np.random.Generator) -> Features:
    """Mix `row_count` rows from neighbors in `table`, as the generator `teacher` does."""
    table = clip_table(table)
    sizes = np.diff([*range(0, row_count, BLOCK_ROW_COUNT), row_count]).tolist()
    x = np.vstack([mix_neighbors(Preprocessor.from_table(table, rng), size, rng) for size in sizes])
    indices = np.flatnonzero(rng.random(row_count) < INCOMPLETE_FRACTION)
    x[indices, rng.integers(x.shape[1], size=len(indices))] = np.nan
    return x
